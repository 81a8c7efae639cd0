"""Renders the templates in this folder: whole HTML pages, and what a notebook shows of a value.

A page has no script and loads nothing, and its policy forbids both.
"""

import re
from datetime import datetime, timezone
from functools import cache
from importlib.resources import files
from os import PathLike
from pathlib import Path

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from orchestrator.contract.loglines import plain_text


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(css=Markup(_read("page.css")), **values) + "\n"


def save_page(page: str, path: str | PathLike[str]) -> Path:
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="replace")
    return path


@cache
def _environment() -> Environment:
    environment = Environment(
        # A template's line breaks and indentation would show as gaps between inline elements.
        loader=FunctionLoader(lambda name: re.sub(r"\n\s*", "", _read(name))),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
    )
    environment.filters["utc"] = lambda time: f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M} UTC"
    return environment


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _without_controls(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return "\n".join(map(plain_text, str(value).split("\n"))) if is_text else value

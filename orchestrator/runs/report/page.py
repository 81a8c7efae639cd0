"""Renders a report as one HTML page, from page.jinja, charts.jinja and page.css."""

import re
from datetime import datetime, timezone
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from orchestrator.backends.base import FINAL_STATES
from orchestrator.contract.loglines import plain_text
from orchestrator.runs.report import charts, units
from orchestrator.runs.report.timeline import ACTIVITIES


def render(report: object) -> str:
    """Return the page of a `Report`. It has no script and loads nothing, and its policy forbids both."""
    return _environment().get_template("page.jinja").render(report=report, css=Markup(_read("page.css"))) + "\n"


@cache
def _environment() -> Environment:
    environment = Environment(
        # A template's line breaks and indentation would show as gaps between inline elements.
        loader=FunctionLoader(lambda name: re.sub(r"\n\s*", "", _read(name))),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
    )
    environment.globals.update(charts=charts, units=units, ACTIVITIES=ACTIVITIES, FINAL_STATES=FINAL_STATES)
    environment.filters["utc"] = lambda time: f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M} UTC"
    return environment


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _without_controls(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return "\n".join(map(plain_text, str(value).split("\n"))) if is_text else value

"""Render the job model as a JSON Schema for editors, and as the tables of the reference page."""

import inspect
import json
from typing import Any

from orchestrator.contract.commands import PLACEHOLDERS, WORD_PLACEHOLDERS
from orchestrator.job.spec import document
from orchestrator.job.spec.model import Job, Section
from orchestrator.job.spec.validation import SECTIONS

_SHOWN_DEFAULTS = {"procs_per_node": "`auto`"}


def json_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    keys = schema["properties"]
    # An input's short form becomes a map before pydantic sees it, so its schema lacks that form.
    keys["inputs"]["additionalProperties"] = {"anyOf": [{"type": ["string", "null"]}, {"$ref": "#/$defs/Input"}]}
    keys["relaunch"]["anyOf"].append({"type": "integer", "minimum": 0})
    keys["procs_per_node"]["default"] = "auto"
    overridable = {name: {"anyOf": [{"$ref": f"#/properties/{name}"}, {"type": "null"}]} for name in keys}
    del overridable["local"]
    keys["local"] |= {"properties": overridable, "additionalProperties": False}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def reference_tables() -> str:
    """Return the Markdown with which docs/job-file.md ends."""
    parts = ["## Keys", _key_table(Job)]
    for key, sections in SECTIONS.items():
        parts.append(f"### `{key}.NAME` as a map" if key == "inputs" else f"### `{key}` as a map")
        for section in sections:
            parts += [inspect.cleandoc(section.__doc__ or ""), _key_table(section)]
    placeholders = {"inputs.NAME": "that input's folder", "hp.NAME": "that hyperparameter's value", **PLACEHOLDERS}
    placeholders |= {name: f"{meaning}; a whole word" for name, meaning in WORD_PLACEHOLDERS.items()}
    placeholders["checkpoint"] = "the checkpoint to resume from; only in `resume.args`"
    placeholders["env.NAME"] = "that variable's value on the node, or nothing if it is not set; only in `env`"
    parts += [
        "## Placeholders",
        _table(("Placeholder", "Becomes"), [(f"`${{{name}}}`", meaning) for name, meaning in placeholders.items()]),
        "## Limits",
        f"A job file is at most {document.FILE_LIMIT // 1024} KB and {document.DEPTH_LIMIT} levels deep. With its "
        f"aliases expanded it holds at most {document.EXPANDED_VALUES_LIMIT:,} values\nand "
        f"{document.EXPANDED_TEXT_LIMIT:,} characters.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _key_table(section: type[Section]) -> str:
    rows = []
    for name, field in section.model_fields.items():
        if field.is_required():
            default = "required"
        elif isinstance(field.default, str | int):
            default = f"`{json.dumps(field.default).strip(chr(34))}`"
        else:
            default = _SHOWN_DEFAULTS.get(name, "")
        rows.append((f"`{field.alias or name}`", default, field.description or ""))
    return _table(("Key", "Default", "Meaning"), rows)


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])

import pytest
import yaml
from jsonschema import Draft202012Validator

from orchestrator.job.spec.schema import json_schema, reference_tables
from tests.support.jobs import EVERYTHING, REPOSITORY

VALIDATOR = Draft202012Validator(json_schema())
REQUIRED = {"name": "a", "train": "b.py"}


def test_the_schema_is_a_schema():
    Draft202012Validator.check_schema(json_schema())


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING,
        "checkpoints: {sync: off, keep: 3, guard: false}",
        "env: {A: 1, B: true}\nprepare: [sleep, 1]\nprocs_per_node: auto\ninstance: [a, b]\nvpc: true",
        "image: {pytorch: 2.10}\nlocal: {nodes: 2, image: null, inputs: {a: ./b}}",
        *(file.read_text() for file in sorted(REPOSITORY.glob("jobs/*.yaml"))),
    ],
    ids=lambda text: text.strip()[:20],
)
def test_an_editor_accepts_what_loads(text):
    VALIDATOR.validate(REQUIRED | yaml.safe_load(text))


@pytest.mark.parametrize(
    "text", ["nodez: 2", "nodes: 0", "local: {nodez: 2}", "local: {nodes: x}", "inputs: {a: {mode: Pipe}}", "name: []"]
)
def test_an_editor_marks_mistakes(text):
    assert not VALIDATOR.is_valid(REQUIRED | yaml.safe_load(text))


def test_the_reference_page_is_in_step_with_the_model():
    page = (REPOSITORY / "docs/job-file.md").read_text()
    assert page.endswith(reference_tables()), "replace the end of the page with `orchestrator schema --markdown`"

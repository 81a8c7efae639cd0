import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.contract.errors import UsageError
from orchestrator.job.loading import load_job
from orchestrator.job.spec.document import FILE_LIMIT, Quoted, UnreadableError, parse_document
from tests.support.jobs import HEAD, mistakes, write_job

ACCENTED = HEAD + "hyperparameters:\n  city: São Paulo\n  note: >-\n    two\n    lines\n"


@pytest.mark.parametrize(
    "data",
    [
        ACCENTED.encode("utf-8-sig"),
        ACCENTED.replace("\n", "\r\n").encode(),
        ACCENTED.replace("\n", "\r").encode(),
        ACCENTED.replace("\n", "\r\n").encode("utf-16"),
        ACCENTED.encode("utf-16-be"),
        ACCENTED.encode("utf-32"),
        ACCENTED.replace("\n  ", "\n\xa0\xa0").replace("name: ", "name:\xa0").encode(),
        ACCENTED.replace("name: parts", "name:\tparts\t# tabs that do not indent").encode(),
        f"```yaml\n{ACCENTED}```\n".encode(),
        f"---\n{ACCENTED}...\n---\n".encode(),
    ],
)
def test_a_file_as_people_save_it_loads_the_same(tmp_path, data):
    file = write_job(tmp_path / "my jobs é")
    file.write_bytes(data)
    job = load_job(file)
    assert (job.name, job.hyperparameters) == ("parts", {"city": "São Paulo", "note": "two lines"})
    assert job.source == tmp_path / "my jobs é" / "src"


def test_another_encoding_is_named_with_its_line(tmp_path):
    file = write_job(tmp_path)
    file.write_bytes(ACCENTED.encode("cp1252"))
    assert mistakes(file) == ["job.yaml:6: is neither UTF-8 nor UTF-16; save the file as UTF-8"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("env:\n\tA: b\n", "job.yaml:6: A: is indented with a tab"),
        ("env:\n  A: b\n\tB: c\n", "job.yaml:7: B: is indented with a tab"),
        ("nodes: 2\nnodes: 3\n", "job.yaml:6: nodes: repeats the key of line 5"),
        ("env: {A: b, A: c}\n", "job.yaml:5: env.A: repeats the key of line 5"),
        ("artifacts: [${model_dir}/a]\n", "quote a value that holds a placeholder"),
        ('metrics: {a: "(\\d+)"}\n', "single quotes"),
        ("prepare: 'open\nnodes: 2\n", "job.yaml:5: prepare: is not valid YAML"),
        ("hyperparameters: {epochs:3}\n", "job.yaml:5: hyperparameters.epochs:3: has no value"),
        ("hyperparameters: {lr: 0,001, unset: }\n", "job.yaml:5: hyperparameters.001: has no value"),
        ("artifacts: *best\n", "job.yaml:5: artifacts: *best names no earlier anchor"),
        ("nodes: !!python/name:os.sep 2\n", "job.yaml:5: nodes: the YAML tag"),
        ("---\nname: second\n", "job.yaml:5: a second YAML document"),
        ("env: {A: \x07}\n", "job.yaml:5: holds the control character U+0007"),
        ("env: &loop {A: *loop}\n", "names no earlier anchor"),
    ],
)
def test_yaml_mistakes(tmp_path, text, expected):
    [line] = mistakes(write_job(tmp_path, text))
    assert expected in line


@pytest.mark.parametrize("text", ["", "# only a comment\n", "- a list\n", "words"])
def test_a_file_that_is_no_job(tmp_path, text):
    [line] = mistakes(write_job(tmp_path, text, head=""))
    assert "is not a job file" in line


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_a_file_that_cannot_be_read(tmp_path, name):
    with pytest.raises(UsageError, match="cannot be read"):
        load_job(tmp_path / name)


def test_aliases_and_merges():
    tree = parse_document("a: &a {x: 1, y: '2'}\nb: {y: 3, <<: *a}\n").tree
    assert tree == {"a": {"x": "1", "y": "2"}, "b": {"x": "1", "y": "3"}}
    assert [type(value) for value in tree["a"].values()] == [str, Quoted]


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * FILE_LIMIT, "256 KB"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "20,000 values"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]", "1,000,000 characters"),
        ("a: " + "[" * 100_000, "20 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30)), "20 levels"),
    ],
    ids=["size", "aliases", "long aliases", "depth", "depth by aliases"],
)
def test_limits_are_named(tmp_path, text, limit):
    [line] = mistakes(write_job(tmp_path, text))
    assert limit in line


TEXT_TREES = st.recursive(
    st.text(st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="\xa0"), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab:# ", max_size=3), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TEXT_TREES)
def test_reads_what_other_tools_write(tree):
    assert parse_document(yaml.safe_dump(tree)).tree == tree
    assert parse_document(json.dumps(tree, indent="\t", ensure_ascii=False)).tree == tree


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("a:-[]{},&*!|>'\"#<?% \t\n", max_size=14))
def test_any_text_is_read_or_refused_with_a_line(text):
    try:
        problems = parse_document(text).problems
    except UnreadableError as error:
        problems = error.problems
        assert problems
    assert all(1 <= problem.line <= text.count("\n") + 1 for problem in problems)

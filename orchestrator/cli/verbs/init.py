"""The `init` verb."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.output import Output


def command(
    script: Annotated[
        Path | None, typer.Argument(metavar="[script.py]", help="Default: train.py, which is written if it is missing.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The job file to write.")] = Path("job.yaml"),
) -> None:
    """Write a job file that fits your script, and say what the script lacks in order to resume.

    The script and the project are only read, and never run or changed.
    """
    from orchestrator.job.starter import starter_warnings, write_starter
    from orchestrator.job.starter.writing import suggested_hyperparameters

    out, (paths, draft) = Output(), write_starter(output, script)
    for path in paths:
        out.say(f"wrote {path}")
    for warning in starter_warnings(output):
        out.warn(warning)
    if draft.found:
        out.say("Found ", (", ".join(draft.found), "bold"), ".")
    if draft.resumes:
        out.say("The script resumes " + (f"from {draft.resume[0]}." if draft.resume else "by itself."))
    heading = "Edit the script:" if draft.resumes else "The script cannot resume yet. Edit it:"
    for title, notes in {
        heading: draft.script_edits,
        f"Edit {output}:": draft.job_edits,
        "Note:": draft.remarks,
    }.items():
        if notes:
            out.say()
            out.say((title, "bold"))
        for note in notes:
            out.say("  ", note.replace("\n", "\n  "))
    file = shlex.quote(str(output))
    if draft.script_edits:
        out.say()
        out.say(f"Once the script is edited, remove {file} and run init again, so that it fits the new lines.")
    length = next(
        (name for name in suggested_hyperparameters(draft) if re.search(r"(^|max_|num_|\.)(epochs|steps)$", name)), None
    )
    longer = f"; if it is shorter, add --set hyperparameters.{length}=MORE" if length else ""
    out.say()
    out.table(
        [
            ["Next:", (f"orchestrator submit {file} --on local", "bold"), ("# rehearse on this machine", "dim")],
            [
                "",
                (f"orchestrator drill {file}", "bold"),
                (f"# prove that it resumes; needs ten seconds of training{longer}", "dim"),
            ],
        ]
    )

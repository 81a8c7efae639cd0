"""The facts that the doctor's checks judge."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.base import Description, LogLine, Review
from orchestrator.contract.events import Event
from orchestrator.contract.loglines import split_tag
from orchestrator.contract.state import RunState
from orchestrator.contract.verdict import Verdict, shorten
from orchestrator.doctor.privacy import hide
from orchestrator.doctor.source import script
from orchestrator.runs.status import status_of

ScriptRecord = dict[str, Any]  # as the script wrote it: `kind`, `node`, `time`, and that kind's own fields
NODES = ("algo-1", "algo-2")
_QUOTE_LIMIT = 500


@dataclass
class Facts:
    """All that the client has learnt of the doctor's job. Any part may be missing."""

    request: dict[str, Any]
    region: str
    private: dict[str, str] = field(default_factory=dict)  # a label for each name that must not be shown
    review: Review | None = None
    description: Description | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # as SageMaker read them from the log
    log: list[LogLine] = field(default_factory=list)  # as followed, until it is read anew after the end
    followed: list[tuple[LogLine, float]] | None = None  # with when each came, by AWS's clock; None after an error
    files: dict[str, bytes] = field(default_factory=dict)  # as downloaded: model/, output/ and checkpoint/
    stored: dict[str, bytes] = field(default_factory=dict)  # the script's loose files in the checkpoint prefix
    stored_at: dict[str, float] = field(default_factory=dict)
    collected: bool = False  # the job has ended, and all of the above were asked for
    errors: dict[str, str] = field(default_factory=dict)  # by what failed: job, log, download, checkpoint or store

    @property
    def instance(self) -> str:
        return str(self.request["ResourceConfig"]["InstanceType"])

    @property
    def completed(self) -> bool:
        """Whether the job completed and its results were collected. Only then does what is missing count as lost."""
        return bool(self.collected and self.description and self.description.state == "completed")

    @property
    def sagemaker_syncs(self) -> bool:
        return "CheckpointConfig" in self.request

    @property
    def state(self) -> RunState:
        return RunState.of(self.events())

    @property
    def verdict(self) -> Verdict | None:
        """Why the job failed."""
        return status_of(self.description, "sagemaker", self.state).verdict if self.description else None

    def events(self) -> list[Event]:
        return [event for line in self.log if (event := Event.from_line(line.text))]

    def printed(self, node: str) -> list[str]:
        """Return the lines of a node's log, without their tags."""
        return [split_tag(line.text)[1] for line in self.log if line.node == node]

    def records(self, kind: str) -> list[ScriptRecord]:
        """Return the script's records of one kind, from the log and the output together, oldest first."""
        outputs = (self.files.get(f"output/{node}/{script.RECORD_FILE}", b"") for node in NODES)
        texts = [text for output in outputs for text in output.decode(errors="replace").splitlines()]
        found = [*_parsed(texts), *(record for line in self.log if (record := record_in(line)))]
        unique = {json.dumps(record): record for record in found if record["kind"] == kind}
        return sorted(unique.values(), key=lambda record: record["time"])

    def by_node(self, kind: str) -> dict[str, ScriptRecord]:
        """Return the last record of that kind from each node that has one."""
        return dict(sorted({record["node"]: record for record in self.records(kind)}.items()))

    def quote(self, text: object) -> str:
        """Return text from AWS, the nodes or an error, shortened and without private details."""
        return shorten(hide(str(text), self.private), _QUOTE_LIMIT)


def record_in(line: LogLine) -> ScriptRecord | None:
    text = split_tag(line.text)[1]
    is_record = text.startswith(script.RECORD_PREFIX)
    return next(_parsed([text.removeprefix(script.RECORD_PREFIX)]), None) if is_record else None


def _parsed(texts: Iterable[str]) -> Iterator[ScriptRecord]:
    for text in texts:
        with suppress(ValueError):  # a truncated line
            if isinstance(record := json.loads(text), dict) and {"kind", "node", "time"} <= record.keys():
                yield record

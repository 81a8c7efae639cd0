"""Reads logs once, and keeps a bounded list of findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, cached_property

from orchestrator.diagnosis.matching import Match, all_signatures, match_line, was_survived
from orchestrator.diagnosis.phrase_index import PhraseIndex, split_phrases
from orchestrator.diagnosis.signatures import Weight
from orchestrator.postmortem import collectives, findings, launchers, own, tracebacks
from orchestrator.postmortem.findings import Finding, RecoveryTracker, says_finished
from orchestrator.postmortem.prefilter import Prefilter
from orchestrator.postmortem.records import Origin, log_origin, split_records, with_rank_in_message
from orchestrator.postmortem.tracebacks import Raised, Traceback

_MOST_OF_A_KIND = 10_000
_MOST_PROCESSES = 20_000
_QUOTE = 400  # characters
_MOST_WRAPS = 6
_NARROWEST = 50  # characters that a wrapped line holds after its prefix
_NEW_RECORD = re.compile(r"\[[A-Za-z]|[WEI]\d{4} |WARNING|ERROR|Traceback|  ")


class Scan:
    """All that has been learnt from the logs so far. Call `read` for each log, and then pass it to `build_verdict`."""

    def __init__(self) -> None:
        self.own = own.AgentVerdicts()
        self.launchers = launchers.Launchers()
        self.collectives = collectives.Collectives()
        self.position = 0  # in records
        self.last_record = ""
        self.last_finding_at = 0
        self.finished_at: int | None = None
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._kinds: Counter[tuple[str, Weight]] = Counter()
        self._trackers: dict[tuple[str, str], RecoveryTracker] = defaultdict(RecoveryTracker)
        self._tracebacks: dict[Origin, Traceback] = defaultdict(Traceback)
        self._last_exception: Finding | None = None
        self._message: list[str] = []  # its text, one piece for each line that it may have been wrapped into
        self._prefilter = Prefilter(_key_phrases())

    @cached_property
    def findings(self) -> list[Finding]:
        """The findings in the order printed. It is cached, so use it only once all logs are read."""
        return sorted(self._findings.values(), key=lambda finding: finding.position)

    @property
    def ends_in_traceback(self) -> bool:
        return any(traceback.file and not traceback.harmless for traceback in self._tracebacks.values())

    def read(self, name: str, lines: Iterable[str]) -> None:
        default_origin = log_origin(name)
        for line in self._prefilter.filter(lines):
            restarted = self.own.restarted
            if self.own.read(line):
                self.position += 1
                if self.own.restarted is not restarted:  # the agent has dealt with all that came before
                    for finding in self._findings.values():
                        finding.survived = True
                continue
            for origin, text in split_records(line, default_origin):
                if len(self._tracebacks) >= _MOST_PROCESSES and origin not in self._tracebacks:
                    origin = default_origin
                self.position += 1
                self.last_record = text
                self._read_record(origin, text)

    def _read_record(self, origin: Origin, text: str) -> None:
        traceback = self._tracebacks[origin]
        origin = with_rank_in_message(origin, text)
        text = traceback.without_code(text)
        if not text.strip():
            return
        exits = self.launchers.read(origin, text, self.position)
        self.collectives.read(origin.rank, text)
        tracker = self._trackers[origin.launcher]
        raised = traceback.exception_in(text)
        match = match_line(text, ends_traceback=bool(raised and raised.file))
        if raised:
            self._add_exception(origin, text, match, raised)
        elif not self._continues_exception(origin, text):
            if match and match[:2] not in [ended.cause for ended in exits]:  # an exit knows its rank
                self._add(match, origin, text)
            elif not exits:
                tracker.note_progress(text)
                self.finished_at = self.position if says_finished(text) else self.finished_at
        for ended in exits:
            cause, weight = ended.cause
            # A helper program's exit code, such as git's, is often logged as a warning.
            if not was_survived(text, len(text), Weight.EXCEPTION if weight == Weight.FAILED else weight):
                self._add(Match(cause, weight, 0), ended.origin, text)

    def _add_exception(self, origin: Origin, text: str, match: Match | None, raised: Raised) -> None:
        tracker = self._trackers[origin.launcher]
        earlier = tracker.last_exception if raised.chained else None
        if match and (match.weight == Weight.HINT or (match.weight == Weight.FAILED and match.start < raised.start)):
            self._add(match, origin, text)
            match = None
        if not match:
            if not raised.file and was_survived(text, raised.start, Weight.EXCEPTION):
                return
            if raised.is_secondary or (earlier and earlier.cause not in ("user-exception", "unknown")):
                match = Match("unknown", Weight.FAILED, raised.start)
            else:
                match = Match("user-exception", Weight.EXCEPTION, raised.start)
        if match.cause == "disk-full" and "/multiprocessing/" in raised.file:  # its locks are files in /dev/shm
            match = match._replace(cause="shm-exhausted")
        if raised.harmless:
            match = match._replace(weight=Weight.HINT)
        if earlier and earlier.cause == "user-exception" and match.weight > Weight.FAILED:
            earlier.weight = Weight.FAILED  # it was caught, and this one says what came of it
        tracker.last_exception = self._last_exception = self._add(match, origin, text, raised)
        self._message = [text[-_QUOTE:]]

    def _continues_exception(self, origin: Origin, text: str) -> bool:
        """Match a record together with the exception just before it, and return whether that gives a cause.

        A message may say what it is only on its second line, or have been wrapped in the middle of a phrase.
        """
        last = self._last_exception
        if not last or last.cause != "user-exception" or last.position + len(self._message) != self.position:
            return False
        is_second_line = len(self._message) == 1 and origin == last.origin
        is_wrapped = origin in (last.origin, log_origin(origin.log)) and _may_be_wrapped(self._message, text)
        if not (is_second_line or is_wrapped):
            return False
        self._message.append(text)
        for message in ("".join(self._message), " ".join(self._message)):
            match = match_line(message)
            if match and match.weight > Weight.FAILED and match.cause not in ("native-crash", "external-signal"):
                last.weight = Weight.FAILED
                self._last_exception = self._add(match, last.origin, message, last.raised)
                self._trackers[last.origin.launcher].last_exception = self._last_exception
                return True
        return False

    def _add(self, match: Match, origin: Origin, text: str, raised: Raised | None = None) -> Finding:
        text = " ".join(text.split())
        start = 0 if match.start < _QUOTE // 2 else match.start - _QUOTE // 4
        quote = "..." * bool(start) + text[start : start + _QUOTE] + "..." * (len(text) > start + _QUOTE)
        finding = Finding(match.cause, match.weight, origin, quote, self.position, raised)
        tracker, key = self._trackers[origin.launcher], (match.cause, match.weight, origin, raised and raised.name)
        known = self._findings.get(key)
        self.last_finding_at = self.position
        tracker.note_error(finding)
        if known and not known.survived and known.weight == match.weight:
            known.count += 1
            return known
        if known or self._kinds[match.cause, match.weight] < _MOST_OF_A_KIND:
            self._kinds[match.cause, match.weight] += not known
            self._findings[key] = finding
            tracker.track(finding)
        return finding


def _may_be_wrapped(message: list[str], text: str) -> bool:
    return len(message) < _MOST_WRAPS and len(message[-1]) >= _NARROWEST and not _NEW_RECORD.match(text)


@cache
def _key_phrases() -> PhraseIndex[None]:
    """Index every phrase that makes a line worth reading."""
    texts = [reader.KEY_PHRASES for reader in (own, launchers, collectives, tracebacks, findings)]
    phrases = [phrase for text in texts for phrase in split_phrases(text)] + [phrase for phrase, _ in all_signatures()]
    return PhraseIndex((phrase, None) for phrase in phrases)

"""Sends the notifications in a run's manifest. A decider marks one before it sends it, so that no other does."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from orchestrator.backends.base import RunControl
from orchestrator.contract.errors import OrchestratorError
from orchestrator.runs.relaunch import webhook
from orchestrator.runs.relaunch.decision import SEND_SECONDS
from orchestrator.runs.relaunch.manifest import Notification, RunManifest
from orchestrator.runs.relaunch.stored import read_manifest, update_manifest

RETRY_SECONDS = 60  # longer than a try can take
MAX_TRIES = 5
OLDEST_SECONDS = 6 * 3600

_SENDING_SECONDS = 30


class Outbox:
    """Delivers a run's notifications, in order for each target."""

    def __init__(self, control: RunControl) -> None:
        self._control = control
        self.unusable: dict[str, str] = {}  # by target, why this process cannot send to it. Another may

    def send(self, manifest: RunManifest) -> None:
        """Try the messages that are due, for no longer than a decision may wait."""
        deadline = time.monotonic() + _SENDING_SECONDS
        while any(map(self._is_due, _heads(manifest))) and time.monotonic() < deadline:
            manifest, version = read_manifest(self._control)
            if message := next(filter(self._is_due, _heads(manifest)), None):
                self._try(manifest, version, message)

    def _is_due(self, message: Notification) -> bool:
        if message.tried and time.time() < message.tried + RETRY_SECONDS:
            return False
        return _is_given_up(message) or message.target not in self.unusable

    def _try(self, manifest: RunManifest, version: str, message: Notification) -> None:
        if _is_given_up(message):
            why = message.error or self.unusable.get(message.target) or "nobody could send it in time"
            given_up = replace(_with(message, None, manifest), undelivered=manifest.undelivered | {message.target: why})
            self._control.write(given_up.to_json(), version)
            return
        if not (send := self._sender(manifest, message)):
            return
        marked = replace(message, tried=(now := time.time()), tries=message.tries + 1)
        if not self._control.write(_with(message, marked, manifest).to_json(), version):
            return
        if time.time() - now > SEND_SECONDS:  # another decider may be about to take it over
            return
        outcome = None
        try:
            send()
        except OrchestratorError as error:
            outcome = replace(marked, error=str(error))
            if error.refusal == "later" and not error.transient:  # not allowed, so it is left for another decider
                self.unusable[message.target], outcome = str(error), replace(message, error=str(error))
        update_manifest(self._control, partial(_with, marked, outcome))

    def _sender(self, manifest: RunManifest, message: Notification) -> Callable[[], None] | None:
        kind, _, name = message.target.partition(":")
        if kind == "sns":
            return partial(self._control.publish, name, message.subject, message.text)
        try:
            address = self._control.secret(name, manifest.policy.secrets[name])
        except OrchestratorError as error:
            if error.transient:
                raise
            self.unusable[message.target] = f"its address could not be read, and {name} is not exported: {error}"
            return None
        return partial(webhook.post, address, manifest.run, message)


def _heads(manifest: RunManifest) -> list[Notification]:
    """Return each target's oldest message that has not failed, and those that have. A failure holds up no other."""
    first = {message.target: message for message in reversed(manifest.outbox) if not message.error}
    return [message for message in manifest.outbox if message.error or first[message.target] is message]


def _is_given_up(message: Notification) -> bool:
    return message.tries >= MAX_TRIES or time.time() - message.time > OLDEST_SECONDS


def _with(old: Notification, new: Notification | None, manifest: RunManifest) -> RunManifest:
    """Replace a message, or with None remove it."""
    messages = (new if message == old else message for message in manifest.outbox)
    return replace(manifest, outbox=[message for message in messages if message])

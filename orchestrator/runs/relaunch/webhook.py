"""Posts a notification to a webhook. Its address is a secret, so no error from here holds any part of it."""

import json
import queue
import threading
import time
from html import escape

from orchestrator.contract.errors import OrchestratorError
from orchestrator.runs.relaunch.manifest import Notification

TIMEOUT_SECONDS = 8
PAUSES = (0.5, 1.5)  # before it is asked again after a brief failure. The last message of a run may get no later try


def post(address: str, run: str, message: Notification) -> None:
    """Send the message, or raise OrchestratorError within the timeout."""
    if not address.strip().lower().startswith(("https://", "http://")):
        raise OrchestratorError("its secret is not an address; store just the https:// URL in it")
    verdict = message.verdict.to_dict() if message.verdict else None
    # Slack reads <, > and & as markup, with which a line of a log could ping a channel.
    body = {"text": escape(message.text, quote=False), "run": run, "state": message.state, "verdict": verdict}
    errors: queue.SimpleQueue[str] = queue.SimpleQueue()
    # In a thread, as a socket's timeout bounds neither the name lookup nor an answer that trickles in.
    threading.Thread(target=lambda: errors.put(_send(address.strip(), json.dumps(body).encode())), daemon=True).start()
    try:
        error = errors.get(timeout=TIMEOUT_SECONDS)
    except queue.Empty:
        error = f"it did not answer in {TIMEOUT_SECONDS} s"
    if error:
        raise OrchestratorError(error)


def _send(address: str, body: bytes) -> str:
    """Return why the message was not taken, or nothing."""
    import urllib.error  # slow to import
    import urllib.request

    class NoRedirect(urllib.request.HTTPRedirectHandler):
        """Leaves a redirect as an error. Followed, it would become a GET without the message."""

        def redirect_request(self, *arguments: object) -> None:
            return None

    headers = {"Content-Type": "application/json", "User-Agent": "orchestrator"}
    for pause in (0, *PAUSES):
        time.sleep(pause)
        try:
            request = urllib.request.Request(address, body, headers)
            urllib.request.build_opener(NoRedirect).open(request, timeout=2 * TIMEOUT_SECONDS).close()
            return ""
        except urllib.error.HTTPError as error:
            problem, may_pass = f"it answered with status {error.code}", error.code == 429 or error.code >= 500
        except Exception as error:
            cause = getattr(error, "reason", error)
            problem, may_pass = (
                f"it could not be reached ({type(cause).__name__})",
                isinstance(cause, ConnectionRefusedError),
            )
        if not may_pass:
            break
    return problem

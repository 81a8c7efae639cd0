"""AWS's JSON protocol over HTTP, with a record of the calls, and faults that a test can inject."""

import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refusal(Exception):
    """An error response of AWS."""

    def __init__(self, code, message="", status=400):
        super().__init__(message)
        self.code, self.message, self.status = code, message, status


THROTTLED = Refusal("ThrottlingException", "Rate exceeded")
DENIED = Refusal("AccessDeniedException", "User: arn:aws:iam::123456789012:user/test is not authorized")
EXPIRED = Refusal("ExpiredTokenException", "The security token included in the request is expired")
DROPPED = "dropped"  # the connection closes before the call has any effect
ANSWER_LOST = "answer lost"  # it closes after the call has had its effect


@dataclass(frozen=True)
class Call:
    """One request that the server received."""

    operation: str
    parameters: dict
    region: str
    time: float


class Server(ThreadingHTTPServer):
    """Routes calls to the services, each an object with one method per operation, named as in the API."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, authorize, *services):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self._authorize = authorize
        self._services = services
        self._faults = defaultdict(deque)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def fail(self, operation, *faults):
        """Inject these faults into the operation's next calls, one each. None lets a call through."""
        self._faults[operation].extend(faults)

    def calls_of(self, operation):
        return [call for call in self.calls if call.operation == operation]

    def answer(self, call, authorization):
        """Return a call's response, or None to close the connection."""
        self.calls.append(call)
        self._authorize(authorization, call.operation, call.parameters)
        faults = self._faults[call.operation]
        fault = faults.popleft() if faults else None
        if isinstance(fault, Refusal):
            raise fault
        if fault == DROPPED:
            return None
        for service in self._services:
            if method := getattr(service, call.operation, None):
                answer = method(call.parameters)
                return None if fault == ANSWER_LOST else answer
        raise Refusal("UnknownOperationException", call.operation)

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """Decodes one request, and encodes its response or Refusal."""

    def do_POST(self):
        parameters = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        operation = self.headers["X-Amz-Target"].rpartition(".")[2]
        authorization = self.headers["Authorization"]
        call = Call(operation, parameters, authorization.split("/")[2], time.monotonic())
        try:
            status, answer = 200, self.server.answer(call, authorization)
        except Refusal as refusal:
            status, answer = refusal.status, {"__type": refusal.code, "message": refusal.message}
        if answer is None:
            return
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/x-amz-json-1.1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def page_of(entries, parameters, size):
    """Return one page of the entries, and the fields that lead to the next."""
    start = int(parameters.get("NextToken", 0))
    end = start + min(size, parameters.get("MaxResults", size))
    return entries[start:end], {"NextToken": str(end)} if end < len(entries) else {}

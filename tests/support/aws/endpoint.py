"""moto on the loopback interface of this process, or of a test host, which has no route to this process's own."""

import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache

from tests.support.aws.permissions import guarded

# A socket stays in the network namespace that it was made in, whoever holds it.
_LISTEN = """import socket
listener = socket.create_server(("127.0.0.1", 0))
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])"""


@cache
def moto_url():
    return f"http://127.0.0.1:{_serve().server_address[1]}"


@contextmanager
def s3_endpoint(host):
    """Yield moto's URL on a test host. It also serves secrets, and a process's moto servers share their state."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run([*host.enter, sys.executable, "-IS", "-c", _LISTEN], stdin=theirs, check=True)
        (listener,) = socket.recv_fds(ours, 1, 1)[1]
    server = _serve(listener)
    os.close(listener)
    try:
        yield f"http://127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()


def _serve(listener=None):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, _application(), threaded=True, fd=listener)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    return server


@cache
def _application():
    from moto.server import DomainDispatcherApplication, create_backend_app

    return guarded(DomainDispatcherApplication(create_backend_app))

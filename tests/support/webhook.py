"""A webhook on loopback that keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "T0KEN9f3a61c2"  # the part of the address that must show nowhere


class Webhook(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/services/{TOKEN}"
        self.posts, self.refused = [], 0
        self.status = 200  # None for no answer until it is closed
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_close(self):
        self.closed.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        self.server.refused += status != 200
        if status is None:
            self.server.closed.wait()
            return
        if status == 200:
            self.server.posts.append(body)
        self.send_response(status, self.path)
        self.send_header("Location", self.path)
        self.end_headers()

    def log_message(self, *_):
        pass

"""A judge on loopback, which answers as it is told to and refuses more calls than it allows."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class JudgeServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, answer, latency, allowed):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.latency, self.slots = answer, latency, threading.Semaphore(allowed)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.refused = [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers["Authorization"], body))
        if server.slots.acquire(blocking=False):
            time.sleep(server.latency)
            server.slots.release()
            answer = server.answer(json.loads(body["messages"][-1]["content"])["reply"])
        else:
            server.refused.append(body)
            answer = 429, "slow down"
        if isinstance(answer, str):
            answer = 200, json.dumps({"choices": [{"message": {"content": answer}}]})
        with contextlib.suppress(OSError):  # the client may have timed out
            self.send_response(answer[0])
            self.send_header("Location", f"{server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(answer[1].encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def judging(answer=lambda reply: "Grade: 1", latency=0.0, allowed=1000):
    """`answer` takes the reply to grade, and gives the judge's text, or a status and a body."""
    with JudgeServer(answer, latency, allowed) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""An OpenAI-style server that tells what it was sent. Like vLLM, it refuses a wrong name or key.

A request's JSON may hold `gate`, a path. The server then makes PATH.arrived and waits for PATH,
after its first chunk if it streams. It makes PATH.left if the client leaves meanwhile.
"""

import argparse
import hashlib
import json
import os
import select
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
adapters = []  # GET /load/NAME adds one.


def slot(name="own", key=None, flag="--name", **settings):
    command = [sys.executable, "-I", "-S", __file__, "--port={http_port}", f"{flag}={name}"]
    health = {"path": "/health", "headers": {"Authorization": f"Bearer {key}"} if key else {}}
    slot = {"runtime": "command", "command": command, "health": health, "gateway": True}
    return slot | {"env": {"UPSTREAM_KEY": key}} | settings


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/v1/models" and flags.hang_ups:
            flags.hang_ups -= 1
            raise ConnectionResetError
        is_stranger = self.headers["authorization"] != f"Bearer {os.getenv('UPSTREAM_KEY')}"
        if self.path == "/v1/models" and flags.guards_list and is_stranger:
            return self.answer(401, {"error": "Unauthorized"})
        adapters.extend(self.path.split("/load/")[1:])
        self.answer(200, {"data": [{"id": name} for name in (flags.name, *adapters)]})

    def do_POST(self):
        data, key = self.rfile.read(int(self.headers["content-length"])), os.getenv("UPSTREAM_KEY")
        if key and self.headers["authorization"] != f"Bearer {key}":
            return self.answer(401, {"error": "Unauthorized"})
        is_form = self.headers.get_content_maintype() == "multipart"
        asked = {"model": flags.name} if is_form else json.loads(data)
        if asked["model"] != flags.name:
            print(f"{asked['model']} does not exist", flush=True)
            return self.answer(404, {"error": {"message": f"{asked['model']} does not exist"}})
        told = {
            "pid": os.getpid(),
            "model": flags.name,
            "path": self.path,
            "id": f"resp_{os.getpid()}",
        }
        told |= {"digest": hashlib.sha256(data).hexdigest(), "headers": dict(self.headers)}
        if not asked.get("stream"):
            self.wait(asked.get("gate"))
            return self.answer(200, told | {"usage": USAGE})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.event(json.dumps(told | {"usage": None}))
        self.wait(asked.get("gate"))
        self.event(json.dumps({"usage": USAGE}))
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def wait(self, gate):
        if gate:
            Path(f"{gate}.arrived").touch()
        while gate and not os.path.exists(gate):
            if select.select([self.connection], [], [], 0.02)[0]:
                Path(f"{gate}.left").touch()
                raise ConnectionResetError

    def event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def answer(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--name", "--served-model-name")
    parser.add_argument("--hang-ups", type=int, default=0, help="when asked for its models")
    parser.add_argument("--guards-list", action="store_true")
    flags = parser.parse_args()
    Server(("127.0.0.1", flags.port), Handler).serve_forever()

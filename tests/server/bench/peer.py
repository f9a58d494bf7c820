"""A stand-in for another project's OpenAI-compatible server, on a real socket."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", **usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice], "usage": usage or None})


def events(*payloads):
    return 200, "".join(f"data: {json.dumps(payload, ensure_ascii=False)}\r\n\r\n" for payload in payloads)


def delta(text, finish_reason=None):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(200, '{"data": [{"id": "peer"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.respond(*self.server.answer(body))

    def respond(self, status, text):
        if self.path not in ("/v1/models", "/v1/chat/completions"):
            status, text = 404, "<h1>Not here</h1>"
        elif self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status, text = 401, '{"error": {"message": "Wrong key"}}'
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def peer(answer, key=None):
    """Runs a stand-in server, where `answer(body)` gives a status and a text. It has `.url`, `.bodies`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.key, server.bodies = answer, key, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""Runs `formwork extract --url` against a stand-in for the server on a real socket."""

import asyncio
import csv
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openpyxl
from typer.testing import CliRunner

from formwork.server.cli.main import app
from formwork.server.errors import ApiError
from tests.server.extraction.model import SCHEMA, Model


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer sesame":
            return self.reply(401, ApiError("The API key is missing or wrong.").body())
        model = self.server.model
        return self.reply(
            200, {"data": [{"id": "mock", "max_model_len": model.context, "fingerprint": model.weights}]}
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self.reply(200, asyncio.run(self.server.model.answer(self.path, body)))
        except ApiError as error:
            self.reply(error.status, error.body())

    def reply(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def served_model(monkeypatch):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model = Model()
        monkeypatch.setenv("FORMWORK_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("FORMWORK_API_KEY", "sesame")
        monkeypatch.setenv("FORMWORK_MAX_RUNNING", "3")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.model
        server.shutdown()


def arguments(*flags, output="out.jsonl", source="in.jsonl"):
    return ["extract", source, "--schema=schema.json", f"--output={output}", *flags]


def extract(*flags, **files):
    return CliRunner().invoke(app, arguments(*flags, **files), catch_exceptions=False)


def write_texts(*texts):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def read_rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def read_table(name, sheet="Records"):
    if name.endswith(".csv"):
        with Path(name).open(newline="") as file:
            return list(csv.DictReader(file))
    header, *rows = openpyxl.load_workbook(name)[sheet].iter_rows()
    assert all(cell.data_type != "f" for row in rows for cell in row)
    return [{name.value: cell.value for name, cell in zip(header, row, strict=True)} for row in rows]

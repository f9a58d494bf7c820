"""Soak requests that carry a file, on each route that takes one."""

import base64
import json
import random
from dataclasses import replace
from email.message import EmailMessage
from typing import Any

from benchmarks.soak.cases import CHAT, MESSAGES, RESPONSES, TOWNS, Case, closed_object, conforms, word
from tests.server.extraction.files import pdf, workbook

QUOTED_TOWN = closed_object({"town": {"type": "string", "x-quote": True}}, ["town"])
SHEET = "Sheet"


def _mail(text: str) -> bytes:
    mail = EmailMessage()
    mail.set_content(text)
    return bytes(mail)


WRITERS = {
    ".txt": str.encode,
    ".html": lambda text: f"<p>{text}</p>".encode(),
    ".eml": _mail,
    ".pdf": pdf,
    ".xlsx": lambda text: workbook([[text]]),
}


def chat_with_file(name: str, content: bytes, **fields: Any) -> dict[str, Any]:
    part = {"type": "file", "file": {"filename": name, "file_data": base64.b64encode(content).decode()}}
    return {"model": "soak", "messages": [{"role": "user", "content": [part]}], "max_tokens": 40, **fields}


def _quote_from_file(route: str, rng: random.Random) -> Case:
    """Makes a request that quotes its own file. A quote from another request's file is a fault."""
    text, suffix = f"{word(rng)} left {rng.choice(TOWNS)}.", rng.choice(list(WRITERS))
    name, content = f"note{suffix}", WRITERS[suffix](text)
    data, form = base64.b64encode(content).decode(), {"type": "json_schema", "schema": QUOTED_TOWN}

    def is_right(reply: str) -> bool:
        if not conforms(QUOTED_TOWN)(reply):
            return False
        town = json.loads(reply)["town"]
        # A workbook also holds the name of its sheet.
        return town in text or (suffix == ".xlsx" and town.removeprefix(SHEET).strip() in text)

    def points_into_file(reply: Any, evidence: list[Any]) -> bool:
        (span,) = (item["span"] for item in evidence)
        return not reply["town"].strip() or (span["file"], span["text"]) == (0, reply["town"])

    case = Case(f"file ({suffix[1:]})", route, {}, is_right, may_be_cut=True)
    if route == CHAT:
        body = chat_with_file(name, content, structured_outputs={"json": QUOTED_TOWN}, evidence=True)
        return replace(case, body=body, is_evidence_right=points_into_file)
    if route == RESPONSES:
        turn = {"role": "user", "content": [{"type": "input_file", "filename": name, "file_data": data}]}
        body = {"input": [turn], "text": {"format": form | {"name": "town"}}, "max_output_tokens": 40}
        return replace(case, body=body)
    source = {"type": "base64", "media_type": "application/octet-stream", "data": data}
    turn = {"role": "user", "content": [{"type": "document", "title": name, "source": source}]}
    body = {"model": "soak", "messages": [turn], "output_config": {"format": form}, "max_tokens": 40}
    return replace(case, body=body)


def file_cases(rng: random.Random) -> list[Case]:
    """A good file on each route, and a damaged one, which must be refused."""
    damaged = Case("damaged file", CHAT, chat_with_file("note.pdf", pdf(word(rng))[:100]))
    return [*(_quote_from_file(route, rng) for route in (CHAT, RESPONSES, MESSAGES)), damaged]

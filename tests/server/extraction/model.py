"""A stand-in for a server, whose model finds "Name: X", "Total: N" and "- ITEM QUANTITY" lines."""

import asyncio
import json
import re
from contextlib import closing

from formwork.server.errors import ApiError
from formwork.server.extraction.clients import Client
from formwork.server.extraction.extractor import Extractor, Task
from formwork.server.extraction.schema import RecordSchema

ITEM = {
    "type": "object",
    "properties": {"what": {"type": "string", "x-quote": True}, "count": {"type": ["integer", "null"]}},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": ["string", "null"]},
        "total": {"type": ["number", "null"]},
        "items": {"type": "array", "items": ITEM},
    },
    "required": ["name", "total", "items"],
}


class Model:
    """A stand-in model for which a character is a token, and each "!" after a value adds confidence."""

    def __init__(self, context=100_000, sees_images=True):
        self.context = context
        self.sees_images = sees_images
        self.weights = "first"
        self.interventions = []
        self.finds_passages = True
        self.bodies = []
        self.before_reply = lambda text: None

    async def answer(self, route, raw):
        body = json.loads(raw)
        text = body["messages"][-1]["content"]
        if isinstance(text, list):
            if not self.sees_images:
                raise ApiError("This model takes no images.", "messages[1].content")
            text = f"Total: {len(text)}"
        size = sum(len(message["content"]) for message in body["messages"])
        if size > self.context:
            raise ApiError("Too long.", "messages", code="context_length_exceeded")
        self.bodies.append(body)
        await asyncio.sleep(self.before_reply(text) or 0)
        value, evidence = read(text)
        cut_off = len(value["items"]) > body["max_tokens"]
        choice = {
            "message": {"content": json.dumps(value)},
            "finish_reason": "length" if cut_off else "stop",
            "evidence": evidence if self.finds_passages else [item | {"span": None} for item in evidence],
            "interventions": self.interventions,
        }
        return {"choices": [choice], "usage": {"completion_tokens": body["max_tokens"], "total_tokens": size}}

    def record(self, document, schema=SCHEMA, **task):
        extractor = Extractor(
            Task(RecordSchema(schema), **task), Client(self.answer, self.context, self.sees_images), 4
        )
        with closing(extractor):
            return asyncio.run(extractor.record(document))


def read(text):
    evidence = []

    def take(pointer, match, group=1, kind=str):
        if not (match and match[group]):
            evidence.append({"pointer": pointer, "confidence": 0.99, "span": None})
            return None
        span = {"message": 1, "start": match.start(group), "end": match.end(group)}
        evidence.append({"pointer": pointer, "confidence": 0.5 + match[0].count("!") / 10, "span": span})
        return kind(match[group])

    value = {
        "name": take("/name", re.search(r"Name: ([^\n!]+)!*", text)),
        "total": take("/total", re.search(r"Total: (-?\d+)!*", text), kind=int),
        "items": [
            {
                "what": take(f"/items/{index}/what", match),
                "count": take(f"/items/{index}/count", match, 2, int),
            }
            for index, match in enumerate(re.finditer(r"- (\w+)(?: (\d+))?!*", text))
        ],
    }
    return value, evidence

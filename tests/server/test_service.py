import json
import threading

import pytest

from formwork.server.errors import ApiError
from formwork.server.service import Service
from tests.engine.scripted import says, scripted_engine
from tests.server.scripting import CHAT, HELLO


async def test_a_body_is_answered_without_http():
    async with scripted_engine(says("Hello there.")) as engine:
        service = Service(engine, "name")
        reply = await service.answer(
            CHAT, json.dumps({"messages": HELLO, "temperature": 0, "stream": True}).encode()
        )
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("name", "Hello there.")
        for path, body, status in [(CHAT, b"{}", 400), (CHAT, b"{", 400), ("/v1/embeddings", b"{}", 404)]:
            with pytest.raises(ApiError) as raised:
                await service.answer(path, body)
            assert raised.value.status == status


async def test_closing_ends_the_services_threads():
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "user": "x" * 100_000}).encode()
    async with scripted_engine(says("Hello there.")) as engine:
        service = Service(engine, "name")
        before = set(threading.enumerate())
        await service.answer(CHAT, body)
        (worker,) = [each for each in set(threading.enumerate()) - before if each.name.startswith("large")]
        service.close()
        assert not worker.is_alive()
        with pytest.raises(ApiError, match="shut down"):
            await service.answer(CHAT, body)

import asyncio

import pytest

from formwork.server.cluster.affinity import Affinity
from formwork.server.cluster.relay import Relayed, play

REQUEST = Relayed({"type": "http"}, b"hello", Affinity())


async def test_messages_arrive_in_order_and_a_failure_follows_them():
    async def app(scope, receive, send):
        body = (await receive())["body"]
        for number in range(200):
            await send({"body": body, "number": number})
        raise LookupError

    received = []
    with pytest.raises(LookupError):
        async for batch in play(app, REQUEST):
            received += batch
    assert received == [{"body": b"hello", "number": number} for number in range(200)]


async def test_a_stalled_reader_stops_the_writer_and_closing_ends_it():
    sent = 0
    ended = asyncio.Event()

    async def app(scope, receive, send):
        nonlocal sent
        try:
            for sent in range(10_000):
                await send({"number": sent})
        finally:
            ended.set()

    batches = play(app, REQUEST)
    await anext(batches)
    await asyncio.sleep(0.01)
    assert sent < 200
    await batches.aclose()
    await asyncio.wait_for(ended.wait(), 5)

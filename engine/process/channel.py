"""The socket connection that carries pickled messages between the server and the engine's process."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """One end of the connection between the server and the engine's process.

    It blocks until `attach`, and belongs to that event loop afterwards.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._writer: asyncio.StreamWriter | None = None

    def send(self, *messages: object) -> None:
        """Sends messages to the other process. If that has gone, only the reading side finds out."""
        pickled = [pickle.dumps(message, pickle.HIGHEST_PROTOCOL) for message in messages]
        frames = b"".join(part for each in pickled for part in (len(each).to_bytes(_LENGTH_BYTES), each))
        if self._writer is None:
            with suppress(ConnectionError):
                self._socket.sendall(frames)
        elif not self._writer.is_closing():
            self._writer.write(frames)

    def receive(self) -> Any:
        """Blocks for the other process's next message, before `attach`. Raises `EOFError` if it is gone."""
        return pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES))))

    async def attach(self) -> AsyncIterator[Any]:
        """Moves the connection to the event loop, and returns an iterator of the other process's messages."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        return _messages(reader)

    def close(self) -> None:
        if self._writer is None:
            self._socket.close()
        else:
            self._writer.transport.abort()

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        with suppress(ConnectionError):
            while len(data) < count and (part := self._socket.recv(min(count - len(data), 1 << 20))):
                data += part
        if len(data) < count:
            raise EOFError
        return data


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))

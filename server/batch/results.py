"""The output file, which is also the only record of how far a run has come.

A row is appended whole, and at once. To resume is to keep the rows that succeeded, and to do the
rest again: failures, and a row that a kill cut short.
"""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from formwork.server.batch.lines import BadLine, CustomId, RequestLine, is_custom_id
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

_ROW_START = b'{"id": "batch_req_'


class BatchError(Exception):
    """The run can't start or go on. What the output holds is kept."""


class Results:
    def __init__(self, path: Path, model: str) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} must be a regular file, so that a run can resume from it")
        self._path = path.resolve()
        self._model = model
        self._file = _open_alone(self._path)
        try:
            self._digests = {row["custom_id"]: row.get("request_digest") for row, _ in self._successes()}
        except BatchError:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def has_answer(self, line: RequestLine | BadLine) -> bool:
        """Whether an earlier run answered this line. It is an error if that was for another request."""
        if line.custom_id not in self._digests:
            return False
        if isinstance(line, BadLine) or self._digests[line.custom_id] not in (None, self._digest(line)):
            raise BatchError(
                f"{self._path} answers custom_id {json.dumps(line.custom_id)} (line {line.number}) "
                "for another request or model: name another output, or delete that row to run it again"
            )
        return True

    def keep_only_successes(self) -> None:
        """Call this before the first write. The file is replaced in one step, so a kill loses nothing."""
        scratch = self._path.with_name(f".{self._path.name}.resuming")
        file = _open_alone(scratch)
        file.truncate(0)
        file.writelines(line + b"\n" for _, line in self._successes())
        file.flush()
        os.fsync(file.fileno())
        shutil.copymode(self._path, scratch)
        scratch.replace(self._path)
        self._file.close()
        self._file = file

    def write_answer(self, line: RequestLine, body: dict[str, Any]) -> None:
        self._write(line.custom_id, (200, body), error=None, request_digest=self._digest(line))

    def write_failure(self, line: BadLine, response: tuple[int, dict[str, Any]] | None = None) -> None:
        error = {"code": line.code, "message": f"Line {line.number}: {line.message}", "line": line.number}
        self._write(line.custom_id, response, error=error)

    def _write(self, custom_id: CustomId | None, response: tuple[int, Any] | None, **rest: Any) -> None:
        key = uuid.uuid4().hex
        reply = response and {"status_code": response[0], "request_id": f"req_{key}", "body": response[1]}
        row = {"id": f"batch_req_{key}", "custom_id": custom_id, "response": reply, **rest}
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def _digest(self, line: RequestLine) -> str:
        return hashlib.sha256(json.dumps([self._model, line.url, line.body]).encode()).hexdigest()[:16]

    def _successes(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        for number, line in numbered_lines(self._path):
            try:
                row = parse_line(line)
            except NotJson:
                if _ROW_START.startswith(line.strip()[: len(_ROW_START)]) and _is_last(self._path, number):
                    continue
                row = {}
            if "custom_id" not in row or not isinstance(row.get("response", ""), dict | None):
                raise BatchError(f"line {number} of {self._path} is not a batch result: name another output")
            if is_custom_id(row["custom_id"]) and (row["response"] or {}).get("status_code") == 200:
                yield row, line


def _is_last(path: Path, number: int) -> bool:
    return all(other <= number for other, _ in numbered_lines(path))


def _open_alone(path: Path) -> BinaryIO:
    """Open for appending, with a lock that ends with the process."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise BatchError(f"another run is writing {path}") from None
    return file

"""A batch's output file, which is also the only record of how far a run has come.

A row is appended whole, and at once. To resume is to keep the rows that succeeded, and to do the rest again:
failures, and a row that a kill cut short.
"""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from formwork.server.batch.lines import BadLine, CustomId, RequestLine, is_custom_id
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

_ROW_START = b'{"id": "batch_req_'


class BatchError(Exception):
    """A batch run can't start or go on. The rows already in its output are kept."""


class Answered(NamedTuple):
    """What a batch run remembers of a row that an earlier run wrote to the output."""

    request_digest: str | None
    digest_without_limit: str | None
    cut_off: bool
    fingerprint: str | None


class Results:
    def __init__(self, path: Path, model: str) -> None:
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} must be a regular file, so that a run can resume from it")
        self.model = model
        self._fingerprint = ""
        self._path = path.resolve()
        self._file = _open_alone(self._path)
        try:
            self._answered = {row["custom_id"]: _remember(row) for row, _ in self._successes()}
        except BatchError:
            self.close()
            raise

    def close(self) -> None:
        # Each row is flushed, so this can only repeat an error that has been reported.
        with suppress(OSError):
            self._file.close()

    @property
    def fingerprints(self) -> set[str]:
        """Returns the fingerprints of the engines that gave the output's answers.

        Older releases wrote none.
        """
        return {each.fingerprint for each in self._answered.values() if each.fingerprint}

    def use_model(self, fingerprint: str) -> None:
        """Sets the model fingerprint for a batch's new answers. Raises if earlier answers have another."""
        if self.fingerprints - {fingerprint}:
            raise BatchError(
                f"{self._path} holds the answers of other weights or settings, such as --quantize: "
                "give the same flags as before, or name another output"
            )
        self._fingerprint = fingerprint

    def began_with(self, model: str, lines: Iterable[RequestLine | BadLine]) -> bool:
        """Whether an earlier run answered any of these batch lines with the given model."""
        return any(
            isinstance(line, RequestLine)
            and (earlier := self._answered.get(line.custom_id))
            and not set(_digests(model, line).values()).isdisjoint(earlier)
            for line in lines
        )

    def earlier_answer(self, line: RequestLine | BadLine, retry_cut_off: bool = False) -> Answered | None:
        """Returns the output row that an earlier batch run wrote for this input line, if it still counts.

        One that was cut off is dropped if it is to be retried or its line has a new token limit. It is an
        error if the row is for another request.
        """
        if (earlier := self._answered.get(line.custom_id)) is None:
            return None
        if isinstance(line, RequestLine):
            digests = _digests(self.model, line)
            unchanged = earlier.request_digest in (None, digests["request_digest"])
            only_limit_changed = earlier.digest_without_limit == digests["digest_without_limit"]
            # A row of the first release doesn't tell what has changed.
            may_be_limit = only_limit_changed or earlier.digest_without_limit is None
            if earlier.cut_off and (retry_cut_off if unchanged else may_be_limit):
                del self._answered[line.custom_id]
                return None
            if unchanged or only_limit_changed:
                return earlier
        raise BatchError(
            f"{self._path} answers custom_id {json.dumps(line.custom_id)} (line {line.number}) "
            "for another request or model: name another output, or delete that row to run it again. "
            "To raise the token limit with the input as it was, use --retry-cut-off"
        )

    def keep_only_answers(self) -> None:
        """Rewrites the output with only its successful rows, in one atomic step.

        Call it before the first write.
        """
        scratch = self._path.with_name(f".{self._path.name}.resuming")
        with self._writing():
            file = _open_alone(scratch)
            previous, self._file = self._file, file
            with previous:
                file.truncate(0)
                file.writelines(
                    line + b"\n" for row, line in self._successes() if row["custom_id"] in self._answered
                )
                file.flush()
                os.fsync(file.fileno())
                shutil.copymode(self._path, scratch)
                scratch.replace(self._path)

    def write_answer(self, line: RequestLine, body: dict[str, Any]) -> None:
        digests = _digests(self.model, line) | {"fingerprint": self._fingerprint}
        self._write(line.custom_id, (200, body), error=None, **digests)

    def write_failure(self, line: BadLine, response: tuple[int, dict[str, Any]] | None = None) -> None:
        error = {"code": line.code, "message": f"Line {line.number}: {line.message}", "line": line.number}
        self._write(line.custom_id, response, error=error)

    def _write(self, custom_id: CustomId | None, response: tuple[int, Any] | None, **rest: Any) -> None:
        key = uuid.uuid4().hex
        reply = response and {"status_code": response[0], "request_id": f"req_{key}", "body": response[1]}
        row = {"id": f"batch_req_{key}", "custom_id": custom_id, "response": reply, **rest}
        with self._writing():
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(
                f"can't write {self._path}: {error.strerror}. Its rows are kept: once that is mended, "
                "run the same command again to go on"
            ) from None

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


def is_cut_off(reply: dict[str, Any]) -> bool:
    """Whether a reply of any route ended at its token limit."""
    return (
        any(choice.get("finish_reason") == "length" for choice in reply.get("choices", []))
        or reply.get("status") == "incomplete"
        or reply.get("stop_reason") in ("max_tokens", "model_context_window_exceeded")
    )


def _remember(row: dict[str, Any]) -> Answered:
    cut_off = is_cut_off(row["response"].get("body") or {})
    return Answered(
        row.get("request_digest"), row.get("digest_without_limit"), cut_off, row.get("fingerprint")
    )


def _digests(model: str, line: RequestLine) -> dict[str, str]:
    bodies = {"request_digest": line.body, "digest_without_limit": line.without_token_limit()}
    return {
        name: hashlib.sha256(json.dumps([model, line.url, body]).encode()).hexdigest()[:16]
        for name, body in bodies.items()
    }


def _is_last(path: Path, number: int) -> bool:
    return all(other <= number for other, _ in numbered_lines(path))


def _open_alone(path: Path) -> BinaryIO:
    """Opens a file for appending, with an exclusive lock that ends with the process."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise BatchError(f"another run is writing {path}") from None
    return file

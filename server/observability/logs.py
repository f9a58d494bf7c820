"""Structured logs: one line for each request, to which any layer can add fields."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from formwork.server.settings import Settings

logger = logging.getLogger("formwork")
request_fields: ContextVar[dict[str, Any] | None] = ContextVar("request_fields", default=None)


def report(message: str) -> None:
    """Prints a line of progress to stderr, whatever the log's level and format."""
    print(message, file=sys.stderr, flush=True)


def note(**fields: Any) -> None:
    """Add fields to the log line of the request being served, if there is one."""
    if (line := request_fields.get()) is not None:
        line.update(fields)


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(line)
        return " ".join(f"{key}={json.dumps(value)}" for key, value in line.items())


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(as_json=settings.log_format == "json"))
    # Libraries log only their warnings: the level is for our own lines.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(settings.log_level.upper())

"""Errors in OpenAI's shape, and what each of the engine's failures becomes."""

from collections.abc import Mapping
from typing import Any

from formwork.engine.errors import EngineError, InvalidRequest, Overloaded, PromptTooLong, Unavailable
from formwork.grammar.errors import (
    ConstraintRefused,
    ConstraintUnmet,
    GrammarError,
    InvalidDocument,
    TokenRejected,
)
from formwork.server.observability.logs import logger, request_fields

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

# Subclasses come before their bases.
_FAILURES: list[tuple[type[Exception], int, str]] = [
    (PromptTooLong, 400, "context_length_exceeded"),
    (InvalidRequest, 400, "invalid_value"),
    (ConstraintRefused, 400, "constraint_refused"),
    (ConstraintUnmet, 422, "constraint_unmet"),
    (Overloaded, 429, "overloaded"),
    (Unavailable, 503, "unavailable"),
    (InvalidDocument, 500, "invalid_document"),
    (TokenRejected, 500, "token_rejected"),
    (EngineError, 500, "engine_error"),
]
FAILURE_CODES = (*(code for _, _, code in _FAILURES), "internal_error", "client_left")


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str = "invalid_value",
        details: Mapping[str, str | None] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        """The error's code. It is one of a fixed set, so it can be a metric's label."""
        self.details = details or {}

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": {**error, **self.details}}


def unsupported(param: str, advice: str = "") -> ApiError:
    return ApiError(f"`{param}` is not supported. {advice}".strip(), param, code="unsupported_parameter")


def as_api_error(
    error: Exception, field_names: Mapping[str, str] | None = None, max_length: int | None = None
) -> ApiError:
    """Converts an exception to the API error that the client gets.

    `field_names` maps fields of the engine's `Request` to the body's own names, where they differ.
    """
    if isinstance(error, ApiError):
        return error
    field_names = field_names or {}
    known = next(((status, code) for kind, status, code in _FAILURES if isinstance(error, kind)), None)
    status, code = known or (500, "internal_error")
    if status == 500:
        request_id = (request_fields.get() or {}).get("request_id")
        logger.error("request failed", exc_info=error, extra={"fields": {"request_id": request_id}})
    if isinstance(error, GrammarError):
        details = {"pointer": error.pointer, "keyword": error.keyword}
        return ApiError(
            placed(error), field_names.get("constraint"), status=status, code=code, details=details
        )
    param = field_names.get(error.field, error.field) if isinstance(error, InvalidRequest) else None
    message = str(error) if known else "The server failed on this request. Its log has the cause."
    if isinstance(error, PromptTooLong) and max_length:
        # Agents compact their history on these phrases, which are Anthropic's and OpenAI's.
        limit = f"This model's maximum context length is {max_length} tokens."
        message = f"The prompt is too long. {limit} {message}"
    return ApiError(message, param, status=status, code=code)


def placed(error: GrammarError) -> str:
    """Returns a refused constraint's message with its keyword and place, since most clients show no more."""
    message = str(error)
    missing = [
        f"{label} `{value}`"
        for label, value in (("keyword", error.keyword), ("at", error.pointer))
        if value and value not in message
    ]
    return f"{message} ({' '.join(missing)})" if missing else message

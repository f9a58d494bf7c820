"""The ways in which the engine can turn a request down or fail it. See also `grammar.errors`."""


class EngineError(Exception):
    """A fault on our side that ended a request, such as NaN logits or text that can't be decoded."""


class InvalidRequest(EngineError):
    def __init__(self, message: str, field: str) -> None:
        super().__init__(message)
        self.field = field
        """The name of the `Request` or `SamplingParams` field at fault."""


class PromptTooLong(InvalidRequest):
    """The prompt does not fit the model's context or the KV cache."""


class Overloaded(EngineError):
    """A request was refused because the queue is full."""


class Unavailable(EngineError):
    """The engine is shutting down, stalled or dead."""


class ModelRefused(Exception):
    """The model can't be loaded, or would be run wrongly."""


class NotFusable(Exception):
    """An error that says why the fused kernels can't run this model on this machine."""


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, since libraries put pages of detail after it."""
    return str(error).strip().partition("\n")[0]


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"

"""Turns a failure to read a model's files into one sentence that says what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import constants, errors

from formwork.engine.errors import ModelRefused, first_line

LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Unreadable(Exception):
    """An error that says why a model's file can't be used. `refusing` puts the model's name before it."""


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turns any failure in the block into `ModelRefused`, with the model's name and what to do."""
    try:
        yield
    except ModelRefused:
        raise
    except Exception as error:
        # Libraries wrap each other's errors, and the innermost that we know says the most.
        advice = next(filter(None, map(_advice, reversed(_causes(error)))), None)
        reason = advice or first_line(error) or type(error).__name__
        raise ModelRefused(f"Can't load {name}: {reason.rstrip('.')}.") from error


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def _advice(error: BaseException) -> str | None:
    match error:
        case errors.GatedRepoError():
            return f"its repository is gated. Accept its terms at {constants.ENDPOINT}, then {LOG_IN}"
        case errors.RepositoryNotFoundError():
            return f"there is no such folder, and the hub has no such repository. If it is private, {LOG_IN}"
        case errors.RevisionNotFoundError():
            return "its repository has no such revision. --revision takes a branch, a tag or a commit"
        case errors.HFValidationError():
            return "there is no such folder, and the name is not of the form ORGANIZATION/MODEL"
        case errors.HfHubHTTPError():
            return _advice_on_status(error.response.status_code)
        case errors.OfflineModeIsEnabled() | errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "some of its files are not in the cache. Unset HF_HUB_OFFLINE to download them"
        case errors.LocalEntryNotFoundError() | errors.HTTPError() if not hasattr(error, "response"):
            return (
                f"some of its files are not in the cache, and {constants.ENDPOINT} can't be reached. "
                "Check the network, HTTPS_PROXY and HF_ENDPOINT, or give a folder that holds the model"
            )
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return f"the disk of {constants.HF_HUB_CACHE} is full. Make room, or point HF_HOME at another"
    if "trust_remote_code" in str(error):
        return "it needs to run code from its repository. If you trust that, pass --trust-remote-code"
    return None


def _advice_on_status(status: int) -> str:
    answer = f"{constants.ENDPOINT} answered {status}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{answer}. Check the name, and {LOG_IN} with a token that may read it"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{answer}, too many requests. Try again later, or {LOG_IN} for a higher limit"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"{answer}. Try again later"
    return f"{answer}. Check the name and --revision"

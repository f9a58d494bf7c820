"""Checks that a request fits the model, and decides how long its reply may be."""

from dataclasses import replace

from formwork.engine.errors import InvalidRequest, PromptTooLong
from formwork.engine.protocols import RunnerInfo
from formwork.engine.request import Request
from formwork.engine.thinking import needs_answer
from formwork.grammar.vocabulary import Vocabulary


def fit_request(request: Request, info: RunnerInfo, vocabulary: Vocabulary) -> Request:
    """Returns a request with its token limit and thinking budget fitted to the context.

    Raises `InvalidRequest`.
    """
    if not request.prompt:
        raise InvalidRequest("The prompt is empty.", "prompt")
    named = {
        "prompt": request.prompt,
        "logit_bias": request.sampling.logit_bias,
        "stop_tokens": request.stop_tokens,
    }
    for field, tokens in named.items():
        if tokens and not 0 <= min(tokens) <= max(tokens) < info.vocab_size:
            raise InvalidRequest(f"Token ids run from 0 to {info.vocab_size - 1} for this model.", field)
    if "" in request.stop:
        raise InvalidRequest("A stop string must not be empty.", "stop")
    if request.ignore_eos and request.constraint:
        raise InvalidRequest("Nothing can follow the end of a constrained reply.", "ignore_eos")
    room = _room_for_reply(request, info)
    limit = room if request.max_tokens is None else min(request.max_tokens, room)
    if request.min_tokens > limit:
        message = f"min_tokens is {request.min_tokens}, but the reply has room for {limit} tokens."
        raise InvalidRequest(message, "min_tokens")
    thinking = request.thinking
    if thinking and (request.close_on_length or needs_answer(request.constraint)):
        if needs_answer(request.constraint) and thinking.is_too_costly(limit, vocabulary):
            # A block that the prompt has opened is closed there, and one that it hasn't can't be opened.
            closing = () if thinking.start else thinking.closing_tokens(vocabulary)
            closed = replace(request, prompt=[*request.prompt, *closing], thinking=None)
            return fit_request(closed, info, vocabulary)
        thinking = thinking.within(limit, vocabulary)
    return replace(request, max_tokens=limit, thinking=thinking)


def room_for_answer(request: Request, vocabulary: Vocabulary) -> int:
    """Returns how many tokens are left for a request's answer if its thinking uses its whole budget."""
    assert request.max_tokens is not None
    if request.thinking is None:
        return request.max_tokens
    return request.max_tokens - request.thinking.most_tokens(vocabulary)


def _room_for_reply(request: Request, info: RunnerInfo) -> int:
    cache_tokens = info.block_count * info.block_size
    length, name = min((info.max_context, "the model's context"), (cache_tokens, "the KV cache"))
    if len(request.prompt) >= length:
        message = f"The prompt has {len(request.prompt)} tokens, and {name} holds {length} with the reply."
        raise PromptTooLong(message, "prompt")
    return length - len(request.prompt)

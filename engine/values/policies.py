"""The list of JSON repair policies, and the choice of those that apply to a request."""

from threading import Lock

from formwork.engine.request import Request
from formwork.engine.values.loops import LoopEnding
from formwork.engine.values.nulling import Nulling
from formwork.engine.values.policy import Reply, ValuePolicy
from formwork.engine.values.rewriting.backslashes import CopiedBackslashes
from formwork.engine.values.rewriting.rewriter import Rewriting
from formwork.engine.values.rewriting.tokens import free_tokens
from formwork.grammar.constraints import JsonSchema, ToolCalls
from formwork.grammar.readings.locales import known_words
from formwork.grammar.vocabulary import Vocabulary

POLICIES: tuple[type[ValuePolicy], ...] = (Rewriting, CopiedBackslashes, LoopEnding, Nulling)
"""The JSON repair policies, in order. After each token, the first that asks for a replacement gets it."""

_preparing = Lock()


def is_repaired(request: Request) -> bool:
    return request.repair is not False and isinstance(request.constraint, JsonSchema | ToolCalls)


def policies_for(reply: Reply) -> list[ValuePolicy]:
    return [policy(reply) for policy in POLICIES if policy.suits(reply)] if is_repaired(reply.request) else []


def prepare_tables(vocabulary: Vocabulary, locale: str | None) -> None:
    """Builds the repair policies' token masks and word lists in advance, as that is too slow for a step."""
    with _preparing:
        free_tokens(vocabulary)
        known_words(locale)

"""The list of policies. `repair: false` empties it."""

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
"""The value policies, in order. After each token, the first that asks for a revision gets it."""

_preparing = Lock()


def is_repaired(request: Request) -> bool:
    return request.repair is not False and isinstance(request.constraint, JsonSchema | ToolCalls)


def policies_for(reply: Reply) -> list[ValuePolicy]:
    return [policy(reply) for policy in POLICIES if policy.suits(reply)] if is_repaired(reply.request) else []


def prepare_tables(vocabulary: Vocabulary, locale: str | None) -> None:
    """Build the policies' tables, which takes too long for the middle of a step."""
    with _preparing:
        free_tokens(vocabulary)
        known_words(locale)

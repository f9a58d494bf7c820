"""Cheap requests that fill the server's bounded stores, and why the others stay as they are."""

import json
import random
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.soak.cases import CHAT, CHECK, COMPLETIONS, RESPONSES, TOWN, Case, conforms, word
from benchmarks.soak.files import chat_with_file
from benchmarks.soak.server import KV_CACHE_TOKENS, MAX_RUNNING
from formwork.grammar.schema.forms import MAX_DEPTH

NEVER_FULL = {
    **dict.fromkeys(
        (
            *("decoding.lettered_tokens", "tokens.free_tokens", "guides.telling_tokens", "lexer.lexer_for"),
            *("leading_space._spaced_tokens", "retokenizer.retokenizer_for", "thinking._encode_markup"),
            *("translation.literal_tokens", "trial._sorted_tokens", "memos.memos_for"),
            *("layout._after_byte", "layout._after_string_byte"),
        ),
        "has an entry for each vocabulary, layout or marker",
    ),
    "scanner._merge_slots": "belongs to one grammar, and leaves the grammar cache with it",
    "parameter_types._parse": "serves models that write a call's arguments in tags",
    **dict.fromkeys(("locales.parse_locale", "locales._words_with"), "has an entry for each locale"),
    **dict.fromkeys(
        ("labels.key_words", "labels._similarity", "written_numbers._spellings"),
        "has entries of a few words, for the spans of evidence",
    ),
    **dict.fromkeys(("next_tokens._token_within", "copying._names_of"), "has entries of a word, for drafts"),
    "adapter._short_form": "serves tuned adapters",
    "ImageEncoder._recent": "serves models that take images",
}


class Filler(NamedTuple):
    stores: tuple[str, ...]
    make: Callable[[random.Random], Case]
    batch: int
    """How many requests to send at a time while filling one of the server's bounded stores."""


def _check(kind: str, constraint: dict[str, Any], *texts: str) -> Case:
    body = {"structured_outputs": constraint, "texts": texts}
    accepted = [{"accepted": True, "offset": None}] * len(texts)
    return Case(kind, CHECK, body, lambda reply: json.loads(reply)["results"] == accepted)


def _large_response(rng: random.Random) -> Case:
    """Makes a request that fills the store of responses with metadata, which the model never reads."""
    metadata = {"note": "x" * rng.randrange(500_000)}
    body = {"input": word(rng), "truncate_prompt_tokens": 2, "max_output_tokens": 1, "min_tokens": 1}
    return Case("large response", RESPONSES, body | {"metadata": metadata}, len, may_be_cut=True)


def _large_file(rng: random.Random) -> Case:
    """Makes a request whose large file is cached, and then refused as too long for the context."""
    text = f"{word(rng)} " * 300_000
    return Case("large file", CHAT, chat_with_file("log.txt", text.encode()))


def _tenant(rng: random.Random) -> Case:
    """Makes a new tenant's request, whose reply copies a value that follows its key in the prompt."""
    pattern = '"a":1,[0-9]'
    body = {"prompt": "a 1", "structured_outputs": {"regex": pattern}, "cache_salt": word(rng)}
    return Case("new tenant", COMPLETIONS, body, re.compile(pattern).fullmatch)


def _new_text(rng: random.Random) -> Case:
    body = {"prompt": "a", "max_tokens": 23, "ignore_eos": True, "temperature": 2, "cache_salt": word(rng)}
    return Case("new text", COMPLETIONS, body, len)


def _too_short(kind: str, constraint: dict[str, Any]) -> Case:
    """Makes a request that is refused after a search for its shortest ending, which fills caches."""
    body = {"prompt": "a", "structured_outputs": constraint, "on_length": "close", "max_tokens": 1}
    return Case(kind, COMPLETIONS, body)


def _new_options(rng: random.Random) -> Case:
    return _too_short("new options", {"choice": [word(rng) for _ in range(128)]})


def _new_regex(rng: random.Random) -> Case:
    return _too_short("new regex", {"regex": f"{word(rng)}[0-9]{{4}}"})


def _new_rules(rng: random.Random) -> Case:
    """Makes a grammar with new rules, for each state of which xgrammar caches a mask."""
    banned = ["".join(rng.sample(string.ascii_lowercase[1:], 8)) for _ in range(8)]
    rules = [f"r{index} ::= [^{letters}.]*" for index, letters in enumerate(banned)]
    root = "root ::= " + " ".join(f'r{index} "."' for index in range(len(rules)))
    return _check("new rules", {"grammar": "\n".join([root, *rules])}, "a." * len(rules))


def _deep_document(rng: random.Random) -> Case:
    """Makes a deeply nested document, for each depth of which the lexer caches new states."""
    numbers = [f"{rng.randrange(10**23, 10**24)}," for _ in range(16)]
    openers = ["["] * rng.randrange(MAX_DEPTH - len(numbers)) + [f"[{number}" for number in numbers]
    text = "".join(openers) + json.dumps("".join(word(rng) for _ in range(40))) + "]" * len(openers)
    return _check("deep document", {"json": {"type": "array"}}, text)


def _new_keys(rng: random.Random) -> Case:
    """Makes a document with new keys, each token of which is a new cached state key."""
    return _check("new keys", {"json": {"type": "object"}}, json.dumps({word(rng): 1 for _ in range(32)}))


def _new_patterns(rng: random.Random) -> Case:
    """Makes a schema with new patterns, which a worker compiles."""
    names = [word(rng) for _ in range(8)]
    properties = {name: {"type": "string", "pattern": f"^{name}[0-9]$"} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    return _check("new patterns", {"json": schema}, json.dumps({name: f"{name}1" for name in names}))


def _new_bounds(rng: random.Random) -> Case:
    numbers = [{"type": "number", "maximum": rng.randrange(10**5) + 0.5} for _ in range(8)]
    return _check("new bounds", {"json": {"type": "array", "prefixItems": numbers}}, "[0]")


def _many_choices(rng: random.Random) -> Case:
    body = {"prompt": word(rng), "structured_outputs": {"json": TOWN}, "n": MAX_RUNNING, "max_tokens": 4}
    return Case("many choices", COMPLETIONS, body, conforms(TOWN), may_be_cut=True)


def _long_prompt(rng: random.Random) -> Case:
    body = {"prompt": [rng.randrange(100, 1000) for _ in range(KV_CACHE_TOKENS - 1)], "max_tokens": 1}
    return Case("long prompt", COMPLETIONS, body | {"min_tokens": 1}, len, may_be_cut=True)


# The last two go last, since other requests take from what they fill.
FILLERS = (
    Filler(("Store._entries",), _large_response, 32),
    Filler(("FileReader._recent",), _large_file, 4),
    Filler(("History.tenants", "History.fields"), _tenant, 32),
    Filler(("History.followers",), _new_text, 16),
    Filler(("retokenizer._split", "retokenizer._encode_after"), _new_options, 8),
    Filler(("Compiler._cache", "patterns.shortest_match"), _new_regex, 16),
    Filler(("patterns.translate",), _new_patterns, 4),
    Filler(("scalars.backend_verdict",), _new_bounds, 4),
    Filler(("XgrammarBackend",), _new_rules, 4),
    Filler(("Lexer._verdicts", "lexer._after", "lexer._after_byte"), _deep_document, 2),
    Filler(("Memos",), _new_keys, 4),
    Filler(("MatcherPool",), _many_choices, 1),
    Filler(("BlockPool",), _long_prompt, 1),
)

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from formwork.grammar import compiler as compiler_module
from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.compiler import Compiler
from formwork.grammar.constraints import JsonSchema, Regex
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Verdict
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import forbid
from tests.grammar.walks import encode, legal


def constant(value):
    return JsonSchema(json.dumps({"const": value}))


@pytest.fixture
def fresh():
    compiler = Compiler(byte_vocabulary())
    yield compiler
    compiler.close()


async def test_concurrent_requests_share_a_compile_that_outlives_a_cancelled_one(fresh, monkeypatch):
    gate, build = threading.Event(), compiler_module._build
    monkeypatch.setattr(compiler_module, "_build", lambda *arguments: gate.wait() and build(*arguments))
    leaver, first, second = (asyncio.create_task(fresh.compile(constant(1))) for _ in range(3))
    await asyncio.sleep(0)
    leaver.cancel()
    await asyncio.sleep(0)
    gate.set()
    assert await first is await second is await fresh.compile(constant(1))
    assert (fresh.stats.compiles, fresh.stats.cache_misses, fresh.stats.cache_hits) == (1, 1, 3)


def test_the_cache_drops_the_least_recently_used(fresh, monkeypatch):
    monkeypatch.setattr(compiler_module, "MAX_CACHED", 2)
    one, two, _, _ = (fresh.compile_now(constant(value)) for value in (1, 2, 1, 3))
    assert fresh.stats.cached == 2
    assert fresh.compile_now(constant(1)) is one
    assert fresh.compile_now(constant(2)) is not two


def test_a_small_constraint_does_not_queue_behind_large_ones(fresh, monkeypatch):
    gate, build = threading.Event(), compiler_module._build

    def held_if_large(constraint, backends):
        return build(constraint, backends) if len(constraint.text) < 100 else gate.wait()

    monkeypatch.setattr(compiler_module, "_build", held_if_large)
    large = [fresh._submit(constant([n] * 50_000)) for n in range(40)]
    try:
        assert fresh._submit(constant(1)).result(timeout=60).check("1").accepted
        assert not any(future.done() for future in large)
    finally:
        gate.set()


def test_many_patterns_are_still_validated_when_compiled_on_first_use(fresh):
    properties = {f"p{n}": {"type": "string", "pattern": rf"^(?!x){n}\b|y"} for n in range(40)}
    grammar = fresh.compile_now(JsonSchema(json.dumps({"properties": properties})))
    assert grammar.check('{"p7": "7 a"}').accepted
    assert not grammar.check('{"p7": "7a"}').accepted


@pytest.mark.parametrize("constraint", [JsonSchema('{"type": "integer"}'), Regex("[0-9]+")])
def test_check_consults_the_masks(fresh, monkeypatch, constraint):
    """A text that `accept` would take is rejected once a mask leaves out one of its tokens."""
    grammar = fresh.compile_now(constraint)
    kind = type(grammar.plain_guide(None))
    fill_mask = kind.fill_mask
    assert grammar.check("1273").accepted

    def without_seven(guide, mask):
        fill_mask(guide, mask)
        forbid(mask, encode(byte_vocabulary(), "7"))

    monkeypatch.setattr(kind, "fill_mask", without_seven)
    assert grammar.check("1273") == Verdict(False, 2)


def test_a_refusal_is_counted_and_not_cached(fresh):
    with pytest.raises(ConstraintRefused):
        fresh.compile_now(JsonSchema("false"))
    assert (fresh.stats.refusals, fresh.stats.cached) == (1, 0)


def test_a_matcher_has_one_owner_and_comes_back_reset(fresh):
    grammar, vocabulary = fresh.compile_now(constant(12)), byte_vocabulary()
    first, second = grammar.plain_guide(None), grammar.plain_guide(None)
    assert first.matcher.inner is not second.matcher.inner
    assert first.accept(encode(vocabulary, "1")[0])
    first.release()
    first.release()
    assert fresh.stats.matchers_checked_out == 1
    third = grammar.plain_guide(None)
    assert third.matcher.inner is first.matcher.inner
    assert legal(third, vocabulary) == encode(vocabulary, "1")


@pytest.mark.parametrize("backend", [None, "llguidance"])
def test_every_stop_token_waits_for_the_end_and_padding_is_never_legal(vocabulary, backend):
    padded = Vocabulary(vocabulary.tokenizer, vocabulary.size + 40, [2, 0])
    guide = Compiler(padded, backend).compile_now(JsonSchema('{"type": "string"}')).guide()
    opening, closing = encode(padded, '"a'), encode(padded, '"')
    assert all(map(guide.accept, opening))
    assert min(legal(guide, padded)) > 2
    assert max(legal(guide, padded)) < vocabulary.size
    assert not any(map(guide.accept, [0, 1, 2, vocabulary.size + 1]))
    assert all(map(guide.accept, closing))
    assert legal(guide, padded) == [0, 2]
    assert guide.accept(0)
    assert legal(guide, padded) == []
    guide.truncate(len(opening))
    assert guide.accept(closing[0])


def test_llguidance_alone_needs_no_torch_and_ignores_a_local_grammar_module(tmp_path):
    (tmp_path / "formwork.py").write_text("raise SystemExit('shadowed')")
    program = """
import sys
from formwork.grammar.compiler import Compiler
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.backends.bytes import byte_vocabulary
compiler = Compiler(byte_vocabulary(), "llguidance")
assert "formwork.grammar.backends.llg" not in sys.modules
for text in ('{"type": "string"}', '{"pattern": "a"}'):
    assert compiler.compile_now(JsonSchema(text)).check('"a"').accepted
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", program], cwd=tmp_path, check=True)

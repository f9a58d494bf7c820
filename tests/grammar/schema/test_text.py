"""The rules that hold for a document's text under any schema, on both backends."""

import json

import pytest

from tests.grammar.walks import encode, generate, legal, record, writing

PLAIN = record(s={"type": "string"}, n={"type": "array", "items": {"type": "number"}})
DOCUMENT = {"s": "é", "n": [1, 2.5]}
LAYOUTS = {
    "compact": json.dumps(DOCUMENT, ensure_ascii=False, separators=(",", ":")),
    "line": json.dumps(DOCUMENT, ensure_ascii=False),
    "indent": json.dumps(DOCUMENT, ensure_ascii=False, indent=2),
    "wide": json.dumps(DOCUMENT, ensure_ascii=False, indent=4).replace("\n", "\r\n"),
}


@pytest.fixture(params=["xgrammar", "llguidance"])
def plain(request, grammar_of):
    def compile_on_engine(**options):
        grammar = grammar_of(PLAIN, strict=request.param == "xgrammar", **options)
        assert grammar.plan.backend == request.param
        return grammar

    return compile_on_engine


@pytest.mark.parametrize("whitespace", ["auto", "compact", "indent"])
def test_layouts(plain, whitespace):
    admitted = {name for name, text in LAYOUTS.items() if plain(whitespace=whitespace).check(text).accepted}
    assert admitted == (set(LAYOUTS) if whitespace == "auto" else {whitespace})


@pytest.mark.parametrize(
    "string",
    [r"\ud800", r"\udc00", r"\ud800\u0041", "\x01", "\n", r"\x"],
    ids=["high", "low", "unpaired", "control", "newline", "escape"],
)
def test_broken_strings_are_impossible(plain, string):
    assert not plain().check(f'{{"s": "{string}", "n": []}}').accepted


def test_escapes_are_possible(plain):
    assert plain().check(r'{"s": "\ud83d\uDE00 \u00e9 \n \\ \"", "n": []}').accepted


@pytest.mark.parametrize("items", ["7" * 26, "0." + "1" * 26, "1e999", " " * 5, "\n\n\n", "1 , 2"])
def test_runs_are_bounded(plain, items):
    assert not plain().check(f'{{"s": "", "n": [{items}]}}').accepted


def test_a_string_takes_no_special_token_and_no_stray_byte(plain, vocabulary):
    guide = plain().guide()
    assert all(map(guide.accept, encode(vocabulary, '{"s": "')))
    allowed = legal(guide, vocabulary)
    guide.release()
    assert vocabulary.special_tokens.isdisjoint(allowed)
    assert not any(0x80 <= vocabulary.pieces[token][0] < 0xC2 for token in allowed)


def test_whitespace_is_masked_where_only_a_comma_can_follow(plain, vocabulary):
    guide = plain().guide()
    assert all(map(guide.accept, encode(vocabulary, '{"s": "x"')))
    assert all(vocabulary.pieces[token].startswith(b",") for token in legal(guide, vocabulary))
    guide.release()


def test_forced_runs_keep_to_the_layout(plain, vocabulary):
    text = LAYOUTS["indent"]
    reply = generate(plain(whitespace="indent").guide(), vocabulary, writing(vocabulary, text), 100)
    assert reply.stopped
    assert reply.sampled < len(reply.tokens) - 5


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', '{"a": 1, "\\u0061": 2}', '[{"": {"b": 1, "b": 1}}]'])
def test_no_key_repeats(grammar_of, text):
    assert not grammar_of({}).check(text).accepted


def test_the_offset_counts_characters(plain):
    assert plain().check('{"s": "日本", "n": [true]}').offset == 18
    assert plain().check('{"s": "日本"').offset == 10

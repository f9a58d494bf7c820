import re
from random import Random

import pytest

from formwork.grammar.constraints import Regex
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Verdict
from tests.grammar.walks import decode, generate, wandering

CASES = [
    (r"\d{3}-\d{4}", ["555-0199"], ["555-019", "x555-0199", "555-01999", "٥٥٥-0199"]),
    (r"^(yes|no)$", ["yes", "no"], ["yesno", ""]),
    (r"^a$|^b$", ["a", "b"], ["ab"]),
    (r"\Aa/b\Z", ["a/b"], ["ab"]),
    (r'{"n": \d{,2}}', ['{"n": 12}', '{"n": }'], ['{"n": 123}']),
    (r"[\w.-]{1,4}@[a[&&~]{1,3}", ["a.-@[&~"], ["a@b"]),
    (r"[]a]{1,3}[^]a]", ["]a]b"], ["]]"]),
    (r"(?i)ab{1,3}?", ["ABb"], ["a"]),
    (r"(?P<tag>\<b\>)\*+?x", ["<b>**x"], ["b*x"]),
    ("é|日本\n🙂", ["é", "日本\n🙂"], ["è"]),
    (r"<\|im_end\|>", ["<|im_end|>"], [""]),
    (r"\ \"\'\#\:\,", [" \"'#:,"], [""]),
    ("", [""], ["a"]),
]


@pytest.mark.filterwarnings("ignore:Possible")
@pytest.mark.parametrize(("pattern", "matches", "others"), CASES)
def test_the_whole_text_must_match(compiler, vocabulary, pattern, matches, others):
    grammar = compiler.compile_now(Regex(pattern))
    assert [text for text in matches + others if grammar.check(text).accepted] == matches
    for seed in range(3):
        reply = generate(grammar.guide(), vocabulary, wandering(vocabulary, Random(seed)), 200)
        assert reply.stopped
        assert re.fullmatch(pattern, decode(vocabulary, reply.tokens))


def test_check_says_where_the_text_leaves_the_pattern(compiler):
    assert compiler.compile_now(Regex(r"é\d+")).check("é12x") == Verdict(False, 3)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"a(?=b)b", r"`\(\?=` at character 1"),
        (r"(a)\1", "backreferences"),
        (r"\bword", "word boundaries"),
        (r"a*+a", "possessive"),
        (r"\d\p{L}(a", r"`\(` at character 7, which breaks it: missing \)"),
        ("a)(b", r"`\)` at character 1, which breaks it: unbalanced"),
        (r"\p{Nothing}", r"^The regex is broken: Unicode property not found\.$"),
        (r"[^\s\S]", "matches no text"),
        ("((a{1000}){1000}){1000}", "too costly"),
        ("\ud800", "lone surrogate"),
        pytest.param("a" * 1_000_001, "the limit is 1,000,000", id="long"),
    ],
)
def test_refusals_give_the_reason(compiler, pattern, reason):
    with pytest.raises(ConstraintRefused, match=reason):
        compiler.compile_now(Regex(pattern))

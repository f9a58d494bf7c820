from random import Random

import pytest

from formwork.grammar.constraints import Ebnf, Lark, grammar_constraint
from formwork.grammar.errors import ConstraintRefused
from tests.grammar.walks import decode, generate, wandering

MOVES = """// Moves on a board: a::=b
start: move ("; " move)~0..2  # at most three
move: "go " DIR | "wait " INT | "<" /[a-z]{1,3}/ ">"
DIR: "left" | "right"
%import common.INT
"""


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (MOVES, Lark),
        ('\ufeff?start : "::="', Lark),
        ('# start: here\nroot ::= "a:" rest\nrest ::= "b"', Ebnf),
        ('root\n  ::= "a"', Ebnf),
        ("nonsense", Ebnf),
    ],
)
def test_the_notation_is_told_by_the_first_rule(text, kind):
    assert grammar_constraint(text) == kind(text)


@pytest.mark.parametrize(
    "text", [MOVES, "\ufeff" + MOVES.replace("\n", "\r\n")], ids=["plain", "BOM and CRLF"]
)
def test_a_grammar_is_enforced(compiler, vocabulary, text):
    grammar = compiler.compile_now(Lark(text))
    assert grammar.check("go left; wait 12; <ab>").accepted
    assert grammar.check("go up").offset == 3
    reply = generate(grammar.guide(12), vocabulary, wandering(vocabulary, Random(0)), 12)
    assert grammar.check(decode(vocabulary, reply.tokens)).accepted


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("start: missing", "missing"),
        ('start: "a" (', "can't be compiled"),
        ('start: "a"\n  | <|im_start|>', r"`<\|im_start\|>` on line 2"),
        ('start: text\ntext[stop="x"]: /.*/', "`stop` on line 2"),
    ],
)
def test_a_broken_grammar_is_refused_with_the_cause(compiler, text, words):
    with pytest.raises(ConstraintRefused, match=words):
        compiler.compile_now(Lark(text))

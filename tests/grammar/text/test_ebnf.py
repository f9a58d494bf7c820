import pytest

from formwork.grammar.constraints import Ebnf
from formwork.grammar.errors import ConstraintRefused
from tests.grammar.walks import decode, generate, writing

SUMS = """# Sums, with optional spaces.
root ::= sum
sum  ::= term (ws [-+] ws term)*
term ::= [0-9]{1,3}
       | "(" sum ")"   # a comment with "quotes
ws   ::= | " "
"""


@pytest.mark.parametrize(
    ("text", "accepted", "rejected"),
    [
        (SUMS, ["1", "(1 + 22)-333"], ["", "1234", "(1", "1  + 2"]),
        ("\ufeff" + SUMS.replace("\n", "\r\n\r\n"), ["(1 + 22)-333"], ["(1"]),
        ('root ::= . "#" .{,2}', ["é#", "\n#🙂b"], ["#", "a#bcd"]),
        ("root ::= 1st-part '\"\\''\n1st-part ::= \"\\[\\x41\\u00e9\\]\"", ["[Aé]\"'"], ["[Aé]"]),
        ('root ::= root "a" | "b"', ["baa"], ["ab"]),
        ('root ::= ("a"{2, -1} |) (= "x") "x"+?', ["", "aaaxx"], ["ax"]),
        ('root ::= "é" | "è"', ["é", "è"], ["e"]),
        ('root ::= Token\nToken ::= "t"', ["t"], [""]),
    ],
)
def test_both_dialects_are_read(compiler, text, accepted, rejected):
    grammar = compiler.compile_now(Ebnf(text))
    assert [text for text in accepted + rejected if grammar.check(text).accepted] == accepted


def test_fixed_text_is_forced(compiler, vocabulary):
    grammar = compiler.compile_now(Ebnf('root ::= "The total of the caf" [éè] " bill is " [0-9] " euros."'))
    text = "The total of the café bill is 7 euros."
    reply = generate(grammar.guide(), vocabulary, writing(vocabulary, text), 50)
    assert (decode(vocabulary, reply.tokens), reply.stopped) == (text, True)
    assert reply.sampled <= 3


def test_a_forced_run_is_bounded(compiler):
    doubling = "\n".join(f"r{level} ::= r{level + 1} r{level + 1}" for level in range(40))
    guide = compiler.compile_now(Ebnf(f'root ::= r0\n{doubling}\nr40 ::= "word "')).guide()
    assert 0 < len(guide.forced_run().tokens) <= 256
    guide.release()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('start ::= "a"', "no rule `root`"),
        ('root ::= "a"\n  item', "line 2, column 3: the rule `item` is not defined"),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a', "line 1, column 10"),
        ('start: "a"', "Rules have the form"),
        ('root ::= "b" | loop\nloop ::= "a" loop+', "`loop` can never end"),
        ('root ::= "a"{3,1}', "can't be compiled"),
        pytest.param("root ::= " + "(" * 30_000, "nest more than 100 deep", id="deep"),
    ],
)
def test_refusals_give_the_reason(compiler, text, reason):
    with pytest.raises(ConstraintRefused, match=reason):
        compiler.compile_now(Ebnf(text))

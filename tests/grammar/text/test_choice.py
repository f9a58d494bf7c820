import pytest

from formwork.grammar.constraints import Choice
from formwork.grammar.errors import ConstraintRefused
from tests.grammar.walks import decode, generate, writing

OPTIONS = ("yes", "yes, but", "", 'a "b" \\ /c/', "line\nbreak\t\x7f", "日本語", "a|b.*", "<|im_end|>", "yes")


def test_options_are_literal_text(compiler):
    grammar = compiler.compile_now(Choice(OPTIONS))
    assert all(grammar.check(option).accepted for option in OPTIONS)
    assert not any(grammar.check(text).accepted for text in ("ye", "yes,", "a", "bb", "yesyes"))


def test_the_rest_of_an_option_is_forced(compiler, vocabulary):
    text = "Refund the order in full and apologise"
    grammar = compiler.compile_now(Choice((text, "Escalate to a manager")))
    reply = generate(grammar.guide(), vocabulary, writing(vocabulary, text), 50)
    assert (decode(vocabulary, reply.tokens), reply.stopped, reply.sampled) == (text, True, 1)


def test_thousands_of_options_are_served(compiler):
    grammar = compiler.compile_now(Choice(tuple(f"label {number * 7919}" for number in range(10_000))))
    assert grammar.check("label 79190").accepted
    assert not grammar.check("label 79191").accepted


@pytest.mark.parametrize(
    ("options", "reason"),
    [((), "needs 1 to 50,000 options"), (("\udc00",), "lone surrogate"), (("\x04",), "no tokens")],
)
def test_refusals_give_the_reason(compiler, options, reason):
    with pytest.raises(ConstraintRefused, match=reason):
        compiler.compile_now(Choice(options))

import pytest

from formwork.grammar.constraints import Choice, JsonSchema
from tests.grammar.walks import decode, encode, generate, legal, writing


@pytest.mark.parametrize("text", [" yes", "yes", " Wednesday", ' {"a": 1}'])
def test_the_first_token_may_carry_a_space(compiler, vocabulary, text):
    constraint = JsonSchema('{"type": "object"}') if "{" in text else Choice(("yes", "Wednesday"))
    guide = compiler.compile_now(constraint).guide(leading_space=True)
    reply = generate(guide, vocabulary, writing(vocabulary, text), 20, coalesce=False)
    assert (decode(vocabulary, reply.tokens), reply.stopped) == (text, True)


def test_the_space_is_no_part_of_the_text(compiler, vocabulary):
    guide = compiler.compile_now(Choice(("Wednesday", " no"))).guide(leading_space=True)
    assert encode(vocabulary, " no")[0] not in legal(guide, vocabulary)
    assert all(map(guide.accept, encode(vocabulary, " Wednesday")))
    assert guide.settled == 1
    guide.truncate(0)
    assert all(map(guide.accept, [*encode(vocabulary, " "), *encode(vocabulary, " no")]))
    guide.release()


def test_a_first_forced_run_is_written_with_the_space(compiler, vocabulary):
    guide = compiler.compile_now(Choice(("Mood: good", "Mood: bad"))).guide(leading_space=True)
    assert decode(vocabulary, guide.forced_run().tokens) == " Mood:"
    guide.release()

import pytest

from formwork.grammar.constraints import Dfa
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Verdict
from tests.grammar.walks import legal


@pytest.fixture
def build(compiler, vocabulary):
    def build(transitions, accept):
        ids = vocabulary.tokenizer.token_to_id
        edges = tuple((a, ids(token) if isinstance(token, str) else token, b) for a, token, b in transitions)
        return compiler.compile_now(Dfa(0, frozenset(accept), edges))

    return build


def spelled(vocabulary, tokens):
    return [vocabulary.pieces[token].decode() for token in tokens]


def test_masks_follow_the_state_and_skip_dead_ends(build, vocabulary):
    guide = build([(0, "a", 1), (0, "b", 7), (7, "b", 7), (1, "c", 1)], accept={1}).guide()
    assert spelled(vocabulary, legal(guide, vocabulary)) == ["a"]
    assert not guide.accept(vocabulary.tokenizer.token_to_id("b"))
    assert guide.accept(vocabulary.tokenizer.token_to_id("a"))
    assert spelled(vocabulary, legal(guide, vocabulary)) == ["<|im_end|>", "c"]
    assert guide.forced_run().tokens == []
    guide.truncate(0)
    assert spelled(vocabulary, legal(guide, vocabulary)) == ["a"]
    guide.release()


def test_single_exits_are_forced_in_the_users_own_tokens(build, vocabulary):
    guide = build([(0, "t", 1), (1, "h", 2), (2, "e", 3)], accept={3}).guide()
    assert spelled(vocabulary, guide.forced_run().tokens) == ["t", "h", "e", "<|im_end|>"]
    guide.release()


def test_a_stop_token_may_be_spelled_as_a_transition(build):
    grammar = build([(0, "a", 1), (1, "<|im_end|>", 2)], accept={2})
    assert grammar.check("a").accepted


def test_check_tries_every_spelling(build):
    grammar = build([(0, "t", 1), (1, "h", 2), (0, "th", 3), (2, "e", 4), (3, "in", 4)], accept={4})
    assert [grammar.check(text) for text in ("the", "thin", "th", "thex")] == [
        Verdict(True),
        Verdict(True),
        Verdict(False, 2),
        Verdict(False, 3),
    ]


@pytest.mark.parametrize(
    ("transitions", "reason"),
    [
        ([(0, "a", 0), (2, "a", 1)], "no path from its start"),
        ([(0, 49_152, 1)], "transition 0 has the token id 49152"),
        ([(0, -1, 1)], "not in this model's vocabulary"),
        ([(0, "a", 1), (0, "a", 2)], "transition 1 is a second way out of state 0"),
        ([(0, "<|im_end|>", 2)], "must lead to an accepting state"),
    ],
)
def test_refusals_give_the_reason(build, transitions, reason):
    with pytest.raises(ConstraintRefused, match=reason):
        build(transitions, accept={1})

import pytest

from formwork.grammar.constraints import Choice, Regex
from tests.grammar.walks import encode


@pytest.fixture
def run_after(compiler, vocabulary):
    def run_after(constraint, text=""):
        guide = compiler.compile_now(constraint).guide()
        assert all(map(guide.accept, encode(vocabulary, text)))
        run = guide.forced_run()
        assert run == guide.forced_run()
        assert all(map(guide.accept, run.tokens))
        guide.release()
        return [vocabulary.pieces[token].decode() for token in run.tokens], run.healing_text.decode()

    return run_after


def test_a_tail_that_a_legal_token_spans_is_held_back(run_after):
    assert run_after(Choice(("It is interesting", "It is internal"))) == (["It", " is"], " inter")


def test_a_tail_that_only_illegal_tokens_span_is_forced(run_after):
    assert run_after(Regex(r"It is inter\d")) == (["It", " is", " inter"], "")


def test_the_last_of_several_spaces_is_left_to_the_next_word(run_after):
    assert run_after(Regex("Name:    [a-z]+")) == (["Name", ":"], "    ")


def test_the_stop_token_is_forced_only_where_nothing_else_is_legal(run_after):
    assert run_after(Regex(r"\d done"), "4") == ([" done", "<|im_end|>"], "")
    assert run_after(Regex(r"\d"), "4") == (["<|im_end|>"], "")
    assert run_after(Regex(r"\d+"), "4") == ([], "")


def test_a_run_stops_before_a_character_that_is_not_yet_decided(compiler, vocabulary):
    guide = compiler.compile_now(Choice(("Mood: 🙂", "Mood: 🙃"))).guide()
    run = guide.forced_run()
    written = vocabulary.text_of(run.tokens)
    assert (written, written + run.healing_text) == (b"Mood:", "Mood: 🙂".encode()[:-1])
    guide.release()

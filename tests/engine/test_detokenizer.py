from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from formwork.engine.errors import EngineError
from formwork.engine.events import Token
from formwork.engine.output.detokenizer import IncrementalDetokenizer


def stream(pieces, stops=()):
    transcript, deltas = IncrementalDetokenizer(0, "content", stops, lambda _: True), []
    for piece in pieces:
        transcript.add(Token(0, "sampled", piece))
        deltas.append(transcript.take())
        if transcript.stopped:
            break
    return [delta for delta in [*deltas, transcript.take(last=True)] if delta]


@given(st.text("ab晴😀\ufffd", max_size=20), st.text("ab晴", min_size=1, max_size=3), st.data())
def test_any_split_gives_the_text_before_the_stop_string(text, stop, data):
    raw = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(raw)))) | {0, len(raw)})
    deltas = stream([raw[start:end] for start, end in pairwise(cuts)], [stop])
    expected = text.split(stop)[0]
    assert "".join(delta.text for delta in deltas) == expected
    assert b"".join(token.piece for delta in deltas for token in delta.tokens) == expected.encode()


def test_only_what_may_start_a_stop_string_is_held_back():
    assert [delta.text for delta in stream([b"a", b"EN", b"x", b"b"], ["END"])] == ["a", "ENx", "b"]


def test_ten_broken_tokens_in_a_row_are_an_error_and_nine_are_not():
    nine = [b"\xff"] * 9 + [b"a"]
    assert "".join(delta.text for delta in stream(nine * 2)) == ("\ufffd" * 9 + "a") * 2
    with pytest.raises(EngineError, match="10 tokens in a row"):
        stream([b"\xff"] * 10)


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_a_reply_cut_inside_a_character_ends_before_it(kept):
    assert "".join(delta.text for delta in stream([b"ok ", "😀".encode()[:kept]])) == "ok "

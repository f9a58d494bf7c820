import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import Retokenizer
from tests.grammar.walks import encode

CORPUS = ['{"name": "the café", "order_number": 12} the name of the order\n'] * 4


def sentencepiece(prefix_by):
    """Byte fallbacks, `▁` for a space, and a space put before the text in either of the usual ways."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, list(map(tuple, model["merges"])), byte_fallback=True))
    if prefix_by == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(["</s>"])
    return Vocabulary(tokenizer, len(pieces), [0])


@pytest.fixture(scope="module", params=["byte level", "normalizer", "metaspace"])
def family(request, vocabulary):
    if request.param != "byte level":
        vocabulary = sentencepiece(request.param)
    return vocabulary, Retokenizer(vocabulary)


def test_text_continues_in_the_tokenizers_own_tokens(family):
    vocabulary, retokenizer = family
    tokens = encode(vocabulary, '{"name": "the café 🙂", "order_number": 12}')
    for cut in range(1, len(tokens)):
        assert retokenizer.encode(tokens[:cut], vocabulary.text_of(tokens[cut:])) == tuple(tokens[cut:])


@given(st.text('name "_:\n▁é🙂', max_size=12), st.text('name "_:\n▁é🙂', max_size=12))
def test_tokens_spell_exactly_the_text(family, before, text):
    vocabulary, retokenizer = family
    assert vocabulary.text_of(retokenizer.encode(encode(vocabulary, before), text.encode())) == text.encode()


def test_a_special_tokens_spelling_stays_text(family):
    vocabulary, retokenizer = family
    text = b"a" + vocabulary.pieces[vocabulary.stop_tokens[0]] + b"b"
    tokens = retokenizer.encode([], text)
    assert vocabulary.text_of(tokens) == text
    assert vocabulary.special_tokens.isdisjoint(tokens)


def test_a_partial_character_is_left_out(family):
    vocabulary, retokenizer = family
    assert vocabulary.text_of(retokenizer.encode([], "the café".encode()[:-1])) == b"the caf"

"""A vocabulary of single bytes, for compiling constraints without a model."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from formwork.grammar.vocabulary import Vocabulary


@cache
def byte_vocabulary() -> Vocabulary:
    """Builds a vocabulary with one token for each byte, and a stop token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return Vocabulary(tokenizer, len(alphabet) + 1, [len(alphabet)])

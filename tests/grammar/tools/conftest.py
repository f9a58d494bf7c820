import pytest
from tokenizers import Tokenizer

from formwork.grammar.compiler import Compiler
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.vocabulary import Vocabulary


@pytest.fixture(scope="package")
def special(vocabulary):
    """A compiler and its vocabulary, in which every format's markers are special tokens."""
    tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    tokenizer.add_special_tokens(sorted({marker for form in FORMATS.values() for marker in form.markers}))
    vocabulary = Vocabulary(tokenizer, tokenizer.get_vocab_size(), vocabulary.stop_tokens)
    compiler = Compiler(vocabulary)
    yield compiler, vocabulary
    compiler.close()


@pytest.fixture(params=["text", "special"])
def either(request, compiler, vocabulary, special):
    """A compiler and its vocabulary, with the formats' markers as plain text and as special tokens."""
    return special if request.param == "special" else (compiler, vocabulary)

import pytest

from formwork.engine.errors import ModelRefused
from formwork.engine.weights.gguf.header import read_header
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.gguf.tokenizer import build_tokenizer
from formwork.grammar.vocabulary import Vocabulary
from tests.engine.weights.gguf_files import VOCABULARY, random_llama, write_gguf
from tests.engine.weights.models import opened
from tests.producers.install import llama_cpp

REAL_VOCABULARIES = (
    "llama-spm llama-bpe phi-3 qwen2 qwen35 gemma-4 refact starcoder gpt-2 command-r deepseek-coder"
)
SEPARATOR = "\n__ggml_vocab_test__\n"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *BYTES, "▁", "a", "b", "ab", "ba", "▁a"],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 6,
    "tokenizer.ggml.scores": [0.0] * 262 + [-2.0, -1.0, -3.0],
    "tokenizer.ggml.unknown_token_id": 0,
}


@pytest.fixture(scope="module")
def with_vocabulary(tmp_path_factory):
    architecture, metadata, tensors = random_llama()

    def open_file(changes):
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return opened(write_gguf(path, architecture, metadata | VOCABULARY | changes, tensors))

    return open_file


def test_a_byte_level_vocabulary_and_its_template(with_vocabulary):
    checkpoint = with_vocabulary({})
    tokenizer = checkpoint.tokenizer
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "hi hi<think>"}])["input_ids"]
    assert tokens == [1, 259, 260, 262, 2]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "hi hi<think>"
    assert checkpoint.generation_config.eos_token_id == [2, 0]
    assert Vocabulary(tokenizer.backend_tokenizer, 288, [2]).pieces[260:264] == [
        b" hi",
        b"12",
        b"<think>",
        b"",
    ]


@pytest.mark.parametrize(("rule", "tokens"), [("smollm", ["1", "2"]), ("llama-bpe", ["<|im_start|>", "12"])])
def test_the_named_rule_splits_the_text(rule, tokens, with_vocabulary):
    assert with_vocabulary({"tokenizer.ggml.pre": rule}).tokenizer("12").tokens() == tokens


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(prefix, with_vocabulary):
    tokenizer = with_vocabulary(SENTENCEPIECE | {"tokenizer.ggml.add_space_prefix": prefix}).tokenizer
    encoded = tokenizer("aba é")
    assert encoded.tokens() == ["<s>", "▁a" if prefix else "a", "ba", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.input_ids, skip_special_tokens=True) == "aba é"
    assert Vocabulary(tokenizer.backend_tokenizer, 288, [2]).pieces[264] == b" a"


def test_a_text_with_two_ids_keeps_the_last(with_vocabulary):
    tokens = [*VOCABULARY["tokenizer.ggml.tokens"]]
    tokens[0] = "<think>"
    tokenizer = with_vocabulary({"tokenizer.ggml.tokens": tokens}).tokenizer
    assert (len(tokenizer), tokenizer.encode("<think>")) == (263, [262])


def test_a_template_for_tools(with_vocabulary):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = with_vocabulary(named).tokenizer
    assert tokenizer.get_chat_template(tools=[{}]) == "tools"
    assert tokenizer.get_chat_template() == VOCABULARY["tokenizer.chat_template"]


@pytest.mark.parametrize("key", ["tokenizer.ggml.pre", "tokenizer.ggml.model"])
def test_an_unknown_kind_is_named(key, with_vocabulary):
    with pytest.raises(ModelRefused, match="novel, is not supported"):
        with_vocabulary({key: "novel"}).tokenizer  # noqa: B018


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", REAL_VOCABULARIES.split())
def test_texts_are_split_as_llama_cpp_splits_them(name):
    path, inputs, outputs = (
        llama_cpp() / f"models/ggml-vocab-{name}.gguf{end}" for end in ("", ".inp", ".out")
    )
    tokenizer = build_tokenizer(Metadata(*read_header(path)))
    texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, outputs.read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))

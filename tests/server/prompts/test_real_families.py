"""The vendors' templates and vocabularies that llama.cpp's source holds."""

import re

import pytest

from formwork.engine.weights.gguf.header import read_header
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.gguf.tokenizer import build_tokenizer
from formwork.grammar.tools.formats import FORMATS
from formwork.server.prompts.prompter import Prompter
from tests.engine.scripted import load_tokenizer
from tests.producers.install import llama_cpp
from tests.server.prompts.conversations import CONVERSATIONS, missing
from tests.server.prompts.families import (
    ANSWER,
    GEMMA_4,
    GPT_OSS,
    MINISTRAL,
    QWEN_3_5,
    Family,
    assert_speaks_its_format,
    speaking,
    with_markers,
)
from tests.server.scripting import tokenizer_with

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NOT_FOR_CHAT = ("tts", "ASR", "translategemma", "firefunction")
"""The templates that are not for chat. The last needs variables that only its provider sets."""


def writing(name, thinking=""):
    form, markers = FORMATS[name], tuple(re.findall("<[^>]+>", thinking))
    return Family(name, form.write([("weather", ANSWER)]), thinking, markers=form.markers + markers)


FAMILIES = [
    ("Qwen3.5-4B", "qwen35", QWEN_3_5),
    ("Qwen3-Coder", "qwen2", QWEN_3_5._replace(thinking="")),
    ("google-gemma-4-31B-it", "gemma-4", GEMMA_4),
    ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", writing("llama")),
    ("microsoft-Phi-3.5-mini-instruct", "phi-3", writing("plain")),
    ("openai-gpt-oss-120b", None, GPT_OSS),
    ("mistralai-Ministral-3-14B-Reasoning-2512", None, MINISTRAL),
    ("mistralai-Mistral-Nemo-Instruct-2407", None, writing("mistral_nemo")),
    ("GLM-4.6", None, writing("glm_4_5", "{}</think>")),
    ("GLM-4.7-Flash", None, writing("glm_4_7", "{}</think>")),
    ("LFM2-8B-A1B", None, writing("lfm_2")),
    ("LFM2.5-8B-A1B", None, writing("lfm_2", "<think>{}</think>")),
    ("ByteDance-Seed-OSS", None, writing("seed_oss", "<seed:think>{}</seed:think>")),
    ("ibm-granite-granite-3.3-2B-Instruct", None, writing("granite_3")),
    ("deepseek-ai-DeepSeek-V3.1", None, writing("deepseek_v3_1", "{}</think>")),
    ("deepseek-ai-DeepSeek-V4", None, writing("deepseek_v4", "{}</think>")),
    ("NVIDIA-Nemotron-Nano-v2", None, writing("nemotron", "{}</think>")),
]


def template(name):
    return (llama_cpp() / f"models/templates/{name}.jinja").read_text()


def test_ordinary_conversations_are_whole(subtests):
    names = [path.stem for path in sorted(llama_cpp().glob("models/templates/*.jinja"))]
    names = [name for name in names if not any(word in name for word in NOT_FOR_CHAT)]
    assert len(names) > 60
    for name in names:
        with subtests.test(name):
            prompter, decode = Prompter(tokenizer_with(template(name)), 32768), load_tokenizer().decode
            lost = {title: missing(prompter, decode, each) for title, each in CONVERSATIONS.items()}
            assert not any(lost.values()), lost


@pytest.mark.parametrize(("name", "vocabulary", "family"), FAMILIES, ids=[name for name, _, _ in FAMILIES])
def test_a_family_speaks_its_format(name, vocabulary, family):
    if vocabulary:
        tokenizer = build_tokenizer(
            Metadata(*read_header(llama_cpp() / f"models/ggml-vocab-{vocabulary}.gguf"))
        )
    else:
        tokenizer = with_markers(family.markers)
    with speaking(tokenizer, template(name)) as server:
        assert_speaks_its_format(server, family)

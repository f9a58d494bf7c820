"""Checks against llama.cpp's own converter and vocabularies. LLAMA_CPP_SOURCE names a checkout of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

from formwork.engine.weights.gguf.header import read_header
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.gguf.tokenizer import build_tokenizer
from formwork.engine.weights.stock import streamed_model
from tests.engine.weights.families import FAMILIES
from tests.engine.weights.models import SIZES, language_model, logits, opened

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
VOCABULARIES = (
    "llama-spm llama-bpe phi-3 qwen2 qwen35 gemma-4 refact starcoder gpt-2 command-r deepseek-coder"
)
SEPARATOR = "\n__ggml_vocab_test__\n"
CONVERT = """
import json, sys
from pathlib import Path
import conversion, gguf

for folder in Path(sys.argv[1]).iterdir():
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    converter = getattr(converter, "Ministral3Model", converter)
    converter.set_vocab, converter.no_mtp = lambda self: None, True
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True).write()
"""
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Converts all the models in one process, which has llama.cpp's own version of the gguf package."""
    folder = tmp_path_factory.mktemp("converted")
    for family, (model_type, settings, *_) in FAMILIES.items():
        language_model(model_type, **settings).save_pretrained(folder / family)
        tokenizer = {"model": {"vocab": [""] * SIZES["vocab_size"]}, "added_tokens": []}
        (folder / family / "tokenizer.json").write_text(json.dumps(tokenizer))
        if model_type == "granitemoehybrid":
            # The converter knows the layer's type only by its name in the released configs.
            config = folder / family / "config.json"
            config.write_text(config.read_text().replace('"full_attention"', '"attention"'))
    path = {"PYTHONPATH": f"{SOURCE}/gguf-py{os.pathsep}{SOURCE}"}
    subprocess.run([sys.executable, "-c", CONVERT, folder], env=os.environ | path, check=True)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_has_its_old_logits(family, folder):
    converted, original = (streamed_model(opened(folder / family / file)) for file in ("model.gguf", ""))
    assert_close(logits(converted), logits(original), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_texts_are_split_as_llama_cpp_splits_them(name):
    path = f"{SOURCE}/models/ggml-vocab-{name}.gguf"
    tokenizer = build_tokenizer(Metadata(*read_header(Path(path))))
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))

"""Mistral's repositories, whose tokenizer is tekken.json, with and without mistral-common installed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers.utils import is_mistral_common_available

from formwork.engine.errors import ModelRefused
from tests.engine.models.saved import tiny_tokenizer
from tests.engine.weights.models import language_model, opened
from tests.producers.install import packages

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TEXT = "Zwölf Boxkämpfer: 1,250.00 €\n\n  東京 🙂"
WITH_MISTRAL_COMMON = """
import json, sys
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.utils import is_mistral_common_available
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.grammar.vocabulary import Vocabulary

assert is_mistral_common_available()
text, *folders = sys.argv[1:]
print(Tekkenizer.from_file(f"{folders[0]}/tekken.json").encode(text, False, False))
for folder in folders:
    tokenizer = open_checkpoint(EngineOptions(model=folder)).tokenizer
    print(tokens := tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
    assert Vocabulary(tokenizer.backend_tokenizer, len(tokenizer), [2]).text_of(tokens) == text.encode()
"""


def save_with_tekken(folder):
    language_model("mistral").config.save_pretrained(folder)
    shutil.copy(packages() / "mistral_common/data/tekken_240911.json", folder / "tekken.json")


def test_the_tokens_are_mistrals_own_and_a_tokenizer_json_is_preferred(tmp_path):
    alone, both, installed = (tmp_path / name for name in ("alone", "both", "installed"))
    for folder in alone, both:
        save_with_tekken(folder)
    tiny_tokenizer().save_pretrained(both)
    installed.mkdir()
    for package in packages().iterdir():
        if package.name.startswith(("mistral_common", "pydantic_extra_types", "pycountry", "sentencepiece")):
            (installed / package.name).symlink_to(package)
    path = os.pathsep.join([str(installed), *sys.path])
    command = [sys.executable, "-c", WITH_MISTRAL_COMMON, TEXT, alone, both]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    expected, from_tekken, from_json = map(json.loads, output.splitlines())
    assert from_tekken == expected
    assert from_json == tiny_tokenizer().encode(TEXT)


@pytest.mark.skipif(is_mistral_common_available(), reason="mistral-common is installed")
def test_without_mistral_common_the_refusal_says_to_install_it(tmp_path):
    save_with_tekken(tmp_path)
    with pytest.raises(ModelRefused, match=r"only Mistral's tekken\.json.*pip install mistral-common"):
        opened(tmp_path).tokenizer  # noqa: B018

"""What a start keeps for the next one, and when that is used."""

import shutil
import subprocess
import sys

import pytest
import torch

from formwork import caching
from formwork.caching import CacheEntry
from formwork.engine.cpu import build
from formwork.engine.errors import ModelRefused
from formwork.engine.loading import build_runner
from formwork.engine.models.parity import Reference
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from tests.engine.models.saved import save_tiny_model
from tests.engine.models.tiny import run_alone

SMALL = {"device": "cpu", "kv_cache_tokens": 64, "max_running": 2}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """An empty cache folder, but for the compiled kernels."""
    for module in "formwork.caching", "formwork.engine.cpu.packed.cache":
        monkeypatch.setattr(f"{module}.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def checks(monkeypatch):
    checks = []
    monkeypatch.setattr(build, "Reference", lambda model: checks.append(1) or Reference(model))
    return checks


def start(folder, **settings):
    options = EngineOptions(model=str(folder), **SMALL | settings)
    return build_runner(open_checkpoint(options), options)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "lfm2", "gemma4", "gpt_oss"])
def test_a_saved_plan_gives_the_same_logits(name, checks, tmp_path):
    save_tiny_model(name, tmp_path / "model")
    first, second = (run_alone(start(tmp_path / "model"), [5, 9, 4, 7]) for _ in range(2))
    assert len(checks) == 1 and torch.equal(first, second)


def test_the_check_is_skipped_only_for_the_code_and_the_weights_that_passed_it(
    checks, cache, monkeypatch, tmp_path
):
    for package in "cpu", "families":
        shutil.copytree(caching.PACKAGE / "engine" / package, tmp_path / "package/engine" / package)
    monkeypatch.setattr(caching, "PACKAGE", tmp_path / "package")
    model, _ = save_tiny_model("llama", tmp_path / "model")

    def is_checked(**settings):
        checks.clear()
        start(tmp_path / "model", **settings)
        return bool(checks)

    assert is_checked() and not is_checked() and not is_checked(max_running=3)
    assert is_checked(max_context=32) and is_checked(quantize="int8") and is_checked(weight_cache_gb=0)
    for source in ("families/llama.py", "cpu/lower.py", "cpu/kernels/attention.h"):
        with (caching.PACKAGE / "engine" / source).open("a") as file:
            file.write("\n")
        assert is_checked()
    model.model.norm.weight[0] += 1
    model.save_pretrained(tmp_path / "model")
    assert is_checked() and not is_checked()
    shutil.rmtree(cache / "weights")
    assert is_checked() and not is_checked()
    monkeypatch.setattr(caching, "version", lambda _: "0")
    monkeypatch.setattr(Reference, "error", lambda *_: 1.0)
    for _ in range(2):
        with pytest.raises(ModelRefused, match="off transformers' forward pass"):
            is_checked()


def test_a_model_that_no_longer_fits_is_refused(monkeypatch, tmp_path):
    save_tiny_model("llama", tmp_path / "model")
    start(tmp_path / "model")
    for module in "loading", "cpu.build":
        monkeypatch.setattr(f"formwork.engine.{module}.free_host_bytes", lambda: 1000)
    with pytest.raises(ModelRefused, match="weights need at least"):
        start(tmp_path / "model")


@pytest.mark.slow
def test_a_second_start_imports_no_modelling_code(tmp_path):
    save_tiny_model("llama", tmp_path / "model", tie_word_embeddings=True)
    program = f"""
import sys, formwork
with formwork.LLM({str(tmp_path / "model")!r}, **{SMALL}) as llm:
    llm.chat([{{"role": "user", "content": "a"}}], structured_outputs={{"regex": "b"}})
print(sorted({{"transformers.modeling_utils", "torch._dynamo"}} & set(sys.modules)))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert "modeling_utils" in first and second.strip() == "[]"


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data.replace(b"old", b"odd")]
)
def test_a_damaged_entry_is_computed_again(damage, cache):
    entry = CacheEntry("kind", 1, [], [])
    assert entry.get(lambda: "old") == entry.get(lambda: "new") == "old"
    (file,) = (cache / "kind").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert entry.get(lambda: "new") == entry.read() == "new"


def test_entries_are_limited_in_number_and_need_no_writable_folder(cache):
    for number in range(caching.MAX_ENTRIES + 5):
        CacheEntry("kind", number, [], []).write(number)
    assert len(list((cache / "kind").iterdir())) == caching.MAX_ENTRIES
    (cache / "file").touch()
    assert CacheEntry("file", 1, [], []).get(lambda: "value") == "value"


def test_an_entry_is_named_by_its_inputs():
    CacheEntry("kind", ("model", 1)).write("value")
    assert CacheEntry("kind", ("model", 1)).read() == "value"
    assert CacheEntry("kind", ("model", 2)).read() is CacheEntry("other", ("model", 1)).read() is None

"""Models on the hub: what is downloaded and when, revisions, GGUF names, and failures."""

import json
import os
import subprocess
import sys

import httpx2
import pytest
import torch
from safetensors.torch import load_file, save_file

from formwork.engine.errors import ModelRefused
from formwork.engine.fingerprint import reply_fingerprint
from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.engine.weights.fingerprint import fingerprint_model
from formwork.engine.weights.locating import locate
from tests.engine.models.saved import tiny_tokenizer
from tests.engine.weights.gguf_files import random_llama, write_gguf
from tests.engine.weights.hub import standing_in
from tests.engine.weights.models import language_model, opened

NAME, DOWN = "org/model", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with standing_in(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def folder(hub, tmp_path):
    language_model("llama").save_pretrained(folder := tmp_path / "main")
    hub.publish(NAME, folder)
    return folder


def weights(hub):
    return [name for name in hub.downloads if not name.endswith(".json")]


def start(**options):
    options = EngineOptions(model=NAME, device="cpu", **options)
    return build_runner(open_checkpoint(options), options)


@pytest.mark.parametrize("failure", [httpx2.ConnectError("no route"), (401, "GatedRepo"), (401,)])
def test_shards_are_downloaded_once_and_a_later_start_needs_no_hub(failure, hub, tmp_path):
    model = language_model("llama")
    model.save_pretrained(tmp_path / "main", max_shard_size="200KB")
    hub.publish(NAME, tmp_path / "main")
    checkpoint = opened(NAME)
    checkpoint.inspect()
    assert not weights(hub)
    assert torch.equal(checkpoint.tensor(DOWN), model.get_parameter(DOWN))
    assert len(weights(hub)) == len(set(weights(hub))) > 1
    fingerprint = reply_fingerprint(EngineOptions(model=NAME))
    hub.failure = failure
    later = opened(NAME)
    assert reply_fingerprint(EngineOptions(model=NAME)) == fingerprint
    assert torch.equal(later.tensor(DOWN), model.get_parameter(DOWN))
    assert later.generation_config.eos_token_id == 2


@pytest.mark.parametrize(
    ("replaced", "quantization", "reason"),
    [
        ({DOWN: None}, None, f"lacks 1 of a language model's weights, such as {DOWN}"),
        ({DOWN: torch.ones(64, 32)}, None, r"has the shape \[64, 32\]"),
        ({DOWN: torch.ones(64, 96).to(torch.float8_e4m3fn)}, None, "no scales for it are known"),
        (
            {f"{DOWN}_scale": torch.ones(1), DOWN.replace("weight", "pre_quant_scale"): torch.ones(96)},
            {"quant_algo": "FP8"},
            "pre_quant_scale, whose effect is not known",
        ),
    ],
)
def test_what_the_headers_rule_out_is_refused_before_the_download(
    replaced, quantization, reason, hub, folder
):
    tensors = load_file(folder / "model.safetensors") | replaced
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    with pytest.raises(ModelRefused, match=reason):
        start()
    assert not weights(hub)


def test_a_wrong_adapter_is_refused_before_the_download(hub, folder):
    with pytest.raises(ModelRefused, match="the adapter mine"):
        start(lora=["mine=./missing"])
    assert not weights(hub)


def test_a_revision_gives_its_own_weights_tokenizer_and_settings(hub, folder, tmp_path):
    other, tokenizer = language_model("llama", num_hidden_layers=3, eos_token_id=5), tiny_tokenizer()
    tokenizer.chat_template = "second"
    for part in other, tokenizer:
        part.save_pretrained(tmp_path / "v2")
    hub.publish(NAME, tmp_path / "v2", "v2")
    checkpoint, last = open_checkpoint(EngineOptions(model=NAME, revision="v2")), DOWN.replace("1", "2")
    assert torch.equal(checkpoint.tensor(last), other.get_parameter(last))
    assert (checkpoint.tokenizer.chat_template, checkpoint.generation_config.eos_token_id) == ("second", 5)
    assert last not in opened(NAME)
    with pytest.raises(ModelRefused, match="has no such revision"):
        open_checkpoint(EngineOptions(model=NAME, revision="v3"))
    with pytest.raises(ModelRefused, match="this model is on the disk"):
        open_checkpoint(EngineOptions(model=str(folder), revision="v2"))


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_0"])
@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ((401, "GatedRepo"), "is gated. Accept its terms .* `hf auth login`"),
        ((401, "RepoNotFound"), "no such repository. If it is private, run `hf auth login`"),
        ((403,), "answered 403. Check the name"),
        ((429,), "too many requests"),
        ((503,), "answered 503. Try again later"),
        (httpx2.ConnectError("no route"), "can't be reached. Check the network"),
        ("offline", "Unset HF_HUB_OFFLINE"),
    ],
)
def test_a_failure_of_the_hub_says_what_to_do(name, failure, advice, hub, monkeypatch):
    hub.failure = failure
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", failure == "offline")
    with pytest.raises(ModelRefused, match=f"^Can't load {name}: .*{advice}.*\\.$"):
        opened(name)


@pytest.mark.parametrize("name", [f"https://huggingface.co/{NAME}", "qwen3:8b", r"C:\models\qwen"])
def test_a_name_of_another_form_is_refused_without_asking_the_hub(name, hub):
    hub.failure = AssertionError("The hub was asked.")
    with pytest.raises(ModelRefused, match="a name on the hub is ORGANIZATION/MODEL"):
        opened(name)


@pytest.mark.parametrize(("file", "name"), [("model.safetensors", ""), ("model.gguf", "model.gguf")])
def test_a_clone_without_its_large_files_says_how_to_get_them(file, name, folder):
    (folder / file).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(ModelRefused, match=f"{file} is only a Git LFS pointer. Run `git lfs pull`"):
        opened(folder / name).inspect()


def test_an_adapter_in_a_models_place_is_pointed_to_its_flag(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelRefused, match="serve its base model, with --lora NAME="):
        opened(tmp_path)


class TestGguf:
    FILES = (
        *("mmproj-F16.gguf", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-E4B_q4_0-it.gguf"),
        *("m-IQ4_XS.gguf", "F16/m-F16-00001-of-00002.gguf", "F16/m-F16-00002-of-00002.gguf"),
    )

    @pytest.fixture(autouse=True)
    def published(self, hub, tmp_path):
        (tmp_path / "main/F16").mkdir(parents=True)
        for file in self.FILES:
            (tmp_path / "main" / file).write_text(file)
        hub.publish(NAME, tmp_path / "main")

    @pytest.mark.parametrize(
        ("name", "files"),
        [
            (f"{NAME}:q4_k_m", ["m-Q4_K_M.gguf"]),
            (f"hf.co/{NAME}:Q4_0", ["m-E4B_q4_0-it.gguf"]),
            (f"{NAME}:F16", FILES[-2:]),
            (f"{NAME}:m-UD-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
            (f"{NAME}:m-F16-00002-of-00002.gguf", FILES[-2:]),
        ],
    )
    def test_a_tag_or_a_name_finds_its_files_and_later_needs_no_hub(self, name, files, hub):
        assert [path.read_text() for path in locate(name)] == list(files)
        hub.failure = AssertionError("The hub was asked.")
        assert [path.read_text() for path in locate(name)] == list(files)

    @pytest.mark.parametrize("wanted", ["Q4_K", "K_M", "Q4_XS", "m.gguf"])
    def test_a_part_of_a_tag_finds_nothing(self, wanted):
        with pytest.raises(ModelRefused, match=rf"none of its GGUF files is {wanted} .*m-BF16\.gguf"):
            opened(f"{NAME}:{wanted}")

    def test_the_repository_alone_asks_for_a_tag(self):
        with pytest.raises(ModelRefused, match=f"add a quantization, as in {NAME}:Q4_K_M"):
            opened(NAME)


class TestFingerprint:
    def test_it_is_the_same_on_the_hub_in_the_cache_and_in_a_copy(self, hub, folder):
        before = fingerprint_model(NAME)
        assert not weights(hub)
        checkpoint = opened(NAME)
        checkpoint.tensor(DOWN)
        assert before == checkpoint.fingerprint == fingerprint_model(NAME) == fingerprint_model(str(folder))

    @pytest.mark.parametrize("settling_seconds", [-1, 10**6])
    def test_it_follows_the_bytes_and_not_the_size_and_time(self, settling_seconds, folder, monkeypatch):
        monkeypatch.setattr("formwork.engine.weights.fingerprint.TIMESTAMP_SECONDS", settling_seconds)
        file, first = folder / "model.safetensors", opened(folder).fingerprint
        os.utime(file, (0, 0))
        assert opened(folder).fingerprint == first
        changed, data = file.stat().st_ctime_ns, file.read_bytes()
        while file.stat().st_ctime_ns == changed:
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
            os.utime(file, (0, 0))
        assert opened(folder).fingerprint != first

    @pytest.mark.parametrize("file", ["tokenizer.json", "chat_template.jinja", "generation_config.json"])
    def test_replies_are_keyed_by_the_files_beside_the_weights(self, file, folder):
        options = EngineOptions(model=str(folder))
        before = reply_fingerprint(options)
        (folder / file).write_text("{}")
        assert before != reply_fingerprint(options) == reply_fingerprint(EngineOptions(model=NAME))

    @pytest.mark.usefixtures("hub")
    def test_replies_are_keyed_by_the_mmproj_file_that_the_model_takes(self, tmp_path):
        architecture, metadata, tensors = random_llama()
        metadata["tokenizer.ggml.tokens"] = ["<fake_token_around_image>"]
        path = write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors)

        def with_projector(name, width, weight):
            keys = {"clip.projector_type": "idefics3", "clip.vision.projection_dim": width}
            write_gguf(tmp_path / name, "clip", keys, {"mm.model.fc.weight": torch.full((32, 32), weight)})
            return reply_fingerprint(EngineOptions(model=str(path)))

        alone = reply_fingerprint(EngineOptions(model=str(path)))
        assert with_projector("mmproj-other.gguf", 7, 1.0) == alone
        assert (
            len({alone, with_projector("mmproj.gguf", 64, 1.0), with_projector("mmproj.gguf", 64, 2.0)}) == 3
        )

    def test_a_file_is_read_once(self, folder, monkeypatch):
        monkeypatch.setattr("formwork.engine.weights.fingerprint.TIMESTAMP_SECONDS", -1)
        first = fingerprint_model(str(folder))
        monkeypatch.delattr("hashlib.file_digest")
        assert fingerprint_model(str(folder)) == first

    def test_it_stays_what_saved_records_hold_and_needs_no_torch(self, tmp_path):
        for name in "config.json", "model.safetensors":
            (tmp_path / name).write_text(name)
        code = (
            "import sys; from formwork.engine.weights.fingerprint import fingerprint_model as of;"
            "print(of(sys.argv[1]), 'torch' in sys.modules)"
        )
        output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
        assert output.split() == ["0cfa24a2f735f1a9ea8d22c472b3c6fe3da57a057d102af519d867b1e9b59369", "False"]


def test_a_later_start_asks_the_hub_only_for_tokenizer_files_that_are_gone(hub, tmp_path):
    language_model("llama").save_pretrained(tmp_path / "main")
    tiny_tokenizer().save_pretrained(tmp_path / "main")
    hub.publish(NAME, tmp_path / "main")
    template, later = opened(NAME).tokenizer.chat_template, opened(NAME)
    hub.failure = AssertionError("The hub was asked.")
    assert template and later.tokenizer.chat_template == template
    hub.failure = None
    next((tmp_path / "hub").rglob("chat_template.jinja")).unlink()
    assert opened(NAME).tokenizer.chat_template == template

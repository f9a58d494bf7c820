"""Images with GGUF: the `mmproj` files of llama.cpp's converter, against their source checkpoints."""

import shutil

import gguf
import pytest
import torch
from safetensors.torch import load, save_file
from transformers import Gemma3ImageProcessorPil, Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import build_runner, load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request
from tests.engine.models.saved import save_tiny_model
from tests.engine.models.tiny import MULTIMODAL_MODELS, run_alone
from tests.engine.scripted import generate
from tests.engine.vision.cases import PROCESSORS, Noise, open_tiny_encoder
from tests.engine.weights.gguf_files import write_gguf
from tests.engine.weights.hub import standing_in
from tests.producers.running import finished, run_producer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

QWEN = {"<image>": "<|image_pad|>"}, lambda: Qwen2VLImageProcessorPil(patch_size=4, min_pixels=4096)
GEMMA4_MARKERS = {"<image>": "<|image|>", "<boi>": "<|image>", "<eoi>": "<image|>"}
CASES = {
    "smolvlm": ({}, PROCESSORS["smolvlm"]),
    "qwen3_vl": QWEN,
    "qwen3_5_vl": QWEN,
    "gemma3_vl": (
        {"<boi>": "<start_of_image>", "<eoi>": "<end_of_image>"},
        lambda: Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, image_seq_length=16),
    ),
    "gemma4_vl": (GEMMA4_MARKERS, Gemma4ImageProcessorPil),
    "gemma4_moe_vl": (GEMMA4_MARKERS, Gemma4ImageProcessorPil),
    "gemma4_unified_vl": (GEMMA4_MARKERS, lambda: Gemma4ImageProcessorPil(patch_size=4)),
}
"""The released models' names for the tiny tokenizer's markers, and a processor with their settings."""
TOWERS = {"gemma4_vl": {"use_clipped_linears": True}, "gemma4_moe_vl": {"standardize": True}}
AS_GEMMA_3 = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None}
"""The settings that all released Gemma 3 models share, and that their GGUF files leave out."""
OPTIONS = EngineOptions(device="cpu", dtype="float32", kv_cache_tokens=512, step_tokens=400, max_running=2)


def rewrite(path, target, metadata=(), rename=lambda name: name):
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        rename(each.name): torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in reader.tensors
    }
    return write_gguf(target, values.pop("general.architecture"), values | dict(metadata), tensors)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For each case, the checkpoint under its name, and its GGUF files under `NAME converted`."""
    folder, jobs, vocabularies = tmp_path_factory.mktemp("projectors"), [], {}
    for name, (markers, processor) in CASES.items():
        kind, outer, text = MULTIMODAL_MODELS[name]
        outer = outer | {"vision_config": outer["vision_config"] | TOWERS.get(name, {})}
        if name == "gemma4_unified_vl":
            outer["audio_config"] = {"audio_embed_dim": 32}
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(MULTIMODAL_MODELS, name, (kind, outer, text))
            settings = AS_GEMMA_3 if name == "gemma3_vl" else {}
            model, tokenizer = save_tiny_model(name, folder / name, max_position_embeddings=512, **settings)
        for key, bound in model.state_dict().items():
            if key.endswith(("put_min", "put_max")):
                bound.copy_((bound.abs() + 1) * (1 if key.endswith("max") else -1))
        if name == "smolvlm":
            model.config.text_config.architectures = ["LlamaForCausalLM"]
        model.save_pretrained(folder / name)
        if name == "gemma3_vl":
            # The converter knows the tower only by its name in the released checkpoints.
            stored = load((file := folder / name / "model.safetensors").read_bytes())
            save_file({key.replace("tower.", "tower.vision_model."): stored[key] for key in stored}, file)
        processor().save_pretrained(folder / name)
        pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        vocabularies[name] = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": [markers.get(piece, piece) for piece in pieces],
            "tokenizer.ggml.token_type": [
                3 if piece.startswith("<") and piece != "<" else 1 for piece in pieces
            ],
            "tokenizer.ggml.merges": ["Ċ Ċ", "ĊĊ Ċ"],
            "tokenizer.ggml.eos_token_id": 2,
        }
        job = {"source": folder / name, "output": folder / f"{name} converted", "tokens": []}
        jobs += [job | {"settings": {"mmproj": mmproj}} for mmproj in (False, True)]
    run_producer("llama_cpp", jobs)
    for name, vocabulary in vocabularies.items():
        if (path := folder / f"{name} converted" / "model.gguf").exists():
            rewrite(path, path, vocabulary)
    return folder


@pytest.fixture
def files(folder, tmp_path):
    """A copy of one model's file and its mmproj file."""
    shutil.copytree(finished(folder / "smolvlm converted"), tmp_path / "files")
    return tmp_path / "files" / "model.gguf", tmp_path / "files" / "mmproj.gguf"


async def logits_with_an_image(model):
    checkpoint, encoder = open_tiny_encoder(model)
    tokens, images = await encoder.encode([5, encoder.family.placeholder, 6, 7], [Noise(40, 72)])
    encoder.close()
    return run_alone(build_runner(checkpoint, OPTIONS), tokens, images=images)


@pytest.mark.parametrize("name", CASES)
async def test_a_prompt_with_an_image_has_the_logits_of_the_original(name, folder):
    converted = await logits_with_an_image(finished(folder / f"{name} converted") / "model.gguf")
    # The converter rounds Gemma 3's last matrix to 16 bits.
    torch.testing.assert_close(converted, await logits_with_an_image(folder / name), atol=5e-3, rtol=0)


async def test_an_early_file_with_swapped_names(files):
    expected = await logits_with_an_image(files[0])
    swap = lambda name: name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")  # noqa: E731
    rewrite(files[1], files[1], rename=swap)
    assert torch.equal(await logits_with_an_image(files[0]), expected)


async def test_a_repository_serves_images_and_starts_again_without_the_hub(files, tmp_path):
    files[0].rename(files[0].with_name("model-F32.gguf"))
    shutil.copy(files[1], files[1].with_name("mmproj-Q8_0.gguf"))
    files[1].rename(files[1].with_name("mmproj-f16.gguf"))
    with standing_in(tmp_path / "cache") as hub:
        hub.publish("maker/model", files[0].parent)
        for hub.failure in (None, (500,)):
            async with load_engine(OPTIONS.model_copy(update={"model": "maker/model:F32"})) as engine:
                prompt, images = await engine.vision.encode([engine.vision.family.placeholder], [Noise(9, 9)])
                assert (
                    await generate(engine, Request(prompt, max_tokens=1, ignore_eos=True, images=images))
                ).ids
    assert sorted(hub.downloads) == ["mmproj-f16.gguf", "model-F32.gguf"]


def test_of_several_files_the_models_own_is_taken_and_none_is_guessed(files, folder):
    model, own = files
    shutil.copy(folder / "gemma3_vl converted" / "mmproj.gguf", own.with_name("a-mmproj.gguf"))
    rewrite(own, own.with_name("b-mmproj.gguf"), {"general.name": "B"})
    assert open_tiny_encoder(model)[0].open_projector().name == str(own)
    rewrite(own, own, {"general.name": "C"})
    with pytest.raises(ModelRefused, match=r"several models' files fit it \(b-mmproj.gguf, mmproj.gguf\)"):
        open_tiny_encoder(model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"metadata": {"clip.vision.projection_dim": 7}}, "mmproj.gguf is made for another model"),
        ({"metadata": {"clip.use_silu": True}}, "it sets clip.use_silu to True"),
        ({"rename": lambda name: name.replace("post_ln", "pre_ln")}, "lacks the tensor v.post_ln.weight"),
    ],
)
async def test_with_a_file_that_does_not_fit_text_is_served_and_the_reason_given(files, change, reason):
    rewrite(files[1], files[1], **change)
    messages = []
    async with load_engine(OPTIONS.model_copy(update={"model": str(files[0])}), messages.append) as engine:
        assert engine.vision is None
    assert any(message.startswith("Serving text only.") and reason in message for message in messages)

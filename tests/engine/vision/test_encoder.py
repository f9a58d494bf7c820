import asyncio
import base64
import io
import threading

import numpy as np
import pytest
import torch

from formwork.engine.errors import InvalidRequest, Overloaded, PromptTooLong
from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request, SamplingParams
from formwork.engine.vision.tower import VisionTower
from formwork.server.media.inline import InlineImage
from tests.engine.models.tiny import IMAGE_TOKEN
from tests.engine.scripted import generate
from tests.engine.vision.cases import Noise, open_tiny_encoder, save_multimodal_model

PROMPT = [5, IMAGE_TOKEN, 6]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_vl")
    save_multimodal_model("qwen3_vl", folder)
    return folder


@pytest.fixture
def encoder(folder):
    _, encoder = open_tiny_encoder(folder)
    encoder.max_length = 32
    yield encoder
    encoder.close()


@pytest.fixture
def tower_calls(monkeypatch):
    calls, encode = [], VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda *arguments: calls.append(None) or encode(*arguments))
    return calls


async def test_an_image_is_encoded_once_under_each_salt(encoder, tower_calls):
    await asyncio.gather(*(encoder.encode(PROMPT, [Noise(16, 16)], salt) for salt in ("", "", "other", "")))
    assert len(tower_calls) == 2


async def test_what_cannot_be_served_is_refused_before_the_tower_runs(encoder, tower_calls, monkeypatch):
    with pytest.raises(PromptTooLong, match="at least 32 tokens, and the limit is 32"):
        await encoder.encode(PROMPT, [Noise(40, 48)])
    with pytest.raises(InvalidRequest, match="2 images, and the model's chat template has places for 1"):
        await encoder.encode(PROMPT, [Noise(8, 8)] * 2)
    with pytest.raises(InvalidRequest, match=r"900 by 1 pixels.*aspect ratio"):
        await encoder.encode(PROMPT, [Noise(1, 900)])
    monkeypatch.setattr("formwork.engine.vision.encoder.MAX_REQUESTS", 0)
    with pytest.raises(Overloaded):
        await encoder.encode(PROMPT, [Noise(8, 8)])
    assert not tower_calls


async def test_images_that_fit_only_one_by_one_are_refused_before_any_is_encoded(encoder, tower_calls):
    images = [Noise(16, 16, seed) for seed in range(8)]
    with pytest.raises(PromptTooLong, match="at least 32 tokens"):
        await encoder.encode([IMAGE_TOKEN] * 8, images)
    assert not tower_calls
    tokens, _ = await encoder.encode([IMAGE_TOKEN] * 7 + [5] * 3, images[:7])
    assert len(tokens) == 31


@pytest.mark.parametrize(
    ("step", "allocate"),
    [
        ("PIL.ImageFile.ImageFile.load", bytearray),
        ("transformers.image_processing_utils.BaseImageProcessor.__call__", np.empty),
        ("formwork.engine.weights.lazy.dense", torch.empty),
        ("transformers.Qwen3VLVisionModel.forward", torch.empty),
    ],
)
async def test_running_out_of_memory_at_any_step_says_so_and_harms_no_later_image(encoder, step, allocate):
    file = io.BytesIO()
    Noise(16, 16).pixels().save(file, "PNG")
    image = InlineImage(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", 1, "messages")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Overloaded, match="no memory for this image"):
        patch.setattr(step, lambda *_, **__: allocate(2**58))
        await encoder.encode(PROMPT, [image])
    await encoder.encode(PROMPT, [image])


async def test_text_is_served_while_an_image_is_encoded_and_two_images_share_no_prefix(folder, monkeypatch):
    async def ask(image):
        prompt, images = await engine.vision.encode(PROMPT + [7] * 30, [image])
        request = Request(prompt, SamplingParams(temperature=0, logprobs=0), max_tokens=3, images=images)
        return await generate(engine, request)

    text_served, encode = threading.Event(), VisionTower.__call__
    monkeypatch.setattr(VisionTower, "__call__", lambda *call: text_served.wait(20) and encode(*call))
    async with load_engine(EngineOptions(model=str(folder), device="cpu", kv_cache_tokens=512)) as engine:
        waiting = asyncio.create_task(ask(Noise(16, 24)))
        await generate(engine, Request([5, 6], max_tokens=8))
        assert not waiting.done()
        text_served.set()
        first, other, again = await waiting, await ask(Noise(16, 24, seed=1)), await ask(Noise(16, 24))
    assert other.usage.cached_tokens == 0 < again.usage.cached_tokens
    assert again.ids == first.ids
    assert other.tokens[0].logprobs != first.tokens[0].logprobs


async def test_a_pass_has_room_for_an_image_whose_tokens_look_ahead(tmp_path):
    _, tokenizer, _ = save_multimodal_model("gemma3_vl", tmp_path)
    options = EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=128, step_tokens=4)
    async with load_engine(options) as engine:
        prompt, images = await engine.vision.encode(tokenizer.encode("See <boi>."), [Noise(9, 9)])
        result = await generate(engine, Request(prompt, max_tokens=2, ignore_eos=True, images=images))
    assert (engine.info.step_tokens, len(result.ids)) == (16, 2)


async def test_a_model_without_its_image_processor_serves_text_and_says_so(tmp_path):
    save_multimodal_model("smolvlm", tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    messages = []
    options = EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=64)
    async with load_engine(options, messages.append) as engine:
        assert engine.vision is None
    assert any(
        message.startswith("Serving text only. Can't load the image processor") for message in messages
    )

"""Prompts with images, against transformers' multimodal models and their processors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Gemma3Processor, Idefics3Processor

from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import run
from tests.engine.vision.cases import Noise, image_case, open_tiny_encoder, save_multimodal_model


@pytest.mark.parametrize(
    "name",
    ["smolvlm", "qwen3_vl", "qwen3_5_vl", "gemma3_vl", "gemma4_vl", "gemma4_moe_vl", "gemma4_unified_vl"],
)
async def test_two_images_in_chunks_beside_text_give_the_reference_logits(name, tmp_path):
    case = await image_case(name, tmp_path, [(24, 40), (48, 16, 1)])
    first, last = case.images.spans[0], case.images.spans[-1]
    # Where an image's tokens don't look ahead, a pass may end among them.
    ends = [first.start, last.end] if case.images.bidirectional else [first.start + 3, last.end - 1]
    for fused in (False, True):
        options = EngineOptions(
            device="cpu", dtype="float32", fused=fused, kv_cache_tokens=512, max_running=4
        )
        runner = build_runner(case.checkpoint, options)
        assert runner.info.description.startswith("fused" if fused else "generic")
        caches = Caches(runner)
        sequence, text = caches.sequence(case.tokens, images=case.images), caches.sequence(case.tokens[:4])
        for step, end in enumerate([*ends, len(case.tokens) - 2]):
            start = sequence.computed
            logits = run(runner, text.next(1), sequence.next(end - start))
            expected = case.logits[[step, *range(start, end)]]
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(run(runner, sequence.next()), case.logits[-2:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["smolvlm", "gemma3_vl"])
async def test_the_prompts_tokens_are_those_of_transformers_processor(name, tmp_path):
    _, tokenizer, image_processor = save_multimodal_model(name, tmp_path)
    _, encoder = open_tiny_encoder(tmp_path)
    if name == "smolvlm":
        processor = Idefics3Processor(image_processor, tokenizer, image_seq_len=4)
    else:
        tokenizer._set_model_specific_special_tokens(
            {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
        )
        processor = Gemma3Processor(image_processor, tokenizer, image_seq_length=16)
    text = f"{processor.image_token}One\n{processor.image_token}{processor.image_token}\nand two more"
    images = [Noise(40, 40), Noise(20, 64), Noise(64, 9)]
    expected = processor(text=text, images=[[image.pixels() for image in images]])["input_ids"][0]
    tokens, _ = await encoder.encode(tokenizer.encode(text), images)
    encoder.close()
    assert tokens == expected


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3_vl", "gemma4_vl", "gemma4_unified_vl"])
async def test_a_packed_tower_is_close_to_the_unpacked_one(name, tmp_path):
    save_multimodal_model(name, tmp_path)
    embeddings = []
    for dtype in ("float32", "auto"):
        _, encoder = open_tiny_encoder(tmp_path, dtype)
        _, images = await encoder.encode([encoder.family.placeholder], [Noise(40, 48)])
        encoder.close()
        embeddings.append(torch.cat([span.embeddings for span in images.spans]))
    reference, packed = embeddings
    assert 0 < (packed - reference).norm() / reference.norm() < 0.005


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3_vl", "gemma4_vl", "gemma4_unified_vl"])
def test_an_images_size_gives_its_number_of_tokens(name, tmp_path):
    save_multimodal_model(name, tmp_path)
    layout = open_tiny_encoder(tmp_path)[1].family

    @settings(max_examples=20)
    @given(st.integers(4, 300), st.integers(4, 300))
    def check(width, height):
        inputs = layout.processor(
            Noise(height, width).pixels(), return_tensors="pt", **layout.processor_settings
        )
        assert layout.count_tokens(width, height) == len(layout.tokens(inputs))

    check()

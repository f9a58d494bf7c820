"""SmolVLM with its trained weights, through the API, against transformers' own `generate`."""

import base64
import io
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from formwork import AsyncLLM

WEIGHTS = try_to_load_from_cache("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
QUESTION = {"type": "text", "text": "What does the sign say?"}


@pytest.mark.skipif(not isinstance(WEIGHTS, str), reason="SmolVLM-256M-Instruct is not downloaded")
async def test_the_greedy_reply_is_transformers_own(tmp_path):
    for file in Path(WEIGHTS).parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    # One tile in place of up to 17, each of which takes seconds.
    settings = tmp_path / "preprocessor_config.json"
    one_tile = json.loads(settings.read_text()) | {"size": {"longest_edge": 512}}
    settings.unlink()
    settings.write_text(json.dumps(one_tile))
    image = Image.new("RGB", (512, 300), "white")
    ImageDraw.Draw(image).text((40, 110), "CLOSED TODAY", "black", ImageFont.load_default(56))
    image.save(file := io.BytesIO(), "PNG")

    processor = AutoProcessor.from_pretrained(tmp_path, backend="pil")
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, length:]
    del model

    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, QUESTION]}]
    async with AsyncLLM(tmp_path, device="cpu", kv_cache_tokens=256) as llm:
        completion = await llm.chat(messages, temperature=0, max_tokens=12)
    reply = completion.choices[0].message.content
    assert completion.usage.prompt_tokens == length
    assert reply.strip() == processor.decode(expected, skip_special_tokens=True).strip()
    assert "closed" in reply.lower()

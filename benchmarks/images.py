"""Documents a second from images of receipts, beside transformers' `generate` with xgrammar.

Both read the same invented receipts under the same prompt and schema, one at a time and greedily. The peer
runs in fp32, which on a processor without bf16 instructions is several times as fast as its default.
"""

import argparse
import base64
import io
import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import jsonschema_rs
import torch
import xgrammar
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor
from xgrammar.contrib.hf import LogitsProcessor

from formwork import LLM

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Give the shop, the date, the first item and the total of this receipt as JSON."
FIELDS = ("shop", "date", "first_item", "total")
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 30} for name in FIELDS},
    "required": list(FIELDS),
    "additionalProperties": False,
}
MAX_TOKENS = 160
SHOPS = ("Corner Grocery", "Harbour Market", "Green Valley Foods", "Station Bakery")
ITEMS = ("Milk", "Bread", "Apples", "Coffee", "Butter", "Rice", "Tomatoes", "Cheese")

Reader = Callable[[Image.Image], str]


def draw_receipt(seed: int) -> Image.Image:
    chance = random.Random(seed)
    prices = {item: chance.randrange(100, 900) / 100 for item in chance.sample(ITEMS, 6)}
    heading = [chance.choice(SHOPS), f"Date: 2026-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}", ""]
    lines = [*heading, *(f"{item}   {price:.2f}" for item, price in prices.items())]
    image = Image.new("RGB", (600, 1200), "white")
    text = "\n".join([*lines, "", f"TOTAL   {sum(prices.values()):.2f}"])
    ImageDraw.Draw(image).text((50, 60), text, "black", ImageFont.load_default(48), spacing=48)
    return image


@contextmanager
def peer_reader(name: str) -> Iterator[Reader]:
    processor = AutoProcessor.from_pretrained(name, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        processor.tokenizer,
        vocab_size=model.config.get_text_config().vocab_size,
        stop_token_ids=model.generation_config.eos_token_id,
    )
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(
        json.dumps(SCHEMA), any_whitespace=False
    )
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)

    def read(image: Image.Image) -> str:
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        output = model.generate(
            **inputs, logits_processor=[LogitsProcessor(grammar)], do_sample=False, max_new_tokens=MAX_TOKENS
        )
        return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    yield read


def read_with(llm: LLM, image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    completion: Any = llm.chat(
        [{"role": "user", "content": content}],
        structured_outputs={"json": SCHEMA},
        show_schema=False,
        temperature=0,
        max_tokens=MAX_TOKENS,
    )
    return completion.choices[0].message.content


def documents_a_second(name: str, read: Reader, images: list[Image.Image]) -> float:
    started = time.perf_counter()
    replies = [read(image) for image in images]
    seconds = time.perf_counter() - started
    valid = sum(map(is_valid, replies))
    print(f"{name}: {valid} of {len(images)} valid, {valid / seconds:.4f} a second", *replies, sep="\n  ")
    return valid / seconds


def is_valid(reply: str) -> bool:
    try:
        return jsonschema_rs.is_valid(SCHEMA, json.loads(reply))
    except ValueError:
        return False


def report_stream(llm: LLM, situation: str) -> None:
    messages = [{"role": "user", "content": f"Tell a long story {situation}."}]
    times = [time.perf_counter() for _ in llm.stream(messages, max_tokens=100, ignore_eos=True, seed=0)]
    longest = max(later - earlier for earlier, later in pairwise(times))
    print(
        f"100 tokens of text {situation}: {times[-1] - times[0]:.1f} s, longest gap {longest * 1000:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--documents", type=int, default=8)
    arguments = parser.parse_args()
    images = [draw_receipt(seed) for seed in range(arguments.documents)]
    with LLM(arguments.model, device="cpu") as llm, ThreadPoolExecutor(1) as pool:
        report_stream(llm, "alone")
        # This also loads the vision tower and compiles the schema, which the peer does before it is timed.
        warm_up = pool.submit(read_with, llm, draw_receipt(-1).crop((0, 0, 600, 150)))
        report_stream(llm, "beside an image")
        warm_up.result()
        ours = documents_a_second("Formwork", lambda image: read_with(llm, image), images)
    with peer_reader(arguments.model) as read:
        theirs = documents_a_second("transformers with xgrammar", read, images)
    print(f"Ratio: {ours / theirs:.2f}" if theirs else "The peer wrote no valid document.")


if __name__ == "__main__":
    main()

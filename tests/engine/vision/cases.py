"""Tiny multimodal models, a prompt with images, and the logits that transformers gives for it."""

from inspect import signature
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from formwork.engine.images import PromptImages
from formwork.engine.options import EngineOptions
from formwork.engine.vision.encoder import open_encoder
from formwork.engine.weights.checkpoint import Checkpoint, open_checkpoint
from tests.engine.models.saved import save_tiny_model
from tests.engine.models.tiny import IMAGE_TOKEN

PROCESSORS = {
    "smolvlm": lambda: Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    ),
    "qwen3": lambda: Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=2048),
    "gemma3": lambda: Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
    "gemma4": lambda: Gemma4ImageProcessorPil(max_soft_tokens=70),
}


class Noise(NamedTuple):
    """An `ImageSource`."""

    height: int
    width: int
    seed: int = 0

    @property
    def digest(self):
        return repr(self).encode()

    def pixels(self):
        noise = np.random.default_rng(self.seed).integers(0, 256, (self.height, self.width, 3), np.uint8)
        return Image.fromarray(noise)


class ImageCase(NamedTuple):
    checkpoint: Checkpoint
    tokens: list[int]
    images: PromptImages
    logits: torch.Tensor


def save_multimodal_model(name, folder):
    processor = PROCESSORS[name.partition("_")[0]]()
    processor.save_pretrained(folder)
    return *save_tiny_model(name, folder), processor


def open_tiny_encoder(folder, dtype="float32"):
    options = EngineOptions(model=str(folder), device="cpu", dtype=dtype)
    checkpoint = open_checkpoint(options)
    return checkpoint, open_encoder(checkpoint, options)


async def image_case(name, folder, sizes):
    """Its tokens go on after the prompt's, as a reply would."""
    model, tokenizer, processor = save_multimodal_model(name, folder)
    checkpoint, encoder = open_tiny_encoder(folder)
    sources = [Noise(*size) for size in sizes]
    placeholder = tokenizer.decode([encoder.family.placeholder])
    prompt, images = await encoder.encode(
        tokenizer.encode(f"Say\n{f'{placeholder}, so' * len(sizes)}"), sources
    )
    encoder.close()
    tokens = torch.tensor([prompt + tokenizer.encode(" it is")])
    pixels = [source.pixels() for source in sources]
    inputs = dict(processor(pixels if name.startswith("qwen") else [pixels], return_tensors="pt"))
    inputs["mm_token_type_ids"] = inputs["token_type_ids"] = (tokens == IMAGE_TOKEN).long()
    wanted = signature(model.forward).parameters
    logits = model(
        tokens, use_cache=False, **{key: value for key, value in inputs.items() if key in wanted}
    ).logits
    return ImageCase(checkpoint, tokens[0].tolist(), images, logits[0])

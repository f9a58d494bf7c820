"""Tiny multimodal models, a prompt with images, and the logits that transformers gives for it."""

import sys
from importlib import import_module
from inspect import signature
from typing import NamedTuple
from unittest.mock import Mock, patch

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


class UnifiedProcessor(Gemma4ImageProcessorPil):
    """transformers' processor for Gemma 4 Unified, but for its resizing, which needs torchvision."""

    def __call__(self, images, **settings):
        with patch.dict(sys.modules, {"torchvision.transforms.v2": Mock()}):
            own = import_module("transformers.models.gemma4_unified.image_processing_gemma4_unified")
        small, merged = super().__call__(images, **settings), []
        for pixels, places, count in zip(*small.values(), strict=True):
            real = slice(int(count) * self.pooling_kernel_size**2)
            patches = own.patches_merge(pixels[real], places[real], int(count))
            merged.append(own.pad_along_first_dim(*patches, self.max_soft_tokens))
        return dict(
            zip(
                ("pixel_values", "image_position_ids"),
                map(torch.stack, zip(*merged, strict=True)),
                strict=True,
            )
        )


class Noise(NamedTuple):
    """An image of random noise, as an `ImageSource`."""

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
    is_unified = name == "gemma4_unified_vl"
    processor = (
        UnifiedProcessor(patch_size=4, max_soft_tokens=70)
        if is_unified
        else PROCESSORS[name.partition("_")[0]]()
    )
    processor.save_pretrained(folder)
    return *save_tiny_model(name, folder), processor


def open_tiny_encoder(folder, dtype="float32"):
    options = EngineOptions(model=str(folder), device="cpu", dtype=dtype)
    checkpoint = open_checkpoint(options)
    return checkpoint, open_encoder(checkpoint, options)


async def image_case(name, folder, sizes):
    """Builds a test case with images. Its tokens go on after the prompt's, as a reply would."""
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
    if name == "gemma4_unified_vl":
        # Its forward pass lets image tokens look ahead in all layers. Its masks for generation, and
        # llama.cpp, let them only in the sliding ones.
        embeddings, positions = torch.zeros(*tokens.shape, 1), torch.arange(tokens.shape[1])[None]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, positions, inputs["mm_token_type_ids"]
        )
    wanted = signature(model.forward).parameters
    logits = model(
        tokens, use_cache=False, **{key: value for key, value in inputs.items() if key in wanted}
    ).logits
    return ImageCase(checkpoint, tokens[0].tolist(), images, logits[0])

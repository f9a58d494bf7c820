"""A multimodal model's vision tower and projector, as transformers has them."""

import logging
from contextlib import nullcontext
from inspect import signature

import torch
from torch import Tensor
from transformers import BatchFeature

from formwork.engine.errors import NotFusable
from formwork.engine.models.device import choose_device, choose_dtype, running_on
from formwork.engine.models.memory import return_freed_memory
from formwork.engine.options import EngineOptions
from formwork.engine.vision.packing import pack_tower
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.modules import vision_model

logger = logging.getLogger(__name__)


class VisionTower:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        device = choose_device(options.device)
        dtype = torch.float32 if device.type == "cpu" else choose_dtype(checkpoint, options, device)
        self._model = vision_model(checkpoint, device, dtype).base_model
        if device.type == "cpu" and options.fused and options.dtype != "float32":
            try:
                pack_tower(self._model)
                return_freed_memory()
            except NotFusable as reason:
                logger.warning("Images will be slower: the vision tower runs in plain torch, as %s", reason)
        self._device, self._dtype = device, dtype
        # On a stream of its own, its kernels run between those of the language model's steps.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def __call__(self, inputs: BatchFeature) -> Tensor:
        """Encodes one image, or one part of it, and returns its features on the host."""
        encode = self._model.get_image_features
        wanted = signature(encode).parameters
        with running_on(self._device), self._stream or nullcontext():
            inputs = inputs.to(self._device, dtype=self._dtype)
            output = encode(**{name: value for name, value in inputs.items() if name in wanted})
            levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
            return torch.stack([images[0] for images in levels]).cpu()

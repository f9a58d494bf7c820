"""A multimodal model's vision tower and projector, as transformers has them."""

from contextlib import nullcontext
from inspect import signature

import torch
from torch import Tensor
from transformers import BatchFeature

from formwork.engine.models.device import running_on
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.stock import vision_model


class VisionTower:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._model = vision_model(checkpoint, device, dtype).base_model
        self._device, self._dtype = device, dtype
        # On a stream of its own, its kernels run between those of the language model's steps.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def __call__(self, inputs: BatchFeature) -> Tensor:
        """One image's `EncodedImage.features`, on the host."""
        encode = self._model.get_image_features
        wanted = signature(encode).parameters
        with running_on(self._device), self._stream or nullcontext():
            inputs = inputs.to(self._device, dtype=self._dtype)
            output = encode(**{name: value for name, value in inputs.items() if name in wanted})
            levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
            return torch.stack([images[0] for images in levels]).cpu()

"""transformers' own model for a checkpoint: whole on a device, or streamed from the files."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.files import Unreadable, refusing
from formwork.engine.weights.skeleton import build_skeleton, decoder_prefix, holds_experts
from formwork.engine.weights.streaming import StreamedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def whole_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    pack: Callable[[str, nn.Module, Tensor], Tensor | None] = lambda *_: None,
) -> "PreTrainedModel":
    """The language model with all its weights on the device.

    `pack` may give a weight in a form of its own, from its name, its module and its empty stand-in.
    Other quantized ones are dequantized to `dtype`.
    """

    def load(name: str, empty: Tensor) -> Tensor:
        packed = pack(name, model.get_submodule(name.rpartition(".")[0]), empty)
        return copy(name, empty) if packed is None else packed

    with refusing(checkpoint.name):
        model = build_skeleton(checkpoint.config, dtype, checkpoint.trust_remote_code)
        copy = _copier(checkpoint, model, device, dtype)
        _fill(model, checkpoint, load, device)
        model.generation_config = checkpoint.generation_config
    return model


def streamed_model(checkpoint: Checkpoint) -> "PreTrainedModel":
    """The language model in fp32 on the CPU. Its matrices are `StreamedWeight`s, and all else is loaded."""

    def load(name: str, empty: Tensor) -> Tensor:
        module = model.get_submodule(name.rpartition(".")[0])
        is_matrix = empty.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding)
        if is_matrix or (empty.ndim == 3 and holds_experts(module)):
            return StreamedWeight(checkpoint, name, empty.shape, getattr(module, "is_transposed", False))
        return checkpoint.tensor(name).to(empty.dtype, copy=True)

    with refusing(checkpoint.name):
        # Only the eager implementation takes experts one at a time.
        model = build_skeleton(
            checkpoint.config, torch.float32, checkpoint.trust_remote_code, experts_implementation="eager"
        )
        _fill(model, checkpoint, load, torch.device("cpu"))
    return model


def vision_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> "PreTrainedModel":
    """The multimodal model, for `get_image_features`. Its language and audio parts stay on `meta`."""

    def load(name: str, empty: Tensor) -> Tensor:
        if name.startswith(left_out) or "audio" in name:
            return empty
        if name not in checkpoint:
            raise Unreadable(f"it lacks the tensor {name}")
        return copy(name, empty)

    with refusing(checkpoint.name):
        model = build_skeleton(checkpoint.outer_config, dtype, checkpoint.trust_remote_code, multimodal=True)
        left_out, copy = (decoder_prefix(model), "lm_head."), _copier(checkpoint, model, device, dtype)
        _fill(model, checkpoint, load, device)
    return model


def _copier(
    checkpoint: Checkpoint, model: "PreTrainedModel", device: torch.device, dtype: torch.dtype
) -> Callable[[str, Tensor], Tensor]:
    exceptions = model._get_dtype_plan(dtype)

    def copy(name: str, empty: Tensor) -> Tensor:
        kept = (kept for pattern, kept in exceptions.items() if re.search(pattern.replace("*", ".*"), name))
        return torch.empty_like(empty, device=device, dtype=next(kept, empty.dtype)).copy_(
            checkpoint.tensor(name)
        )

    return copy


def _fill(
    model: "PreTrainedModel",
    checkpoint: Checkpoint,
    load: Callable[[str, Tensor], Tensor],
    device: torch.device,
) -> None:
    """Loads the weights, after computing the buffers that no checkpoint holds, as `from_pretrained` does."""
    weights = model.state_dict(keep_vars=True)
    for weight in weights.values():
        weight._is_hf_initialized = True
    for name, buffer in list(model.named_non_persistent_buffers()):
        _assign(model, name, torch.empty_like(buffer, device=device))
    model.initialize_weights()
    ties = {
        copy: source
        for copy, source in model.all_tied_weights_keys.items()
        if source in checkpoint and checkpoint.tied(copy, source)
    }
    for name, empty in weights.items():
        if name not in ties:
            _assign(model, name, load(name, empty))
    for copy, source in ties.items():
        _assign(model, copy, model.get_parameter_or_buffer(source))


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(module, attribute, value)

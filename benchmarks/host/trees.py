"""An engine over the null device, from this source tree or from that of commit c5ec40e."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.host.null_device import BLOCK_SIZE, MAX_CONTEXT, STEP_TOKENS, NullDevice, null_sampler
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.models.batch import BlockTables, pack
from formwork.engine.models.layers import StatefulLayers
from formwork.engine.protocols import Segment

_CPU = torch.device("cpu")
_TILING = Tiling(tokens=16, full_load=66)
"""As for Llama 3.1 8B on an H100."""
_LOGIT_ROWS = 512


class Subject(NamedTuple):
    engine: Any
    device: NullDevice
    request: Callable[[list[int], str | None], Any]
    """From a prompt, and a schema's text."""


class _Runner:
    def __init__(self, device: NullDevice, info: Any, table_entries: int) -> None:
        self.info = info
        self._device = device
        self._tables = BlockTables()
        self._buffers = PassBuffers(StatefulLayers(), _CPU, STEP_TOKENS, table_entries, _TILING)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        return self.forward_after(segments, None)

    def forward_after(self, segments: Sequence[Segment], sampled: Tensor | None) -> Tensor:
        batch = pack(segments, BLOCK_SIZE, self._tables)
        self._buffers.load(batch, sampled)
        return self._device.run(segments, self._buffers.tokens[: len(batch.tokens)])

    def logits(self, hidden: Tensor, masks: object) -> Tensor:
        return hidden


class _ReleasedRunner:
    def __init__(self, device: NullDevice, info: Any, table_entries: int) -> None:
        self.info = info
        self._device = device
        self._pack = import_module("engine.model.batch").pack
        layout = import_module("engine.gpu.layout")
        self._buffers = layout.PassBuffers(_CPU, STEP_TOKENS, table_entries, *_TILING)

    def forward(self, segments: Sequence[Any]) -> Tensor:
        batch = self._pack(segments, BLOCK_SIZE)
        self._buffers.load(batch, len(batch.tokens))
        return self._device.run(segments, self._buffers.tokens[: len(batch.tokens)])

    def logits(self, hidden: Tensor, masks: object) -> Tensor:
        return hidden


def build(tokenizer: Tokenizer, stop_token: int, sequences: int, released: Path | None = None) -> Subject:
    """The two trees' packages have different names, so one process can hold both."""
    if released:
        sys.path.insert(0, str(released))

    def load(module: str, name: str) -> Any:
        return getattr(import_module(module if released else f"formwork.{module}"), name)

    vocabulary = load("grammar.vocabulary", "Vocabulary")(tokenizer, tokenizer.get_vocab_size(), [stop_token])
    device = NullDevice(vocabulary.pieces, stop_token)
    blocks = (sequences + 1) * (MAX_CONTEXT // BLOCK_SIZE + 2)
    sizes = vocabulary.size, MAX_CONTEXT, BLOCK_SIZE, blocks, STEP_TOKENS, _LOGIT_ROWS
    info = load("engine.protocols", "RunnerInfo")("null", *sizes, *[2] * bool(released))
    runner = (_ReleasedRunner if released else _Runner)(device, info, blocks)
    base = load("engine.sampling.device", "DeviceSampler")
    options = load("engine.options", "EngineOptions")(max_running=sequences)
    engine = load("engine.engine", "Engine")(
        runner, lambda: null_sampler(base, device, vocabulary.size), None, vocabulary, options
    )
    request, schema = load("engine.request", "Request"), load("grammar.constraints", "JsonSchema")
    return Subject(engine, device, lambda prompt, text: request(prompt, constraint=text and schema(text)))

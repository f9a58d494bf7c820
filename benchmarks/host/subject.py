"""Builds the engine for the host-overhead benchmark, over a simulated GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.host.null_device import BLOCK_SIZE, MAX_CONTEXT, STEP_TOKENS, NullDevice, null_sampler
from formwork.engine.engine import Engine
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.models.batch import BlockTables, pack
from formwork.engine.models.layers import StatefulLayers
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import RunnerInfo, Segment
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.vocabulary import Vocabulary

_CPU = torch.device("cpu")
_TILING = Tiling(tokens=16, full_load=66)
"""The attention tiling of Llama 3.1 8B on an H100."""
_LOGIT_ROWS = 512


class Subject(NamedTuple):
    engine: Any
    device: NullDevice
    request: Callable[[list[int], str | None], Any]
    """A function that builds a request from a prompt and a schema's text."""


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


def build(tokenizer: Tokenizer, stop_token: int, sequences: int) -> Subject:
    vocabulary = Vocabulary(tokenizer, tokenizer.get_vocab_size(), [stop_token])
    device = NullDevice(vocabulary.pieces, stop_token)
    blocks = (sequences + 1) * (MAX_CONTEXT // BLOCK_SIZE + 2)
    info = RunnerInfo("null", vocabulary.size, MAX_CONTEXT, BLOCK_SIZE, blocks, STEP_TOKENS, _LOGIT_ROWS)
    runner: Any = _Runner(device, info, blocks)
    no_tokenizer: Any = None
    options = EngineOptions(max_running=sequences)
    engine = Engine(runner, lambda: null_sampler(device, vocabulary.size), no_tokenizer, vocabulary, options)
    return Subject(
        engine, device, lambda prompt, text: Request(prompt, constraint=JsonSchema(text) if text else None)
    )

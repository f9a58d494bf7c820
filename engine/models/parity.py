"""The start-up check that a runner computes what the model's stock forward pass does."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from formwork.engine.protocols import Runner, Segment

PROBE_TOKENS = 12
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.03, torch.bfloat16: 0.15}
"""Well above the rounding noise of each type, as a share of the logits' spread."""


class Reference:
    """The stock logits of a few tokens. Take it before a runner alters the model."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        vocab_size = model.get_input_embeddings().num_embeddings
        tokens = torch.randint(vocab_size, (PROBE_TOKENS,), generator=torch.Generator().manual_seed(0))
        self._tokens = tokens.tolist()
        logits = model(input_ids=tokens[None].to(model.device), use_cache=False).logits[0]
        self._logits = logits.float().cpu()
        self.tolerance = TOLERANCES[logits.dtype if model.device.type == "cpu" else model.dtype]

    def error(self, runner: Runner) -> float:
        """How far the runner is off, as a share of the logits' spread. It overwrites the first blocks.

        The tokens run in chunks, each behind an unrelated sequence, so that a model which carries state
        from token to token by any way but attention, or ignores the given positions, comes out wrong.
        """
        info = runner.info
        spare_block = -(-PROBE_TOKENS // info.block_size)
        blocks = list(range(min(spare_block, info.block_count)))
        length = min(PROBE_TOKENS, len(blocks) * info.block_size)
        has_room = spare_block < info.block_count and info.step_tokens > 1
        neighbours = [Segment(self._tokens[-1:], 0, [spare_block], [])] if has_room else []
        chunk = min(PROBE_TOKENS // 3, info.step_tokens - len(neighbours), info.max_logit_rows)
        parts = []
        for start in range(0, length, chunk):
            tokens = self._tokens[start : min(start + chunk, length)]
            hidden = runner.forward([*neighbours, Segment(tokens, start, blocks, list(range(len(tokens))))])
            parts.append(runner.logits(hidden, None).to("cpu", torch.float32, copy=True))
        expected = self._logits[:length]
        return float(_spread(torch.cat(parts) - expected) / _spread(expected))


def _spread(logits: Tensor) -> Tensor:
    return (logits - logits.mean(-1, keepdim=True)).norm()

"""Converts a batch to the C structs of `batch.h`. The kernels trust them, so every index is checked here."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from formwork.engine.cache.specs import RecurrentSpec
from formwork.engine.cpu.library import address, ffi
from formwork.engine.models.batch import rope_positions
from formwork.engine.protocols import RunnerInfo, Segment

NO_TOKEN = -1


class ImageRows(NamedTuple):
    """The rows of a forward pass that come from one image, with their embeddings."""

    rows: slice
    embeddings: Tensor
    deepstack: list[Tensor]


class Batch:
    """A pass's inputs as the C kernels read them. `struct` is valid as long as this object lives."""

    def __init__(
        self, segments: Sequence[Segment], info: RunnerInfo, adapter_count: int, tied_embeddings: bool
    ) -> None:
        """Lays a batch's sequences out as C structs for the CPU kernels.

        Without `tied_embeddings`, the caller writes every row's embedding, and not only an image's.
        """
        self.tokens: list[int] = []
        self.images: list[ImageRows] = []
        self._arrays: list[Any] = []
        self._steps = 0
        if sum(len(segment.tokens) for segment in segments) > info.step_tokens:
            raise ValueError(f"a pass may hold at most {info.step_tokens} tokens")
        rows: list[Any] = []
        structs, starts, logit_rows, logit_starts = [], [0], [], [0]
        for index, segment in enumerate(segments):
            _check(segment, info, adapter_count)
            structs.append(self._segment(segment, info, len(rows)))
            logit_rows += [len(rows) + offset for offset in segment.logit_offsets]
            tokens = segment.tokens if tied_embeddings else [NO_TOKEN] * len(segment.tokens)
            rows += [(token, index, p, p, (p, p, p)) for p, token in enumerate(tokens, segment.start)]
            self.tokens += segment.tokens
            starts.append(len(rows))
            logit_starts.append(len(logit_rows))
        self.struct = ffi.new(
            "Batch *",
            {
                "segments": self._array("Segment[]", structs),
                "segment_count": len(structs),
                "rows": self._array("Row[]", rows),
                "all": self._selection(list(range(len(rows))), starts),
                "with_logits": self._selection(logit_rows, logit_starts),
            },
        )
        for segment, first_row in zip(segments, starts, strict=False):
            self.images += self._place_images(segment, first_row)
        self._stack_deep_features()

    def _array(self, kind: str, values: Sequence[Any]) -> Any:
        self._arrays.append(ffi.new(kind, values))
        return self._arrays[-1]

    def _selection(self, rows: list[int], starts: list[int]) -> tuple[Any, Any, int]:
        return self._array("int32_t[]", rows), self._array("int32_t[]", starts), len(rows)

    def _segment(self, segment: Segment, info: RunnerInfo, first_row: int) -> dict[str, Any]:
        fields = {
            "blocks": [self._array("int32_t[]", table) for table in (segment.blocks, *segment.window_blocks)],
            "start": segment.start,
            "end": segment.end,
            "first_row": first_row,
            "adapter": -1 if segment.adapter is None else segment.adapter,
        }
        if images := segment.images:
            fields["all_bidirectional"] = images.bidirectional == "all"
            fields["rope_axes"] = self._array("int32_t[]", images.rope_axes)
            fields["rope_axis_count"] = len(images.rope_axes)
        if info.recurrent and (plan := segment.state):
            fields["state"] = {
                "saves": self._array("Save[]", plan.saves),
                "save_count": len(plan.saves),
                "source": -1 if plan.source is None else plan.source,
                "position": plan.position,
                "ring": plan.ring,
                "keep_from": plan.keep_from,
                "first_step": self._steps,
            }
            self._steps += segment.end - plan.position
            if self._steps > max_steps(info):
                raise ValueError("a pass replays more tokens than the rings hold")
        return fields

    def _place_images(self, segment: Segment, first_row: int) -> Iterator[ImageRows]:
        if (images := segment.images) is None:
            return
        rows, shift = self.struct.rows, first_row - segment.start
        if images.rope_positions is not None:
            for row, positions in enumerate(rope_positions(segment).T.tolist(), first_row):
                rows[row].rope_positions = positions
        for span in segment.image_spans:
            start, end = max(span.start, segment.start), min(span.end, segment.end)
            if images.bidirectional and end < span.end:
                raise ValueError("a pass ends inside an image whose tokens all see each other")
            for position in range(start, end):
                rows[position + shift].token = NO_TOKEN
                rows[position + shift].last_seen = end - 1 if images.bidirectional else position
            part = slice(start - span.start, end - span.start)
            deepstack = [features[part] for features in span.deepstack]
            yield ImageRows(slice(start + shift, end + shift), span.embeddings[part], deepstack)

    def _stack_deep_features(self) -> None:
        if not (count := max((len(image.deepstack) for image in self.images), default=0)):
            return
        stack = torch.zeros(count, len(self.tokens), self.images[0].embeddings.shape[1])
        for image in self.images:
            for layer, features in enumerate(image.deepstack):
                stack[layer, image.rows] = features
        self._arrays.append(stack)
        self.struct.deepstack, self.struct.deepstack_count = address(stack), count


def max_steps(info: RunnerInfo) -> int:
    """Returns the most tokens that the recurrent layers scan in one pass, with those they recompute."""
    return info.step_tokens + (
        info.recurrent.ring_count * info.recurrent.ring_tokens if info.recurrent else 0
    )


def _check(segment: Segment, info: RunnerInfo, adapter_count: int) -> None:
    count, end = len(segment.tokens), segment.end
    blocks = -(-end // info.block_size)
    pools = [
        (info.max_context, info.block_count),
        *((spec.window, spec.block_count) for spec in info.windows),
    ]
    for table, (window, block_count) in zip((segment.blocks, *segment.window_blocks), pools, strict=True):
        visible = table[max(0, segment.start + 1 - window) // info.block_size : blocks]
        if (
            segment.start < 0
            or end > info.max_context
            or len(table) < blocks
            or not _within(visible, block_count)
        ):
            raise ValueError("a segment reaches past the context or the KV cache")
    if not _within(segment.tokens, info.vocab_size):
        raise ValueError("a segment has a token that is not in the vocabulary")
    if not _within(offsets := segment.logit_offsets, count) or offsets != sorted(set(offsets)):
        raise ValueError("a segment's logit offsets are not ascending indexes of its tokens")
    if segment.images and not _within(segment.images.rope_axes, 3):
        raise ValueError("M-RoPE has three axes")
    if segment.adapter is not None and not 0 <= segment.adapter < adapter_count:
        raise ValueError(f"there is no adapter number {segment.adapter}")
    if info.recurrent and not _plan_fits(segment, info.recurrent):
        raise ValueError("a segment's state plan is missing, or reaches past the slots or its ring")


def _plan_fits(segment: Segment, spec: RecurrentSpec) -> bool:
    if (plan := segment.state) is None:
        return False
    positions = [0, plan.position, *(position for position, _ in plan.saves), segment.end]
    return (
        positions == sorted(positions)
        and 0 <= segment.start - plan.position <= spec.ring_tokens
        and segment.end - plan.keep_from <= spec.ring_tokens
        and 0 <= plan.ring < spec.ring_count
        and _within([plan.source or 0, *(slot for _, slot in plan.saves)], spec.slot_count)
    )


def _within(indexes: Sequence[int], count: int) -> bool:
    return not indexes or 0 <= min(indexes) <= max(indexes) < count

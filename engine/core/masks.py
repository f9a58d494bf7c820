"""A step's bitmasks: one buffer for all its constrained rows, filled while the model runs."""

import time

from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.protocols import Masks, Sampler, SampleRow


def lay_out_masks(batch: list[ScheduledRequest], sampler: Sampler) -> Masks | None:
    """Give each sequence its slice of the batch's masks, which are not yet filled."""
    total = sum(row.constrained for scheduled in batch for row in scheduled.rows)
    if not total:
        return None
    masks = Masks(sampler.mask_buffer(total), [])
    used = 0
    for scheduled in batch:
        first = used
        for row in scheduled.logit_rows:
            masks.rows.append(used if row.constrained else -1)
            used += row.constrained
        if used > first:
            scheduled.masks = masks.bits[first:used]
    return masks


def masks_for_head(masks: Masks | None, rows: list[SampleRow]) -> Masks | None:
    """A runner may skip blocked logits, so a row that measures its mask is shown to it as free."""
    if masks is None:
        return None
    return Masks(
        masks.bits, [-1 if row.measures_mask else index for row, index in zip(rows, masks.rows, strict=True)]
    )


def fill_masks(batch: list[ScheduledRequest]) -> float:
    """Returns the seconds that it took. For any thread."""
    started = time.perf_counter()
    for scheduled in batch:
        sequence = scheduled.sequence
        assert scheduled.masks is not None
        if sequence.next_mask is not None:
            scheduled.masks[:] = sequence.next_mask
            continue
        with sequence.isolated():
            # Drafting left the constraint at the draft's end, so the masks are filled walking back.
            constrained = [row for row in scheduled.rows if row.constrained]
            for row, mask in zip(reversed(constrained), scheduled.masks[::-1], strict=True):
                sequence.state.truncate(row.position)
                sequence.state.fill_mask(mask)
    return time.perf_counter() - started

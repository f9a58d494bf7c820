"""The verification step of speculative decoding: which draft tokens a sequence accepts."""

from itertools import pairwise

from formwork.engine.core.scheduled import Draft, ScheduledRequest
from formwork.engine.protocols import Sample


def take_draft(scheduled: ScheduledRequest, draft: Draft, samples: list[Sample]) -> int:
    """Appends a pass's samples to a sequence while they match its draft. Returns how many guesses matched.

    Each sample is appended just as it would be without drafts, which is why drafts can't change the output.
    """
    sequence, tokens = scheduled.sequence, draft.token_ids
    state, usage = sequence.state, sequence.output.usage
    known, cuts, accepted = scheduled.rows[0].position, sequence.num_cuts, []
    confirmed, on_draft = _confirm(scheduled, draft, samples) if tokens else 0, True
    for index, (row, sample) in enumerate(zip(scheduled.rows, samples, strict=True)):
        offset = row.position - known
        if on_draft and index > confirmed:
            on_draft = state.tokens[known:] == tokens[:offset] and sequence.num_cuts == cuts
            on_draft = on_draft and row.sample.fixed == next(iter(sequence.pending_forced), None)
        # The drafter's history belongs to the event loop, and a slow sequence is verified off it.
        forecast = None if sequence.host_time.slow else row.forecast
        if not on_draft:
            if forecast and sample.token >= 0:
                forecast.preview(sample.token)
            continue
        drafted = row.position in draft.guesses and tokens[offset] == sample.token
        if drafted:
            accepted.append(draft.guesses[row.position])
        if index >= confirmed:
            sequence.take(sample, drafted)
        scheduled.num_taken += 1
        if forecast:
            forecast.learn(sample.token if sequence.num_cuts == cuts else None)
    if sequence.request.prediction:
        usage.accepted_prediction_tokens += sum(accepted)
        usage.rejected_prediction_tokens += sum(draft.guesses.values()) - sum(accepted)
    return len(accepted)


def _confirm(scheduled: ScheduledRequest, draft: Draft, samples: list[Sample]) -> int:
    """Accepts a draft's leading right guesses and their forced tokens in bulk, and returns how many guesses.

    The grammar matched them while drafting, and need not do so again unless a repair policy wants to see
    them. The grammar is left at the next logit row.
    """
    sequence, rows = scheduled.sequence, scheduled.rows
    state, known, count = sequence.state, rows[0].position, 0
    # Filling a mask that was not known has taken the constraint back to its row.
    if rows[0].mask is not None and state.driver.is_plain:
        for row, following in pairwise(rows):
            is_right = row.position in draft.guesses and state.tokens[row.position] == samples[count].token
            if not is_right or following.sample.fixed is not None:
                break
            count += 1
            if following.mask is None:
                break
    state.truncate(rows[count].position)
    if count and state.driver.is_idle():
        sequence.confirm(draft.guesses)
        return count
    state.truncate(known)
    return 0

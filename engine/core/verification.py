"""Verifying a draft: which of a pass's samples a sequence takes."""

from formwork.engine.core.scheduled import Draft, ScheduledRequest
from formwork.engine.protocols import Sample


def take_draft(scheduled: ScheduledRequest, draft: Draft, samples: list[Sample]) -> int:
    """Take samples for as long as the reply follows the draft. Returns how many guesses were accepted.

    Each is taken just as it would be without drafts, which is why drafts can't change the output.
    """
    sequence, tokens = scheduled.sequence, draft.token_ids
    state, usage = sequence.state, sequence.output.usage
    known, cuts, accepted = scheduled.rows[0].position, sequence.num_cuts, []
    state.truncate(known)
    on_draft = True
    for row, sample in zip(scheduled.rows, samples, strict=True):
        offset = row.position - known
        on_draft = on_draft and state.tokens[known:] == tokens[:offset] and sequence.num_cuts == cuts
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
        sequence.take(sample, drafted)
        scheduled.num_taken += 1
        if forecast:
            forecast.learn(sample.token if sequence.num_cuts == cuts else None)
    usage.accepted_prediction_tokens += sum(accepted)
    usage.rejected_prediction_tokens += sum(draft.guesses.values()) - sum(accepted)
    return len(accepted)

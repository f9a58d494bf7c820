"""Verifying a draft: which of a pass's samples a sequence takes."""

from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.sequence import check_logits
from formwork.engine.protocols import Sample


def take_samples(scheduled: ScheduledRequest, samples: list[Sample]) -> int:
    """Take samples for as long as the reply follows the draft. Returns how many guesses were accepted.

    Each is taken just as it would be without drafts, which is why drafts can't change the output.
    """
    sequence, draft = scheduled.sequence, scheduled.draft_token_ids
    state, usage = sequence.state, sequence.output.usage
    usage.forward_passes += 1
    scored = len(scheduled.prompt_rows)
    for sample in samples[:scored]:
        check_logits(sample)
        assert sample.logprobs
        sequence.output.prompt_logprobs.append(sample.logprobs)
    if not scheduled.rows:
        return 0
    sequence.next_mask = None
    known, cuts, accepted = scheduled.rows[0].position, sequence.num_cuts, []
    state.truncate(known)
    on_draft = True
    for row, sample in zip(scheduled.rows, samples[scored:], strict=True):
        offset = row.position - known
        on_draft = on_draft and state.tokens[known:] == draft[:offset] and sequence.num_cuts == cuts
        on_draft = on_draft and row.sample.fixed == next(iter(sequence.pending_forced), None)
        # The drafter's history belongs to the event loop, and a slow sequence is verified off it.
        forecast = None if sequence.host_time.slow else row.forecast
        if not on_draft:
            if forecast and sample.token >= 0:
                forecast.preview(sample.token)
            continue
        drafted = row.position in scheduled.guesses and draft[offset] == sample.token
        if drafted:
            accepted.append(scheduled.guesses[row.position])
        sequence.take(sample, drafted)
        if forecast:
            forecast.learn(sample.token if sequence.num_cuts == cuts else None)
    usage.accepted_prediction_tokens += sum(accepted)
    usage.rejected_prediction_tokens += sum(scheduled.guesses.values()) - sum(accepted)
    return len(accepted)

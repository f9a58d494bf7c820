"""What a tuning run found, as figures and in words. The terminal and the page show the same."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from formwork.server.extraction.certification import RISK, Outcome, certify, documents_needed, why_uncertified
from formwork.server.extraction.counts import Counts
from formwork.server.tuning.rows import labels_needed

PRECISIONS = (0.8, 0.9, 0.95, 0.99)
_LISTED = 5
_TRAINED_SHARE = 1 / 3
"""The share of the wanted training steps by which a run has seen every training row."""
_MOST_GROWTH = 4
"""The report suggests at most this many times the run's `--minutes`, since the first steps teach the most."""


class Comparison(BaseModel):
    """The tuned model beside an untuned one with the training rows as examples, on the same held-out rows."""

    model: str
    rows: int
    """How many held-out rows the untuned baseline model had time to answer. It may be 0."""
    before: dict[str, Counts]
    after: dict[str, Counts]


class Suspect(BaseModel):
    """A likely labelling error: a label that the tuned model contradicts with high confidence."""

    place: str
    field: str
    label: str | None
    answer: str | None
    confidence: float


class Report(BaseModel):
    """The figures of one tuning run."""

    folder: Path
    model: str
    uses_head: bool
    training_rows: int
    held_out_rows: int
    repeats: int
    too_long: list[str]
    conflicts: list[tuple[str, str]]
    failed: list[str]
    """The error messages of the held-out rows for which the tuned model gave no record."""
    steps: int
    wanted_steps: int
    losses: list[float]
    seconds: float
    allowed_minutes: float
    fields: dict[str, Counts]
    """The tuned model's score for each field, on all held-out rows."""
    right_documents: int
    seen: Counts
    """The tuned model's score on a sample of its training rows."""
    comparison: Comparison
    precision: float
    outcomes: list[Outcome]
    is_certified: bool
    """Whether the held-out rows certify a threshold, above which values need no review."""
    nulls_need_review: bool
    """Whether every null is marked for review, since no confidence threshold could be certified for nulls."""
    suspects: list[Suspect]

    @property
    def f1(self) -> float:
        return total(self.fields).f1 or 0

    def share_passing(self, precision: float) -> float:
        """Returns the share of held-out values that pass the threshold certified for a precision."""
        threshold = certify(self.outcomes, precision)
        return threshold.passing / total(self.fields).given if threshold else 0

    def table(self) -> list[tuple[str, str, str, str]]:
        """Returns the report's table of F1 by field: untuned and tuned on the same rows, and tuned on all."""
        columns = self.comparison.before, self.comparison.after, self.fields
        rows = [(name, [each.get(name, Counts()) for each in columns]) for name in sorted(self.fields)]
        rows.append(("All", [total(each) for each in columns]))
        compared = f"{self.comparison.rows} rows"
        header = "F1", f"Before, {compared}", f"After, {compared}", f"After, all {self.held_out_rows}"
        return [header, *((name, _figure(a), _figure(b), _figure(c)) for name, (a, b, c) in rows)]

    def sections(self) -> dict[str, list[str]]:
        sections = {
            "Result": list(self._result()),
            "Review": list(self._review()),
            "What would help": list(self._advice()),
            "Labels that look wrong": list(self._suspects()),
        }
        return {title: lines for title, lines in sections.items() if lines}

    def _result(self) -> Iterator[str]:
        what = "A head on a sentence encoder, which beat an adapter" if self.uses_head else "An adapter"
        yield f"{what} for {self.model}, from {self.training_rows} rows in {self.seconds / 60:.1f} minutes."
        yield (
            f"On {self.held_out_rows} rows that training never saw, F1 is {self.f1:.2f}, "
            f"and {self.right_documents} have every value right."
        )
        before, after = (total(each).f1 or 0 for each in (self.comparison.before, self.comparison.after))
        untuned = f"{self.comparison.model} with your rows as examples"
        figures = f"F1 is {after:.2f} tuned and {before:.2f} untuned, on {self.comparison.rows} of those rows"
        if not self.comparison.rows:
            yield f"There was no time to compare it with {untuned}."
        elif after <= before:
            yield f"Tuning did NOT beat {untuned}: {figures}. Consider `formwork extract --examples`."
        elif after - before < _noise(total(self.comparison.before), total(self.comparison.after)):
            yield f"It is ahead of {untuned}, but by less than chance could explain: {figures}."
        else:
            yield f"It beats {untuned}: {figures}."
        if self.repeats:
            yield f"{self.repeats} rows repeat another, and were counted once."
        if self.too_long:
            yield f"{len(self.too_long)} rows were too long to train on: {_some(self.too_long)}."
        if self.failed:
            yield f"{len(self.failed)} held-out rows got no record: {_some(self.failed)}"

    def _review(self) -> Iterator[str]:
        if not self.is_certified:
            yield f"Every value is marked for review. {self._why_uncertified()}"
        else:
            yield (
                f"{self.share_passing(self.precision):.0%} of the values need no review. With {1 - RISK:.0%} "
                f"certainty, at least {self.precision:.0%} of those are right on new documents like these."
            )
            if self.nulls_need_review:
                yield "Every null is marked for review: the held-out rows certify no threshold for nulls."
        shares = (
            f"{self.share_passing(each):.0%} at {each}" for each in sorted({*PRECISIONS, self.precision})
        )
        yield f"The share that needs none, by precision: {', '.join(shares)}."

    def _why_uncertified(self) -> str:
        if (needed := documents_needed(self.outcomes, self.precision)) is None:
            return why_uncertified(self.outcomes, self.precision)
        return (
            f"{self.held_out_rows} held-out rows are too few to certify a precision of {self.precision}. "
            f"It would take about {needed}, which are {labels_needed(needed)} labelled rows in all."
        )

    def _advice(self) -> Iterator[str]:
        seen, held_out = self.seen.f1 or 0, total(self.fields)
        gap = f"F1 is {seen:.2f} on rows that it trained on, and {self.f1:.2f} on others"
        if self.steps < self.wanted_steps and not self.uses_head:
            more = self.allowed_minutes * min(self.wanted_steps / max(self.steps, 1), _MOST_GROWTH)
            steps = f"there was time for {self.steps} of {self.wanted_steps} steps"
            yield f"More time is likely to help: {steps}. Try --minutes {math.ceil(more)}."
        if seen - self.f1 > _noise(self.seen, held_out) / 2:
            yield f"More labels are likely to help: {gap}."
        elif self.uses_head or self.steps >= self.wanted_steps * _TRAINED_SHARE:
            yield f"More labels are unlikely to raise F1 much by themselves: {gap}."
        else:
            yield f"The run was too short to tell whether more labels would help: {gap}."

    def _suspects(self) -> Iterator[str]:
        for first, second in self.conflicts:
            yield f"{first} and {second} label one text differently."
        for each in self.suspects:
            label, answer = each.label or "nothing", each.answer or "nothing"
            place = f"{each.place}, {each.field}"
            yield f"{place}: the label has {label}, and the model {answer} ({each.confidence:.2f})."


def total(fields: dict[str, Counts]) -> Counts:
    return sum(fields.values(), Counts())


def _noise(first: Counts, second: Counts) -> float:
    """Returns about two standard errors of the difference between two F1 scores."""
    shares = [
        ((each.right + 1) / (size + 2), size + 2)
        for each in (first, second)
        for size in [(each.given + each.expected) / 2]
    ]
    return 2 * math.sqrt(sum(share * (1 - share) / size for share, size in shares))


def _figure(counts: Counts) -> str:
    return "-" if counts.f1 is None else f"{counts.f1:.2f}"


def _some(items: Sequence[str]) -> str:
    return "; ".join(items[:_LISTED]) + f"; and {len(items) - _LISTED} more" * (len(items) > _LISTED)

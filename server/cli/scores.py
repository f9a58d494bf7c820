"""The report of `formwork extract --labels`."""

from formwork.server.cli.terminal import say
from formwork.server.extraction.certification import RISK, certify, why_uncertified
from formwork.server.extraction.counts import Counts
from formwork.server.extraction.extractor import Task
from formwork.server.extraction.scoring import Scorer

_MISSES_SHOWN = 10
_VALUE_CHARACTERS = 80


def print_scores(scorer: Scorer, precision: float, task: Task) -> None:
    say("")
    say(f"Scored {scorer.documents} documents against their labels.")
    if unused := scorer.labels.unused:
        say(f"{len(unused)} labels match no document's id, file name or text, such as {unused[0].place}.")
    columns = [column for column in task.schema.columns if column.keys]
    if unlabelled := [column.name for column in columns if column.keys[0] not in scorer.labelled_keys]:
        say(f"Not scored, since no label has them: {', '.join(unlabelled)}.")
    if task.examples and (leaked := scorer.texts & {example.text for example in task.examples.all}):
        say(f"{len(leaked)} of the documents are also examples, which flatters these figures.")
    if not scorer.fields:
        return
    rows = [*scorer.fields.items(), ("All", scorer.total)]
    width = max(len("Field"), *(len(name) for name, _ in rows))
    say("")
    say(_line("Field", width, ["Precision", "Recall", "F1", "Right", "Wrong", "Invented", "Missed"]))
    for name, counts in rows:
        say(_line(name, width, _figures(counts)))

    say("")
    say(f"Documents with every value right: {share(scorer.right_documents, scorer.documents)}.")
    if threshold := certify(scorer.outcomes, precision):
        say(
            f"At a confidence of {threshold.confidence} or more, precision is {threshold.precision:.2f} here."
        )
        say(f"On other documents like these it is at least {precision}, with {1 - RISK:.0%} certainty.")
        say(f"Values that pass: {share(threshold.passing, scorer.total.given)}.")
        passing = scorer.documents_passing(threshold.confidence)
        say(f"Documents whose values all pass: {share(passing, scorer.documents)}.")
    else:
        say(why_uncertified(scorer.outcomes, precision))

    if scorer.misses:
        say("")
        say("The most confident misses:")
    for miss in sorted(scorer.misses, key=lambda miss: -miss.confidence)[:_MISSES_SHOWN]:
        given, expected = ((value or "nothing")[:_VALUE_CHARACTERS] for value in (miss.given, miss.expected))
        say(f"  {miss.confidence:.2f}  {miss.id}  {miss.field}: {given}, but the label has {expected}")


def share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.0%})"


def _figures(counts: Counts) -> list[str]:
    ratios = [
        "-" if ratio is None else f"{ratio:.2f}" for ratio in (counts.precision, counts.recall, counts.f1)
    ]
    return [*ratios, *map(str, (counts.right, counts.wrong, counts.invented, counts.missed))]


def _line(name: str, width: int, cells: list[str]) -> str:
    return name.ljust(width) + "".join(cell.rjust(11) for cell in cells)

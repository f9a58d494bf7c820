"""How often a span is the right one, where a labelled value occurs more than once in its text.

python -m benchmarks.spans FOLDER [--misses]

FOLDER has the sets that span_labels.jsonl names, in the format of `formwork bench`. That file is
model-labelled: for a row's repeated values, it lists the offsets at which a right occurrence starts.
The rules were developed on one sample, and the other was labelled afterwards.
No model runs, since the values are the sets' own labels.
"""

import json
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cache
from pathlib import Path

import typer

from formwork.server.bench.workload import Case, load_workload
from formwork.server.evidence.fields import read_fields
from formwork.server.evidence.labels import Labels
from formwork.server.evidence.leaves import leaves
from formwork.server.evidence.occurrences import OccurrenceFinder
from formwork.server.evidence.spans import Wanted, find_origins

LABELS = Path(__file__).with_name("span_labels.jsonl")


@cache
def cases_in(path: Path) -> dict[str | int | None, Case]:
    return {case.name: case for case in load_workload(path)}


def main(folder: Path, misses: bool = False) -> None:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in map(json.loads, LABELS.read_text().splitlines()):
        case = cases_in(folder / f"{row['set']}.jsonl")[row["row"]]
        text, finder = (
            json.dumps(case.expected).encode(),
            OccurrenceFinder(case.messages[-1]["content"], None),
        )
        values = {
            leaf.pointer: Wanted(
                leaf.path, json.loads(text[leaf.start : leaf.end], parse_int=Decimal, parse_float=Decimal)
            )
            for leaf in leaves(text, complete=True)
        }
        labels = Labels(finder.lowercase, read_fields(json.dumps(case.json_schema)).descriptions)
        origins = dict(zip(values, find_origins(finder, labels, list(values.values())), strict=True))
        for pointer, starts in row["starts"].items():
            origin, value = origins[pointer], values[pointer].value
            assert value is not None
            is_right = origin is not None and origin.start in starts
            first_is_right = any(each.start in starts for each in finder.find(value)[:1])
            for name in (row["set"], "all"):
                counts[row["sample"], name].update(values=1, right=is_right, first=first_is_right)
            if misses and not is_right:
                print(
                    row["row"],
                    pointer,
                    origin and repr(finder.source[max(origin.start - 30, 0) : origin.end]),
                )
    print("| Sample | Set | Values | The span is right | The first occurrence is |\n|---|---|---|---|---|")
    for (sample, name), count in sorted(counts.items()):
        shares = (f"{count[key] / count['values']:.0%}" for key in ("right", "first"))
        print(f"| {sample} | {name} | {count['values']} |", " | ".join(shares), "|")


if __name__ == "__main__":
    typer.run(main)

"""How exactly, and how quickly, labelled schemas are enforced.

    python -m benchmarks.conformance FILE [--key-order ORDER] [--backends] [--every N]

FILE has one JSON object a line: `name`, `schema`, the instances `valid` and `invalid`, and optionally
raw texts `invalid_text` and `"expect": "refuse"`. Each text goes through the masks token by token.
"""

import argparse
import gzip
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.launch import MODEL
from formwork.grammar.backends import Backends, Source
from formwork.grammar.backends.source import BackendName
from formwork.grammar.constraints import JsonSchema, KeyOrder
from formwork.grammar.errors import ConstraintRefused, GrammarError, InvalidDocument
from formwork.grammar.guides.grammar import MatcherGrammar, check_text
from formwork.grammar.json.grammar import SchemaGrammar
from formwork.grammar.protocols import Bitmask, Guide
from formwork.grammar.vocabulary import Vocabulary

Case = dict[str, Any]
OUTCOMES = ("exact", "refused", "admits invalid", "rejects valid")


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    compile_seconds: list[float] = field(default_factory=list)
    mask_seconds: list[float] = field(default_factory=list)


class TimedGuide:
    def __init__(self, guide: Guide, tally: Tally) -> None:
        self._guide, self._tally = guide, tally
        self.accept = guide.accept

    def fill_mask(self, mask: Bitmask) -> None:
        started = time.perf_counter()
        self._guide.fill_mask(mask)
        self._tally.mask_seconds.append(time.perf_counter() - started)


def read_cases(path: Path) -> Iterator[Case]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        yield from (json.loads(line) for line in lines if line.strip())


def formwork(schema: str, backends: Backends, key_order: KeyOrder = "auto") -> MatcherGrammar:
    return SchemaGrammar(JsonSchema(schema, key_order=key_order), backends)


def backend_alone(name: BackendName, schema: str, backends: Backends) -> MatcherGrammar:
    return MatcherGrammar(backends.compile(Source(name, "json_schema", schema), vet=False), backends)


def judge(case: Case, build: Callable[[str], MatcherGrammar], tally: Tally) -> tuple[str, str]:
    """Runs one conformance case, and returns its outcome and what shows it."""
    started = time.perf_counter()
    try:
        grammar = build(json.dumps(case["schema"]))
    except ConstraintRefused as error:
        return "exact" if case.get("expect") == "refuse" else "refused", str(error)
    finally:
        tally.compile_seconds.append(time.perf_counter() - started)
    if case.get("expect") == "refuse":
        return "admits invalid", "a broken schema compiled"
    if isinstance(grammar, SchemaGrammar):
        tally.notes[f"on {grammar.plan.backend}"] += 1
        tally.notes["need value checks"] += bool(grammar.checked_on_close)
    write = partial(json.dumps, ensure_ascii=False)
    for text in [*map(write, case["invalid"]), *case.get("invalid_text", ())]:
        offset, by_last_validation = run_text(grammar, text, tally)
        tally.notes["invalid texts stopped only by the last validation"] += by_last_validation
        if offset is None:
            return "admits invalid", text
    for text in map(write, case["valid"]):
        if (offset := run_text(grammar, text, tally)[0]) is not None:
            return "rejects valid", f"{text[max(0, offset - 60) : offset]} ✗ {text[offset : offset + 30]}"
    return "exact", ""


def run_text(grammar: MatcherGrammar, text: str, tally: Tally) -> tuple[int | None, bool]:
    """Feeds a text to a grammar. Returns the rejected offset, and whether only final validation failed."""
    guide = grammar.plain_guide(None)
    try:
        timed: Any = TimedGuide(guide, tally)
        offset = check_text(timed, grammar.backends, text).offset
        return offset, offset == len(text) and _fails_last_validation(guide, grammar.backends)
    except GrammarError:
        return 0, False
    finally:
        guide.release()


def _fails_last_validation(guide: Guide, backends: Backends) -> bool:
    try:
        guide.recover(backends.vocabulary.stop_tokens[0])
    except GrammarError as error:
        return isinstance(error, InvalidDocument)
    return False


def report(name: str, tally: Tally) -> str:
    def percentiles(seconds: list[float]) -> str:
        return " / ".join(f"{ms:.3g}" for ms in np.percentile(seconds or [0], [50, 99]) * 1000)

    total = sum(tally.outcomes.values())
    counts = ", ".join(f"{tally.outcomes[outcome]} {outcome}" for outcome in OUTCOMES)
    lines = [
        f"{name}: {tally.outcomes['exact'] / total:.1%} of {total} exact ({counts})",
        f"  compile p50 / p99: {percentiles(tally.compile_seconds)} ms",
        f"  mask p50 / p99: {percentiles(tally.mask_seconds)} ms",
        *(f"  {count} {note}" for note, count in sorted(tally.notes.items())),
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=MODEL, help="whose tokenizer to use")
    parser.add_argument("--stop-token", default="<|im_end|>")
    parser.add_argument("--backends", "--engines", action="store_true", help="also run each backend alone")
    parser.add_argument("--key-order", choices=get_args(KeyOrder), default="auto")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth case")
    parser.add_argument("--first", type=int, default=0, metavar="N", help="start at case N")
    parser.add_argument("--verbose", action="store_true", help="show each case that is not exact")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(options.model, "tokenizer.json"))
    if (stop_token := tokenizer.token_to_id(options.stop_token)) is None:
        parser.error(f"the tokenizer has no token {options.stop_token}")
    backends = Backends(Vocabulary(tokenizer, tokenizer.get_vocab_size(), [stop_token]))
    builders = {"formwork": partial(formwork, backends=backends, key_order=options.key_order)}
    for name in ("xgrammar", "llguidance") if options.backends else ():
        builders[f"{name} alone"] = partial(backend_alone, name, backends=backends)
    # The backends' tables and the worker are made once for a server, and are no part of a compile.
    for schema in ('{"type": "null"}', '{"pattern": "a"}'):
        formwork(schema, backends).check("null")

    tallies = {name: Tally() for name in builders}
    for case in islice(read_cases(options.file), options.first, None, options.every):
        for name, build in builders.items():
            outcome, evidence = judge(case, build, tallies[name])
            tallies[name].outcomes[outcome] += 1
            if options.verbose and outcome != "exact" and name == "formwork":
                print(f"{case['name']}: {outcome}: {evidence[:300]}", flush=True)
    backends.workers.close()
    print("\n".join(report(name, tally) for name, tally in tallies.items()))
    return 1 if tallies["formwork"].outcomes["admits invalid"] else 0


if __name__ == "__main__":
    sys.exit(main())

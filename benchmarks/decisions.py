"""How often /v1/systemone picks a text's label among five, and from which place in the list.

python -m benchmarks.decisions path/to/banking77.jsonl [--url URL]
"""

import random
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import httpx
import typer

from formwork.server.jsontext import numbered_lines, parse_line

OPTIONS = 5
TEXTS_A_LABEL = 2
QUESTION = "What does the customer want?"
TUNING_LABELS = 25
"""The prior's weight was chosen on the first labels, so they are left out."""


def main(workload: Path, url: str = "http://127.0.0.1:8000") -> None:
    texts = defaultdict(list)
    for _, line in numbered_lines(workload):
        row = parse_line(line)
        (label,) = row["expected"].values()
        texts[label].append(row["messages"][-1]["content"])
    labels = sorted(label for label in texts if len(texts[label]) >= TEXTS_A_LABEL)
    random.Random(0).shuffle(labels)
    right, confidences, places = [], [], Counter[int]()
    for first in range(TUNING_LABELS, len(labels) - OPTIONS + 1, OPTIONS):
        options = sorted(labels[first : first + OPTIONS])
        question = {"type": "choice", "instructions": QUESTION, "criteria": dict.fromkeys(options)}
        for label in options:
            for state in texts[label][:TEXTS_A_LABEL]:
                body = {"state": state, "questions": {"label": question}}
                reply = httpx.post(f"{url}/v1/systemone", json=body, timeout=300).raise_for_status()
                answer = reply.json()["answers"]["label"]
                right.append(answer["choice"] == label)
                confidences.append(answer["confidence"])
                places[options.index(answer["choice"])] += 1
    print(f"right: {sum(right)} of {len(right)}, at a mean confidence of {mean(confidences):.2f}")
    print(f"picks from each place: {[places[place] for place in range(OPTIONS)]}")


if __name__ == "__main__":
    typer.run(main)

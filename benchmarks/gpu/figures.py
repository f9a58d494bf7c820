"""The GPU benchmark's measurements, their targets (floors), and the file that collects them."""

import json
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        """Whether the measurement misses its target. One that could not be taken counts as a miss."""
        return (self.at_least is not None and not self.value >= self.at_least) or (
            self.at_most is not None and not self.value <= self.at_most
        )

    def __str__(self) -> str:
        floor = verdict = ""
        if self.at_least is not None or self.at_most is not None:
            floor = f"<= {self.at_most:g}" if self.at_least is None else f">= {self.at_least:g}"
            verdict = "MISSED" if self.missed else "met"
        value = "-" if math.isnan(self.value) else f"{self.value:.3f}"
        return f"{self.name:<72}{value:>10}  {floor:<8}{verdict:<8}{self.detail}".rstrip()


@dataclass(frozen=True)
class Report:
    """The GPU benchmark's results file, with a JSON line for each measurement and each fault.

    Both are also printed as they come. A fault is an error, an invalid reply or a time-out, and not a missed
    target.
    """

    path: Path
    part: str = ""
    """The name of the benchmark part, such as `bf16`, whose results are being written."""

    def add(self, figure: Figure) -> None:
        print(figure, flush=True)
        self._write(asdict(figure) | {"value": None if math.isnan(figure.value) else figure.value})

    def add_fault(self, cause: str) -> None:
        print(f"FAULT: {cause}", flush=True)
        self._write({"fault": cause})

    @contextmanager
    def catching_faults(self) -> Iterator[None]:
        """Records an error in the block as a fault, so that the next measurement still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add_fault(f"{type(error).__name__}: {error}".splitlines()[0])

    def figures(self) -> list[tuple[str, Figure]]:
        """Returns all measurements so far, each with the name of the benchmark part that took it."""
        lines = [line for line in self._read() if "fault" not in line]
        for line in lines:
            line["value"] = math.nan if line["value"] is None else line["value"]
        return [(line.pop("part"), Figure(**line)) for line in lines]

    def value(self, part: str, name: str) -> float:
        """Returns a benchmark part's measurement by name, or NaN if that part has not taken it."""
        return {(owner, each.name): each.value for owner, each in self.figures()}.get((part, name), math.nan)

    def conclude(self) -> int:
        """Prints the benchmark's faults and missed targets, and returns the exit status.

        That is 1 for a fault, and 3 for a miss.
        """
        faults = [f"{line['part']}: {line['fault']}" for line in self._read() if "fault" in line]
        misses = [f"{part}: {figure}" for part, figure in self.figures() if figure.missed]
        for title, lines in {"Faults": faults, "Missed floors": misses}.items():
            print(f"\n{title}: {len(lines)}", *lines, sep="\n  ")
        return 1 if faults else 3 if misses else 0

    def _write(self, line: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            print(json.dumps({"part": self.part} | line), file=file)

    def _read(self) -> list[dict[str, Any]]:
        return list(map(json.loads, self.path.read_text().splitlines())) if self.path.exists() else []

"""Turns a tuned adapter's output into the reply: adds the omitted nulls, and calibrates the confidence."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from formwork.grammar.pointers import value_at
from formwork.grammar.tools.parser import Content
from formwork.server.body import Json
from formwork.server.evidence.leaves import leaves
from formwork.server.manifest import Calibration
from formwork.server.tuned.adapter import TunedTask
from formwork.server.tuned.signals import ReplySignals, Signals, Step, choice_signals
from formwork.server.updates import Update


class TunedReply:
    """Completes one choice of a tuned adapter's reply.

    Its text is held until it ends, since the keys change places.
    """

    def __init__(self, task: TunedTask, pieces: Sequence[bytes]) -> None:
        """Prepares to collect a tuned adapter's output. `pieces` has the bytes of each token id."""
        self._task = task
        self._pieces = pieces
        self._written = ""
        self._steps: list[Step] = []

    def revise(self, update: Update, evidence: list[Json] | None) -> None:
        """Rewrites a streamed update. Text is held back until the last, which gets the completed record.

        The confidences in `evidence` are calibrated in place.
        """
        self._written += "".join(part.text for part in update.parts if isinstance(part, Content))
        update.parts = [part for part in update.parts if not isinstance(part, Content)]
        for token, _, _ in update.pieces:
            top = token.logprobs.top if token.logprobs else ()
            alternatives = [(self._pieces[other], logprob) for other, logprob in top]
            self._steps.append(
                Step(token.piece, token.logprobs.chosen if token.logprobs else 0, alternatives)
            )
            token.logprobs = token.logprobs and replace(token.logprobs, top=top[: self._task.listed or 0])
        if not update.finish:
            return
        try:
            text = self._task.form.complete(self._written, self._task.schema.whitespace == "indent")
        except ValueError:
            # It was cut off.
            text = self._written
            for item in evidence or ():
                item["review"] = True
        else:
            if evidence is not None:
                evidence[:] = self._calibrated(text, {item["pointer"]: item for item in evidence})
        update.parts.append(Content(text))

    def _calibrated(self, text: str, found: dict[str, Json]) -> Iterator[Json]:
        record, manifest = json.loads(text), self._task.adapter.manifest
        reply = ReplySignals(self._written, self._steps)
        by_unit: dict[str | None, list[Json]] = defaultdict(list)
        for pointer, item in found.items():
            by_unit[reply.unit_of(pointer)].append(item)
        for leaf in leaves(text.encode(), complete=True):
            item = found.get(leaf.pointer) or {
                "pointer": leaf.pointer,
                "confidence": 1,
                "span": None,
                "intervention": None,
            }
            unit = reply.unit_of(leaf.pointer)
            calibration, items = manifest.values, by_unit[unit]
            if self._task.probabilities:
                signals = choice_signals(self._task.probabilities)
                item["probabilities"] = self._shares(leaf.pointer)
            elif unit is None or value_at(record, unit) in (None, ""):
                signals, calibration = reply.of_null(leaf.pointer), manifest.nulls
            else:
                stated = [each for each in items if value_at(record, each["pointer"]) is not None]
                signals = reply.of_value(
                    unit, sum(bool(each["span"]) for each in stated) / max(len(stated), 1)
                )
            touched = [each["confidence"] for each in items if each.get("intervention")]
            yield item | _verdict(signals, calibration, touched, self._task.uncertified)

    def _shares(self, pointer: str) -> dict[str, float]:
        assert self._task.adapter.classifier
        options = (value_at(answer, pointer) for answer in self._task.adapter.classifier.answers)
        names = (option if isinstance(option, str) else json.dumps(option) for option in options)
        return {name: round(share, 6) for name, share in zip(names, self._task.probabilities, strict=True)}


def _verdict(
    signals: Signals, calibration: Calibration | None, touched: list[float], uncertified: str | None
) -> Json:
    """Returns a value's `confidence` and `review`.

    `touched` has the confidence of each repaired part of it.
    """
    if calibration is None:
        # Only `formwork tune` serves an adapter before it is calibrated, and this is what it fits.
        return {"signals": signals}
    confidence = min([calibration.confidence(signals), *touched])
    if uncertified:
        return {"confidence": confidence, "review": True, "uncertified": uncertified}
    return {"confidence": confidence, "review": bool(touched) or calibration.needs_review(confidence)}

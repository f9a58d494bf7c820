"""Fitting a head, for a schema whose whole answer is one choice."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

from formwork.server.extraction.schema import RecordSchema
from formwork.server.manifest import Head
from formwork.server.tuned.head import WEIGHTS, SentenceEncoder
from formwork.server.tuning.rows import Row

ENCODER = "sentence-transformers/all-mpnet-base-v2"
_INVERSE_PENALTY = 100
"""The C of the classifier's logistic regression. It is large, since the embeddings have a length of 1."""


def answers_of(schema: RecordSchema) -> list[Any]:
    """Lists every possible record of a schema that is one enum or boolean. Empty for any other schema."""
    if len(schema.columns) != 1:
        return []
    answers = list(schema.columns[0].options)
    for key in reversed(schema.columns[0].keys):
        answers = [{key: answer} for answer in answers]
    valid = [answer for answer in answers if schema.validator.is_valid(answer)]
    return valid if len(valid) > 1 else []


class FittedHead:
    def __init__(self, answers: list[Any], rows: Sequence[Row], device: torch.device) -> None:
        """Fits a classifier head on the rows' embeddings.

        Each option's name is one more row, so that an option with no labelled row can be chosen.
        """
        self._encoder = SentenceEncoder(ENCODER, None, device)
        self._answers = answers
        known = [row for row in rows if row.record in answers]
        texts = [*(row.text for row in known), *map(_name, answers)]
        classes = [*(answers.index(row.record) for row in known), *range(len(answers))]
        self._classifier = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
        self._classifier.fit(self._encoder.encode(texts).numpy(), classes)

    def answer(self, texts: Sequence[str]) -> list[Any]:
        return [
            self._answers[index] for index in self._classifier.predict(self._encoder.encode(texts).numpy())
        ]

    def save(self, folder: Path) -> Head:
        weight, bias = (
            torch.tensor(each).float() for each in (self._classifier.coef_, self._classifier.intercept_)
        )
        # For two classes, scikit-learn gives only the second one's scores.
        if len(weight) == 1:
            weight, bias = (torch.cat([torch.zeros_like(each), each]) for each in (weight, bias))
        save_file({"weight": weight.contiguous(), "bias": bias}, folder / WEIGHTS)
        return Head(encoder=ENCODER, revision=self._encoder.revision, answers=self._answers)


def _name(answer: Any) -> str:
    return _name(*answer.values()) if isinstance(answer, dict) else str(answer).replace("_", " ")

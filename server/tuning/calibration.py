"""Fitting confidence to the chance of being right, and certifying a threshold for it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression

from formwork.grammar.pointers import value_at
from formwork.server.extraction.certification import Outcome, certify
from formwork.server.extraction.records import Record, evidence_under
from formwork.server.extraction.scoring import Scorer
from formwork.server.manifest import Calibration
from formwork.server.tuned.signals import PRIOR, Signals
from formwork.server.tuning.rows import Row

_FOLDS = 10
_PRIOR_VALUES = 10
"""The strength of the calibration's prior toward the adapter's own probabilities, in labelled values."""
_INVERSE_PENALTY = 0.3


class Case(NamedTuple):
    """One example for fitting the calibration: an extracted value's features, and whether it was right."""

    document: int
    signals: Signals
    right: bool
    touched: bool
    """Whether the server repaired the value, which then needs review at any confidence."""


class Fit(NamedTuple):
    calibration: Calibration
    outcomes: list[Outcome]
    """Each unrepaired value's correctness, with its cross-validated confidence."""


def value_cases(scorer: Scorer, records: Sequence[Record]) -> Iterator[Case]:
    """Yields a calibration example for each extracted value. `scorer` has scored exactly these records."""
    for document, _, right, place in scorer.outcomes:
        items = list(evidence_under(records[document].evidence, place))
        if items and items[0].signals:
            yield Case(document, items[0].signals, right, any(item.intervention for item in items))


def null_cases(rows: Sequence[Row], records: Sequence[Record]) -> Iterator[Case]:
    for document, (row, record) in enumerate(zip(rows, records, strict=True)):
        for item in record.evidence:
            if item.signals and "reply" in item.signals:
                try:
                    right = value_at(row.record, item.pointer) in (None, "", [], {})
                except LookupError:
                    right = True
                yield Case(document, item.signals, right, bool(item.intervention))


def fit(cases: Sequence[Case], precision: float) -> Fit:
    """Fits a confidence calibration, and certifies a review threshold on cross-validated confidences.

    A threshold that is chosen on the fit's own training rows would be too low.
    """
    outcomes: list[Outcome] = []
    for fold in range(_FOLDS):
        if unseen := [case for case in cases if case.document % _FOLDS == fold and not case.touched]:
            others = _logistic([case for case in cases if case.document % _FOLDS != fold])
            outcomes += (
                Outcome(case.document, others.confidence(case.signals), case.right) for case in unseen
            )
    calibration, threshold = _logistic(cases), certify(outcomes, precision)
    calibration.threshold = threshold.confidence if threshold else None
    return Fit(calibration, outcomes)


def _logistic(cases: Sequence[Case]) -> Calibration:
    if not cases:
        return Calibration(bias=0, weights={PRIOR: 1})
    vectorizer = DictVectorizer(sparse=False)
    signals = vectorizer.fit_transform(case.signals for case in cases)
    beliefs = expit(np.array([case.signals[PRIOR] for case in cases]))
    right, prior = np.array([case.right for case in cases], float), _PRIOR_VALUES / len(cases)
    # Each case stands twice, as right and as wrong, with its label's weight and a share of the prior's.
    weights = np.concatenate([right + prior * beliefs, 1 - right + prior * (1 - beliefs)])
    model = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
    model.fit(np.concatenate([signals, signals]), np.repeat([1, 0], len(cases)), sample_weight=weights)
    named = zip(vectorizer.feature_names_, model.coef_[0].round(6).tolist(), strict=True)
    return Calibration(bias=round(float(model.intercept_[0]), 6), weights=dict(named))

"""Computes the chance that a value is right from its signals, by logistic regression."""

import math
from collections.abc import Mapping

from formwork.server.evidence.signals import Signals

WEIGHTS = {
    "bias": -0.3,
    "odds": 1.44,
    "null_odds": -0.09,
    "absent": -3.81,
    "altered": -3.29,
    "partial": -0.69,
    "label": 1.65,
    "contested": -2.09,
    "item_misses": -1.76,
}
"""The coefficients of the logistic regression that gives a value's confidence.

`python -m benchmarks.confidence fit` computes them, on the data that docs/evidence.md names.
"""


def confidence(signals: Signals, weights: Mapping[str, float] = WEIGHTS) -> float:
    """Returns the chance that an extracted value is right.

    For a value that need not be in the source text, that is the model's own probability.
    """
    if signals.presence is None:
        return signals.probability
    chance = 1 / (1 + math.exp(-sum(weights[name] * size for name, size in terms(signals).items())))
    # The source may raise the model's own value, but never one that the server had a hand in.
    return min(chance, signals.probability) if signals.intervention else chance


def terms(signals: Signals) -> dict[str, float]:
    """Returns the inputs of the confidence regression for a value, each scaled to about 1."""
    return {
        "bias": 1,
        "odds": _log_odds(signals.probability),
        "null_odds": 1 + _log_odds(signals.null) / _log_odds(1),
        "absent": signals.presence == "absent",
        "altered": signals.presence == "altered",
        "partial": signals.presence == "partial",
        "label": signals.label,
        "contested": 1 - signals.claim,
        "item_misses": signals.item_misses,
    }


def _log_odds(probability: float) -> float:
    """Returns a probability's scaled log odds, bounded at a thousand to one, past which it tells no more."""
    return math.log((probability + 1e-3) / (1 - probability + 1e-3)) / 3

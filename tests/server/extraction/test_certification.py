import numpy as np
import pytest

from formwork.server.extraction.certification import RISK, Outcome, certify, documents_needed


def right(count, values=1):
    return [Outcome(document, 0.9, True) for document in range(count) for _ in range(values)]


def test_it_takes_29_documents_with_no_error_however_many_values_they_have():
    """0.9 ** 29 is the first power under 5%."""
    assert certify(right(28), 0.9) is certify(right(28, values=10), 0.9) is certify([], 0.9) is None
    assert certify(right(29), 0.9).passing == 29
    assert 29 <= documents_needed(right(10), 0.9) <= 45


def test_no_number_of_labels_certifies_values_that_are_often_wrong():
    outcomes = [Outcome(number, 0.9, number % 3 > 0) for number in range(300)]
    assert certify(outcomes, 0.9) is documents_needed(outcomes, 0.9) is None


@pytest.mark.parametrize("together", [0, 0.5, 1])
@pytest.mark.parametrize("documents", [60, 250])
def test_a_certified_threshold_has_its_precision_as_often_as_is_claimed(together, documents):
    """Confidence is uniform, and a value is wrong with chance 0.4 (1 - confidence): half may pass.

    `together` is the share of documents whose five values share one confidence and one fate.
    """
    random, trials, certified, broken = np.random.default_rng(0), 150, 0, 0
    for _ in range(trials):
        confidence, luck = random.random((2, documents, 5))
        tied = random.random((documents, 1)) < together
        confidence, luck = np.where(tied, confidence[:, :1], confidence), np.where(tied, luck[:, :1], luck)
        is_right = luck > 0.4 * (1 - confidence)
        outcomes = [
            Outcome(row, value, bool(is_right[row, at])) for (row, at), value in np.ndenumerate(confidence)
        ]
        if threshold := certify(outcomes, 0.9):
            certified += 1
            broken += threshold.confidence < 0.5
    assert broken <= RISK * trials
    assert documents < 250 or certified > trials * (0.7 if together == 0 else 0.1)

"""The pytest plugin of a run on the stand-in."""

import pytest

from tests.stand_in import card, kernels


@pytest.fixture(autouse=True)
def faults():
    """A fault fails its test, even one that the engine caught. A test that plants one clears the list."""
    yield card.faults
    kernels.compiler.is_serving = False
    found, card.faults[:] = list(card.faults), []
    assert not found

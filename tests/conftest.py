import math

import pytest
from hypothesis import HealthCheck, settings

from formwork.engine.speculative.drafter import Drafter
from formwork.grammar.vocabulary import Vocabulary
from tests import stand_in
from tests.model import load_vocabulary

pytest_plugins = ["tests.server.fixtures", *["tests.stand_in.fixtures"] * stand_in.ACTIVE]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def vocabulary() -> Vocabulary:
    return load_vocabulary()


@pytest.fixture(scope="session", autouse=True)
def _steady_clock():
    """In this process, what an engine drafts doesn't depend on how long its steps took.

    A busy core or a garbage collection would otherwise change the guesses, and so the counts, between runs.
    """
    observe = Drafter.observe

    def observe_steady_time(drafter, batch, _seconds, _host_seconds, overlap):
        observe(drafter, batch, 0.005 + 0.0001 * sum(each.size for each in batch), 0, overlap)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Drafter, "observe", observe_steady_time)
        patch.setattr("formwork.engine.core.host_time.SLOW_OVERTIME_SECONDS", math.inf)
        yield


LONGEST_FILES = ("test_runs.py", "test_docs.py", "test_engine_process.py")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)

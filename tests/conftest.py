import pytest
from hypothesis import HealthCheck, settings

from formwork.grammar.vocabulary import Vocabulary
from tests.model import load_vocabulary

pytest_plugins = ["tests.server.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def vocabulary() -> Vocabulary:
    return load_vocabulary()

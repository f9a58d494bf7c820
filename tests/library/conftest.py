import pytest

from tests.engine.scripted import ScriptedRunner, says, scripted_engine


@pytest.fixture
def runner(monkeypatch):
    """The scripted model that the next `LLM` loads."""
    runner = ScriptedRunner(says('{"name": "Ada", "age": 36}'))

    def load_engine(options, progress):
        return scripted_engine(runner, max_running=options.max_running, max_waiting=options.max_waiting)

    monkeypatch.setattr("formwork.engine.loading.load_engine", load_engine)
    return runner

import resource
import signal
from contextlib import contextmanager

import pytest

from tests.server.extraction.command import served_model


@pytest.fixture
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(monkeypatch, in_a_folder_of_its_own):
    with served_model(monkeypatch) as model:
        yield model


@pytest.fixture
def interruptible():
    """Restores SIGINT for a test, since a shell starts its background jobs with it ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@contextmanager
def files_limited_to(size):
    """Makes a write past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

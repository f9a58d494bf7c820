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
    """A shell starts its background jobs with SIGINT ignored, and the tests may be one."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@contextmanager
def files_limited_to(size):
    """A write past this size fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

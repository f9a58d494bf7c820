"""Waiting for what another thread or process does in its own time."""

import time

import psutil


def wait_until(condition, seconds=20, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


def has_ended(pid):
    """Whether a process has ended, counting a zombie, which an orphan stays in many containers."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

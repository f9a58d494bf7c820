import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from formwork.grammar.backends import workers as worker
from formwork.grammar.errors import ConstraintRefused


@pytest.fixture(scope="module")
def workers():
    workers = worker.Workers()
    yield workers
    workers.close()


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ((os.abort,), "memory or stack"),
        ((bytearray, 2 * worker.MEMORY_BYTES), "memory or stack"),
        ((signal.raise_signal, signal.SIGPROF), "seconds"),
        ((time.sleep, 60), "seconds"),
    ],
    ids=["crash", "memory", "processor time", "hang"],
)
def test_a_job_past_a_limit_is_refused_and_the_next_one_runs(workers, monkeypatch, job, words):
    with monkeypatch.context() as patch, pytest.raises(ConstraintRefused, match=words):
        if job[0] is time.sleep:
            patch.setattr(worker, "WALL_SECONDS", 2)
        workers.call(*job)
    assert workers.call(abs, -1) == 1


def test_a_job_runs_elsewhere_under_a_timer_and_its_errors_come_back(workers):
    assert workers.call(os.getpid) != os.getpid()
    assert 0 < workers.call(signal.getitimer, signal.ITIMER_PROF)[0] < worker.CPU_SECONDS + 1
    with pytest.raises(ValueError, match="invalid literal"):
        workers.call(int, "x")


def test_a_small_job_does_not_wait_for_large_ones(workers, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    waiting = f"open({str(gate)!r}).read() #" + " " * 200_000
    with ThreadPoolExecutor(5) as threads:
        large = threads.submit(workers.call, eval, waiting)
        with gate.open("w"):
            queued = [threads.submit(workers.call, len, waiting) for _ in range(3)]
            assert threads.submit(workers.call, abs, -1).result(timeout=60) == 1
            assert not any(job.done() for job in [large, *queued])

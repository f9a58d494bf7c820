import asyncio
import math
import re
import subprocess
import sys
import venv
from contextlib import suppress
from functools import partial
from importlib.metadata import distribution

import pytest

from benchmarks.gpu import parts, stages
from benchmarks.gpu.figures import Figure, Report
from benchmarks.gpu.kit import WITH_TORCH, needed_packages, with_dependencies
from benchmarks.gpu.steps import busy_share, seconds_a_step
from benchmarks.gpu.workload import FULL, TINY, RandomCheckpoint, count_valid
from formwork.engine.options import EngineOptions
from tests import stand_in
from tests.waiting import has_ended, wait_until


def test_overlapping_work_counts_once_and_only_the_middle_of_a_run_counts():
    assert busy_share([(0, 1), (20, 40), (30, 35), (38, 45), (70, 100)]) == pytest.approx(0.5)


def test_a_step_is_timed_only_while_all_sequences_generate():
    assert seconds_a_step([[0, 2, 4, 6], [2, 4, 6, 8]]) == 2
    assert math.isnan(seconds_a_step([[0, 1], [2, 3]]))


@pytest.mark.parametrize(("value", "missed"), [(2, False), (1.9, True), (math.nan, True)])
def test_a_floor_is_met_only_by_a_measurement(value, missed):
    assert Figure("speed-up", value, "", at_least=2).missed == missed
    assert Figure("ratio", 4 - value, "", at_most=2).missed == missed


def test_only_whole_valid_documents_count():
    assert count_valid(TINY, ['{"needs_refund":true}', '{"needs_refund":tr', '{"needs_refund":1}']) == 1


def test_a_step_reads_every_weight_but_the_table_and_each_sequences_kv_and_state():
    # The published model has 8,030,261,248 weights, and 128 KiB of KV a token.
    dense, weights = RandomCheckpoint(FULL, FULL.large), 8_030_261_248 - 128_256 * 4096
    assert dense.step_bytes(2, 5, EngineOptions()) == 2 * weights + 10 * 128 * 1024
    assert dense.step_bytes(0, 0, EngineOptions(quantize="int4")) == weights / 2
    # 8 layers keep 4 KiB a token, and 24 keep a state of 2 MiB.
    hybrid = partial(RandomCheckpoint(FULL, FULL.hybrid).step_bytes, options=EngineOptions())
    assert hybrid(1, 10) - hybrid(0, 10) == 10 * 8 * 4096 + 24 * 2**21


def test_a_missed_floor_is_told_apart_from_a_fault_and_a_fault_costs_one_measurement(tmp_path, capsys):
    report = Report(tmp_path / "figures.jsonl", "fp8")
    report.add(Figure("rate", math.nan))
    assert report.conclude() == 0
    report.add(Figure("speed-up", 1.2, at_least=1.4))
    assert report.conclude() == 3

    async def measure(value):
        yield Figure("share", 1 / value)

    asyncio.run(parts._collect(report, measure(0), measure(4)))
    assert report.value("fp8", "share") == 0.25 and math.isnan(report.value("bf16", "share"))
    capsys.readouterr()
    assert report.conclude() == 1
    summary = r"Faults: 1\s+fp8: ZeroDivisionError.*\s+Missed floors: 1\s+fp8: speed-up"
    assert re.search(summary, capsys.readouterr().out)


def test_the_stages_run_every_part():
    assert [*stages.STAGES["bench"], *stages.STAGES["serve"]] == list(parts.PARTS)


@pytest.mark.parametrize(("status", "fault"), [(0, None), (3, "it ended with status 3")])
def test_a_part_keeps_its_log(tmp_path, status, fault):
    command = ["sh", "-c", f"echo one; echo two >&2; exit {status}"]
    assert stages.run_part(command, tmp_path / "log", 200) == fault
    assert (tmp_path / "log").read_text() == "one\ntwo\n"


# A shell's background job ignores an interrupt.
SLEEPER = ["sh", "-c", "sleep 600 & echo $!; wait"]


def sleeper(log):
    wait_until(lambda: log.exists() and log.read_text())
    return int(log.read_text())


def test_a_part_that_runs_out_of_time_is_ended_with_all_that_it_started(tmp_path):
    log = tmp_path / "log"
    assert "ran out" in stages.run_part(SLEEPER, log, stages.GRACE_SECONDS + 2)
    wait_until(partial(has_ended, sleeper(log)))


def test_a_part_does_not_outlive_a_run_that_is_killed(tmp_path):
    log = tmp_path / "log"
    program = f"from benchmarks.gpu.stages import *; run_part({SLEEPER}, Path({str(log)!r}), 600)"
    with subprocess.Popen([sys.executable, "-c", program], cwd=stages.ROOT) as run:
        try:
            started = sleeper(log)
        finally:
            run.kill()
    wait_until(partial(has_ended, started))


def test_the_kit_holds_what_dependencies_need_but_not_what_comes_with_torch():
    packages = needed_packages()
    assert {"transformers", "apache-tvm-ffi", "httptools", "pluggy"} <= packages
    assert not {"torch", "triton", "sympy", "colorama"} & packages


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_part_runs_on_the_stand_in_with_only_the_kits_packages(tmp_path):
    for name in needed_packages() | with_dependencies(WITH_TORCH, set()):
        package = distribution(name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):
                (tmp_path / entry).symlink_to(package.locate_file(entry))
    # An empty virtual environment, since the server's own processes must not see this one either.
    venv.create(empty := tmp_path / "empty")
    variables = stand_in.environment()
    variables["PYTHONPATH"] += f":{stages.ROOT / 'src'}:{tmp_path}"
    report = Report(tmp_path / "figures.jsonl")
    command = [
        empty / "bin/python",
        "-m",
        "benchmarks.gpu",
        "--tiny",
        f"--report={report.path}",
        *parts.PARTS,
    ]
    subprocess.run(command, cwd=stages.ROOT, env=variables, check=True)
    assert report.conclude() != 1
    collect = [empty / "bin/python", *stages.arguments_of("tests", report.path, tiny=True), "--collect-only"]
    subprocess.run(collect, cwd=stages.ROOT, env=variables | stages.ENVIRONMENT, check=True)
    assert {part for part, figure in report.figures() if figure.value > 0} == set(parts.PARTS)
    assert report.value("fp8", "speed-up over bf16: prompt tokens a second, prompts of 3") > 0

import math

import pytest
import torch

from benchmarks.gpu import stages
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.kit import needed_packages
from benchmarks.gpu.steps import busy_share, seconds_a_step
from benchmarks.gpu.workload import FULL, TINY, RandomCheckpoint, count_valid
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
    assert count_valid(TINY, ['{"priority":"low"}', '{"priority":"lo', '{"priority":1}']) == 1


def test_a_step_reads_every_weight_but_the_table_and_each_tokens_kv():
    checkpoint = RandomCheckpoint(FULL, "Llama 3.1 8B", torch.device("cpu"))
    # The published model has 8,030,261,248 weights, and 128 KiB of KV a token.
    assert checkpoint.step_bytes(10) == 2 * (8_030_261_248 - 128_256 * 4096) + 10 * 128 * 1024


@pytest.mark.parametrize(("status", "verdict"), [(0, "passed"), (3, "FAILED")])
def test_a_stage_keeps_its_log(tmp_path, status, verdict):
    command = ["sh", "-c", f"echo one; echo two >&2; exit {status}"]
    assert stages.run_stage(command, tmp_path / "log") == verdict
    assert (tmp_path / "log").read_text() == "one\ntwo\n"


def test_a_stage_that_runs_out_of_time_is_ended_with_all_that_it_started(tmp_path):
    # A shell's background job ignores the interrupt.
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    assert stages.run_stage(command, tmp_path / "log", stages.GRACE_SECONDS + 0.5) == "RAN OUT OF TIME"
    # A killed process takes a moment to end.
    wait_until(lambda: has_ended(int((tmp_path / "log").read_text())))


def test_the_kit_holds_what_dependencies_need_but_not_what_comes_with_torch():
    packages = needed_packages()
    assert {"transformers", "apache-tvm-ffi", "httptools", "pluggy"} <= packages
    assert not {"torch", "triton", "sympy", "colorama"} & packages

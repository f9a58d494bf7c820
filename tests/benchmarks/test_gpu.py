import math

import pytest

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.serving import busy_share, seconds_a_step
from benchmarks.gpu.workload import TINY, count_valid


def test_overlapping_work_counts_once_and_only_the_middle_of_a_run_counts():
    assert busy_share([(0, 1), (20, 40), (30, 35), (38, 45), (70, 100)]) == pytest.approx(0.5)


def test_a_step_is_timed_only_while_all_sequences_generate():
    assert seconds_a_step([[0, 2, 4, 6], [2, 4, 6, 8]], steps=4) == 2
    assert math.isnan(seconds_a_step([[0, 1], [2, 3]], steps=2))


@pytest.mark.parametrize(("value", "missed"), [(2, False), (1.9, True), (math.nan, True)])
def test_a_floor_is_met_only_by_a_measurement(value, missed):
    assert Figure("speed-up", value, "", at_least=2).missed == missed
    assert Figure("ratio", 4 - value, "", at_most=2).missed == missed


def test_only_whole_valid_documents_count():
    assert count_valid(TINY, ['{"priority":"low"}', '{"priority":"lo', '{"priority":1}']) == 1

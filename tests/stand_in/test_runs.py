"""Runs what needs a card on the stand-in, which takes a process of its own."""

import ast
import subprocess
import sys

import pytest

from tests.stand_in import GPU_TESTS, ROOT, environment
from tests.stand_in.unreached import cuda_only


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("marks", ["gpu and not slow", pytest.param("gpu and slow", marks=pytest.mark.slow)])
def test_the_gpu_tests_pass(marks):
    flags = ["-q", "--tb=short", "-pno:cacheprovider", "-ppytest_asyncio.plugin", "-ppytest_timeout"]
    command = [sys.executable, "-m", "pytest", *flags, "-m", marks, *GPU_TESTS]
    variables = environment() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_which_statements_only_a_card_runs():
    source = """def run(device):
        everywhere()
        torch.cuda.synchronize()  # card
        if device.type == "cuda":
            with lock:  # card
                launch()  # card
        else:
            compute()
        if device.type == "cpu":
            return "cuda is absent"
        wait()  # card
    """
    marked = [number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# card")]
    assert list(cuda_only(ast.parse(source).body)) == marked

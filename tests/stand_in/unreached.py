"""`python -m tests.stand_in.unreached` lists the CUDA-only statements that CI's GPU tests never run.

A statement is CUDA-only if it is in a module that only a card uses, names CUDA or NCCL, or lies in a branch
that is taken only off the CPU. The bodies of Triton's kernels are left out: tracing the interpreter would
double its time.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import coverage

from tests.stand_in import GPU_TESTS, ROOT, environment

CARD_MODULES = re.compile(r"engine/(gpu/|sampling/(batched|device|fused|warm_up))")
NAMES_CUDA = re.compile("cuda|nccl", re.IGNORECASE)
OFF_THE_CPU = re.compile(r"(?<!not )\S*is_cuda|== 'cuda'|!= 'cpu'|not on_cpu")
ON_THE_CPU = re.compile(r"^(\S+ == 'cpu'|\S+ != 'cuda'|on_cpu|not \S+is_cuda)$")
ON_THE_HOST = ("test_build.py", "test_layout.py", "test_launches.py")
"""Tests of the GPU path that need no card."""


def cuda_only(body, is_inside=False):
    """Returns the first line of each CUDA-only statement in a block."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if not any("triton.jit" in ast.unparse(each) for each in node.decorator_list):
                yield from cuda_only(node.body, is_inside or bool(NAMES_CUDA.search(node.name)))
        elif isinstance(node, ast.If):
            test = ast.unparse(node.test)
            on_cpu = bool(ON_THE_CPU.match(test))
            yield from [node.lineno] * is_inside
            yield from cuda_only(node.body, not on_cpu and (is_inside or bool(OFF_THE_CPU.search(test))))
            yield from cuda_only(node.orelse, is_inside or on_cpu)
            is_inside |= on_cpu and isinstance(node.body[-1], ast.Return)
        elif hasattr(node, "body") or isinstance(node, ast.Match):
            yield from [node.lineno] * is_inside
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for block in ("body", "orelse", "finalbody"):
                    yield from cuda_only(getattr(owner, block, ()), is_inside)
        elif not isinstance(node, ast.Import | ast.ImportFrom) and (is_inside or _calls_cuda(node)):
            yield node.lineno


def _calls_cuda(node):
    names = (getattr(each, "attr", getattr(each, "id", "")) for each in ast.walk(node))
    return any(map(NAMES_CUDA.search, names))


def measure(folder):
    """Runs the tests, and returns whether they passed. Each Python process leaves its data in the folder."""
    settings = folder / "coveragerc"
    places = f"data_file = {folder / '.coverage'}\ninclude = {ROOT / 'engine'}/*"
    settings.write_text(f"[run]\n{places}\nparallel = true\nsigterm = true\npatch = _exit\n")
    pytest, measured = [sys.executable, "-m", "pytest", "-q"], {"COVERAGE_PROCESS_START": str(settings)}
    runs = [
        ([*pytest, "-m", "gpu", "--timeout=1800", *GPU_TESTS], environment()),
        ([*pytest, "-m", "not gpu", *(f"tests/engine/gpu/{name}" for name in ON_THE_HOST)], os.environ),
    ]
    statuses = [subprocess.call(command, cwd=ROOT, env={**base, **measured}) for command, base in runs]
    return not any(statuses)


def report(folder):
    data = coverage.Coverage(data_file=folder / ".coverage", config_file=False)
    data.combine(keep=True)
    total = missed = 0
    for path in sorted((ROOT / "engine").rglob("*.py")):
        name, source = str(path.relative_to(ROOT)), path.read_text()
        _, statements, _, missing, _ = data.analysis2(str(path))
        lines = set(cuda_only(ast.parse(source).body, bool(CARD_MODULES.match(name)))) & set(statements)
        total += len(lines)
        for line in sorted(lines.intersection(missing)):
            missed += 1
            print(f"{name}:{line}: {source.splitlines()[line - 1].strip()}")
    print(f"{total - missed} of {total} CUDA-only statements ran ({1 - missed / total:.1%}).")


def main():
    parser = argparse.ArgumentParser("python -m tests.stand_in.unreached", description=__doc__)
    parser.add_argument("--data", type=Path, help="report on this folder of coverage data, and run nothing")
    if kept := parser.parse_args().data:
        return report(kept)
    with TemporaryDirectory() as folder:
        passed = measure(Path(folder))
        report(Path(folder))
    sys.exit(None if passed else "Some tests failed.")


if __name__ == "__main__":
    main()

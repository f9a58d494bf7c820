"""Runs the checks of a card: each in a process of its own, with a time limit and a log."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGES = ("tests", "bench", "serve")
STAGE_SECONDS = 480
GRACE_SECONDS = 15
"""Before the limit a stage is interrupted, so that it can still say what it has found."""
TESTS = ("tests/engine/sampling", "tests/engine/gpu", "tests/engine/parallel")
# A machine's other plugins may be written for another pytest.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
REHEARSAL = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
DESCRIBE = """
import platform, sys, torch, triton
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(", ".join(names) or "No GPU", end="; ")
print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}")
sys.exit(not names)
"""


def arguments_of(stage: str, tiny: bool) -> list[str]:
    if stage != "tests":
        return ["-m", "benchmarks.gpu" if stage == "bench" else "benchmarks.gpu.server", *["--tiny"] * tiny]
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    if find_spec("xdist"):  # Most of the time goes to compiling kernels, on one core each.
        plugins += ["-p", "xdist.plugin", "-n", str(max(1, min(8, (os.cpu_count() or 1) // 2)))]
    return [
        "-m",
        "pytest",
        *plugins,
        "-q",
        "-ra",
        "--tb=short",
        "-m",
        "interpreted" if tiny else "gpu",
        *TESTS,
    ]


def run_stage(command: list[str], log: Path, seconds: float = STAGE_SECONDS) -> str:
    """Copies its output to ours and to the log. Returns the verdict."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    copier = threading.Thread(target=_copy_output, args=(process, log), daemon=True)
    copier.start()
    try:
        return "FAILED" if process.wait(seconds - GRACE_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 2)
        return "RAN OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        copier.join(1)


def _copy_output(process: subprocess.Popen[bytes], log: Path) -> None:
    assert process.stdout
    with log.open("ab", buffering=0) as file:
        while data := os.read(process.stdout.fileno(), 1 << 16):
            file.write(data)
            sys.stdout.buffer.write(data)
            sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the GPU path on this machine's card.")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; by default, all")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-logs", help="the folder for STAGE.log")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, under Triton's interpreter")
    options = parser.parse_intermixed_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}: choose from {', '.join(STAGES)}")

    os.environ.update(ENVIRONMENT | (REHEARSAL if options.tiny else {}))
    machine = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    print(machine.stdout, end="", flush=True)
    if machine.returncode and not options.tiny:  # Or every test would be skipped, and so pass.
        sys.exit("This needs a GPU that torch can use. --tiny rehearses on the CPU.")

    options.logs.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for stage in options.stages or STAGES:
        log, started = options.logs / f"{stage}.log", time.monotonic()
        log.write_text(machine.stdout)
        verdict = run_stage([sys.executable, *arguments_of(stage, options.tiny)], log)
        verdicts[f"{stage}: {verdict} after {time.monotonic() - started:.0f} s, see {log}"] = verdict
    print("", *verdicts, sep="\n")
    sys.exit(any(verdict != "passed" for verdict in verdicts.values()))


if __name__ == "__main__":
    main()

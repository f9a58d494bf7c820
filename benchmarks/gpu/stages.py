"""Runs the GPU tests and benchmarks in parts, each with its own process and time limit.

So a CUDA error, which lasts as long as its process, or a hang costs only that part.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.figures import Report
from tests import stand_in

ROOT = Path(__file__).parents[2]
STAGES = {
    "bench": ("bf16", "fp8", "int4", "hybrid", "fp8-kv", "sampling", "small", "baseline"),
    "serve": ("server",),
    "tests": ("tests",),
}
"""The parts of each stage of the GPU checks. The most telling come first."""
PART_SECONDS = {"bench": 300, "serve": 480, "tests": 540}
GRACE_SECONDS = 15
"""How long before its time limit a benchmark process is interrupted, so that it can still report."""
# A machine's other plugins may be written for another pytest.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
DESCRIBE = """
import platform, sys, torch, triton
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(", ".join(names) or "No GPU", end="; ")
print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}")
sys.exit(not names)
"""
GUARD = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
"""Runs a command, and kills its process group once the pipe on stdin closes, however its writer ends."""


def arguments_of(part: str, report: Path, tiny: bool) -> list[str]:
    if part != "tests":
        return ["-m", "benchmarks.gpu", part, f"--report={report}", *["--tiny"] * tiny]
    plugins = ("pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin", "no:cacheprovider")
    # Most of the time goes to compiling kernels, on one core each.
    workers = 0 if tiny else min(8, (os.cpu_count() or 1) // 2)
    flags = [*(f"-p{name}" for name in plugins), f"-n{workers}", "-q", "-ra", "--tb=short"]
    return ["-m", "pytest", *flags, "-m", "gpu", *stand_in.GPU_TESTS]


def run_part(command: list[str], log: Path, seconds: float) -> str | None:
    """Runs one benchmark command, copying its output to ours and the log. Returns its fault, if any."""
    process = subprocess.Popen(
        ["sh", "-c", GUARD, "sh", *command],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    copier = threading.Thread(target=_copy_output, args=(process, log), daemon=True)
    copier.start()
    try:
        return f"it ended with status {status}" if (status := process.wait(seconds - GRACE_SECONDS)) else None
    except subprocess.TimeoutExpired:
        return f"it ran out of its {seconds:.0f} seconds"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS - 2)
        assert process.stdin
        process.stdin.close()
        process.wait()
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
    names = {**STAGES, **{part: (part,) for parts in STAGES.values() for part in parts}}
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(names)}; by default, all")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/gpu-logs", help="the folder for results")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the stand-in for a card")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no stage or part {unknown[0]!r}: choose from {', '.join(names)}")

    os.environ.update((stand_in.environment() if options.tiny else {}) | ENVIRONMENT)
    machine = subprocess.run([sys.executable, "-c", DESCRIBE], stdout=subprocess.PIPE, text=True)
    print(machine.stdout, end="", flush=True)
    if machine.returncode:  # Or every test would be skipped, and so pass.
        sys.exit("This needs a GPU that torch can use. --tiny rehearses without one.")

    logs = options.logs.absolute()
    logs.mkdir(parents=True, exist_ok=True)
    (path := logs / "figures.jsonl").write_text("")
    stage_of = {part: stage for stage, parts in STAGES.items() for part in parts}
    chosen = [part for name in options.names or STAGES for part in names[name]]
    for stage in {stage_of[part] for part in chosen}:
        (logs / f"{stage}.log").write_text(machine.stdout)
    for part in chosen:
        stage, started = stage_of[part], time.monotonic()
        command = [sys.executable, *arguments_of(part, path, options.tiny)]
        seconds = PART_SECONDS[stage] * (10 if options.tiny else 1)
        if fault := run_part(command, logs / f"{stage}.log", seconds):
            Report(path, part).add_fault(f"{fault}, see {stage}.log")
        print(f"{part} took {time.monotonic() - started:.0f} s", flush=True)
    status = Report(path).conclude()
    print(f"\nThe logs and figures are in {logs}.")
    if options.tiny:
        print("On the stand-in the figures say nothing of a GPU, so only faults count.")
    sys.exit(status == 1 if options.tiny else status)


if __name__ == "__main__":
    main()

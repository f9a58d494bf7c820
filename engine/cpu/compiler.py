"""Compiles C for this machine, and caches the result."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from formwork.caching import cache_folder
from formwork.engine.errors import NotFusable

T = TypeVar("T")

KERNELS = Path(__file__).with_name("kernels")
# By `platform.machine()`. Arm's compilers take a CPU's name in -mcpu. On a Mac, "native" can give fewer
# features than the CPU has, and the kernels use none that the M1 lacks.
CPU_FLAGS = {"aarch64": "-mcpu=native", "arm64": "-mcpu=apple-m1"}
NATIVE = CPU_FLAGS.get(platform.machine(), "-march=native")
# Only the multiply-adds that the source names are fused, so that every tile size rounds alike.
# -fopenmp-simd honours `omp simd`, and needs no OpenMP library.
FLAGS = ["-O3", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-fPIC", f"-I{KERNELS}"]


def load_compiled(sources: Sequence[Path], flags: Sequence[str], load: Callable[[str], T]) -> T:
    """Links the sources into a shared library, and calls `load` with its path."""
    command = _command()
    try:
        return load(str(_link(command, sources, flags, cache_folder())))
    except OSError:
        # The cache may be read-only. The kernels are then compiled at every start.
        try:
            with tempfile.TemporaryDirectory() as folder:
                return load(str(_link(command, sources, flags, Path(folder))))
        except OSError as error:
            raise NotFusable(f"the compiled kernels can't be loaded ({error})") from error


def describe_target() -> bytes:
    """Identifies the C compiler and the CPU, by the compiler's command and its predefined macros."""
    return repr(_command()).encode() + _run([*_command(), "-dM", "-E", "-x", "c", os.devnull])


def _command() -> list[str]:
    return [*shlex.split(os.environ.get("CC") or "cc"), NATIVE, *FLAGS]


def _link(command: list[str], sources: Sequence[Path], flags: Sequence[str], cache: Path) -> Path:
    machine = describe_target()

    def compile_unit(source: Path) -> str:
        """Compiles one C file. It is cached by its preprocessed text, so an unread flag costs nothing."""
        unit = [*command, *flags, str(source)]
        name = f"{source.stem}-{_digest(machine, _run([*unit, '-E', '-P']))}.o"
        return str(_build(cache / name, [*unit, "-c"]))

    texts = [path.read_bytes() for path in [*sources, *sorted(KERNELS.glob("*.h"))]]
    library = cache / f"{sources[0].stem}-{_digest(machine, repr(flags).encode(), *texts)}.so"
    if not _is_whole(library):
        with ThreadPoolExecutor() as pool:
            _build(library, [*command, "-shared", *pool.map(compile_unit, sources), "-lm"])
    return library


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _build(path: Path, command: list[str]) -> Path:
    if not _is_whole(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Replicas may start together, and none may read a half-written file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            _run([*command, "-o", str(draft)])
            _checksum_file(draft).write_text(_digest(draft.read_bytes()))
            draft.replace(path)
            _checksum_file(draft).replace(_checksum_file(path))
    return path


def _is_whole(path: Path) -> bool:
    """Whether a cached compiled file matches its checksum. Loading a truncated library kills the process."""
    try:
        return _checksum_file(path).read_bytes() == _digest(path.read_bytes()).encode()
    except FileNotFoundError:
        return False


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError as error:
        raise NotFusable(f"there is no C compiler ({command[0]}); install gcc or clang") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        # On a Mac with no developer tools, `cc` says so in a note.
        causes = [line for line in lines if "error" in line] or lines or [f"exit status {error.returncode}"]
        raise NotFusable(f"{command[0]} can't compile the kernels ({causes[0]})") from error

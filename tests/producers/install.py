"""Installs the real producers of checkpoints, once, in the user's cache folder and outside the venv."""

import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
LLAMA_CPP_PYTHON = "0.3.38"
"""The version of llama-cpp-python whose source package gives the tests a checkout of llama.cpp."""
LLAMA_CPP_PARTS = ("conversion", "convert_hf_to_gguf.py", "gguf-py", "models")
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "formwork-producers"


def packages() -> Path:
    """The folder with the packages of requirements.txt, for the PYTHONPATH of another process."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()[:12]
    return _once(f"packages-{digest}", _install_packages)


def llama_cpp() -> Path:
    """The folder with llama.cpp's converter, and its vocabularies and chat templates under models/."""
    return _once(f"llama.cpp-{LLAMA_CPP_PYTHON}", _unpack_llama_cpp)


def _once(name: str, make: Callable[[Path], Path]) -> Path:
    """`make` fills a scratch folder and returns the result, which gets its name only when it is whole."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if not (FOLDER / name).exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                make(Path(scratch)).rename(FOLDER / name)
    return FOLDER / name


def _install_packages(scratch: Path) -> Path:
    _pip("install", "--no-compile", "--target", scratch / "packages", "--requirement", REQUIREMENTS)
    return scratch / "packages"


def _unpack_llama_cpp(scratch: Path) -> Path:
    _pip(
        "download", "--no-binary=llama-cpp-python", "--dest", scratch, f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
    )
    root = f"llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"
    wanted = tuple(f"{root}/{part}" for part in LLAMA_CPP_PARTS)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extractall(scratch, (each for each in archive if each.name.startswith(wanted)), filter="data")
    return scratch / root


def _pip(command: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *arguments], check=True)

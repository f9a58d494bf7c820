"""Packs the GPU checks for a machine with Python 3.12, torch 2.11 and no network: `make gpu-kit`."""

import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Iterable
from importlib.metadata import requires
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
KIT = ROOT / ".gpu-kit"
MOST_BYTES = 56 * 2**20
PYTHON = "3.12"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(5, 32))]

TEST_TOOLS = ["coverage", "hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
WITH_TORCH = {"torch", "triton", "numpy", "filelock", "fsspec", "jinja2"}
UNUSED = {
    # They read documents and examples.
    *("bm25s", "lxml", "mammoth", "openpyxl", "pypdfium2"),
    *("python-calamine", "python-oxmsg", "python-pptx", "selectolax"),
    "scipy",  # It fits confidences.
    *("hf-xet", "requests", "watchfiles", "websockets"),  # For downloads, reloading and WebSockets.
}
"""The dependencies that the GPU checks don't import, and that the kit leaves out."""


def needed_packages() -> set[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return with_dependencies(project["dependencies"] + TEST_TOOLS, WITH_TORCH | UNUSED)


def with_dependencies(requirements: Iterable[str], left_out: set[str]) -> set[str]:
    """Returns the names of some packages and all that they need, by the metadata installed here."""
    found: set[str] = set()

    def add(lines: Iterable[str], extras: Iterable[str]) -> None:
        targets = [
            {"python_version": PYTHON, "sys_platform": "linux", "extra": extra} for extra in ("", *extras)
        ]
        for needed in map(Requirement, lines):
            name = canonicalize_name(needed.name)
            applies = needed.marker is None or any(map(needed.marker.evaluate, targets))
            if applies and name not in found | left_out:
                found.add(name)
                add(requires(name) or (), needed.extras)

    add(requirements, ())
    return found


def download_wheels(folder: Path) -> list[Path]:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    target = [f"--python-version={PYTHON}", *(f"--platform={platform}" for platform in PLATFORMS)]
    places = [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={folder}"]
    subprocess.run([*download, *target, *places, *sorted(needed_packages())], check=True)
    return sorted(folder.glob("*.whl"))


def repack(wheels: list[Path], archive: Path) -> None:
    """Repacks wheels as one compressed stream, which is a third smaller than the wheels."""
    with tarfile.open(archive, "w:xz", preset=3) as packed:
        for path in wheels:
            with zipfile.ZipFile(path) as wheel:
                for file in (file for file in wheel.infolist() if not file.is_dir()):
                    entry = tarfile.TarInfo(file.filename)
                    entry.size = file.file_size
                    packed.addfile(entry, wheel.open(file))


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    with TemporaryDirectory() as folder:
        repack(wheels := download_wheels(Path(folder)), KIT / "packages.tar.xz")
    shutil.copy(Path(__file__).with_name("run.sh"), KIT / "run")
    size = sum(file.stat().st_size for file in KIT.iterdir())
    print(f"{KIT} holds {len(wheels)} packages in {size / 2**20:.1f} MiB.")
    if size > MOST_BYTES:
        sys.exit(f"That is over its limit of {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()

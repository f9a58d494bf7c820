"""The wheel and the sdist, installed outside the checkout over this environment's dependencies."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.model import MODEL

ROOT = Path(__file__).parents[2]

LIGHT_SCRIPT = """
import sys, formwork
formwork.LLM, formwork.AsyncLLM, formwork.Quote
assert not {"torch", "transformers"} & sys.modules.keys()
print(formwork.__file__, formwork.__version__)
"""
# It has no __main__ guard, and ends without closing its last model.
MODEL_SCRIPT = f"""
import atexit, gc, logging, signal, threading
atexit.register(lambda: print(*(each.name for each in threading.enumerate() if "formwork" in each.name)))
from typing import Literal
from pydantic import BaseModel

def state():
    signals = [signal.getsignal(number) for number in signal.valid_signals()]
    return signals, logging.root.level, logging.root.handlers[:], gc.get_freeze_count(), gc.get_threshold()

class Answer(BaseModel):
    city: Literal["Paris"]

before = state()
import formwork
llm = formwork.LLM({MODEL!r}, kv_cache_tokens=1024)
print(llm.chat("Where?", response_format=Answer, temperature=0).choices[0].message.parsed.city)
print(llm.chat("Where?", structured_outputs={{"grammar": 'root ::= "Rome"'}}).choices[0].message.content)
assert state() == before and gc.isenabled()
"""


def run(*command, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The built wheel and sdist, by their kind."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--directory", folder, cwd=ROOT)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def installed(built, tmp_path_factory):
    """The folder in which each kind is installed."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in built}
    for kind, folder in folders.items():
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", *offline, "--target", folder, built[kind], cwd=folder)
    return folders


@pytest.fixture
def project(tmp_path):
    """A user's folder, whose files have the names of our subpackages."""
    for name in ("server", "engine", "grammar"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    return tmp_path


def test_both_hold_the_whole_of_formwork_and_nothing_else(built, installed):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"formwork"}
    with tarfile.open(built["sdist"]) as sdist:
        assert {"/".join(name.split("/")[1:3]) for name in sdist.getnames() if name.count("/") > 1} == {
            "src/formwork"
        }

    source = {
        f"{package}/{name}": data
        for package in ("server", "engine", "grammar")
        for name, data in files_in(ROOT / package).items()
        if "__pycache__" not in name
    }
    from_wheel, from_sdist = (files_in(folder / "formwork") for folder in installed.values())
    assert from_wheel == from_sdist
    assert [name for name, data in source.items() if from_wheel.get(name) != data] == []
    assert "py.typed" in from_wheel


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
def test_the_command_and_a_script_run(installed, project, kind):
    folder = installed[kind]
    (project / "script.py").write_text(LIGHT_SCRIPT)
    (project / "schema.json").write_text('{"type": "integer"}')
    command = folder / "bin" / "formwork"

    file, version = run(sys.executable, "script.py", cwd=project, path=folder).split()
    assert Path(file).is_relative_to(folder)
    assert run(command, "--version", cwd=project, path=folder) == f"formwork {version}"
    assert run(command, "check", "schema.json", cwd=project, path=folder) == "schema.json: accepted"


def test_a_script_runs_a_model_and_leaves_its_process_as_it_was(installed, project):
    """One install is enough, since the two have the same files."""
    (project / "script.py").write_text(MODEL_SCRIPT)
    assert run(sys.executable, "script.py", cwd=project, path=installed["sdist"]).split() == ["Paris", "Rome"]


def test_a_checkout_that_is_not_installed_has_a_version(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "src", symlinks=True, ignore=shutil.ignore_patterns("*.*-info"))
    code = "import formwork; print(formwork.__version__)"
    assert run(sys.executable, "-S", "-c", code, cwd=tmp_path, path=tmp_path / "src") == "0+unknown"


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
def test_a_checkout_without_symbolic_links_does_not_build(tmp_path, kind):
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    package = shutil.copytree(ROOT / "src" / "formwork", tmp_path / "src" / "formwork", symlinks=True)
    for link in [path for path in package.iterdir() if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "core.symlinks=true" in done.stderr


def test_on_windows_the_command_says_to_use_wsl():
    code = "import sys; sys.modules['fcntl'] = None; from formwork.__main__ import main; "
    command = [sys.executable, "-c", code + "sys.platform = 'win32'; main()"]
    done = subprocess.run(command, cwd=ROOT / "src", capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "WSL" in done.stderr

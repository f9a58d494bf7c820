import ctypes
import os
from pathlib import Path

import pytest

from formwork.engine.cpu.compiler import load_compiled


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "answer.c").write_text("int base(void); int answer(void) { return base() + EXTRA; }")
    (tmp_path / "base.c").write_text("int base(void) { return 1; }")
    return [tmp_path / "answer.c", tmp_path / "base.c"]


def answer(sources, extra):
    return load_compiled(sources, [f"-DEXTRA={extra}"], ctypes.CDLL).answer()


def test_a_unit_is_compiled_again_only_if_its_text_or_a_flag_that_it_reads_changes(
    monkeypatch, tmp_path, sources
):
    def built(pattern):
        return {path: path.stat().st_ino for path in (tmp_path / "formwork").glob(pattern)}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert answer(sources, 0) == 1
    first, base = built("*"), built("base-*.o")
    assert answer(sources, 0) == 1
    assert built("*") == first
    assert answer(sources, 1) == 2
    assert built("base-*.o") == base and len(base) == 1
    sources[1].write_text("int base(void) { return 5; }")
    assert answer(sources, 1) == 6


def test_a_cache_that_cannot_be_written(monkeypatch, sources):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources[0]))
    assert answer(sources, 0) == 1


@pytest.mark.parametrize("patterns", [["*.so"], ["*.so", "*.o"], ["*"]])
def test_files_that_were_cut_short_are_built_again(monkeypatch, tmp_path, sources, patterns):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = load_compiled(sources, ["-DEXTRA=1"], Path)
    whole = library.read_bytes()
    for pattern in patterns:
        for path in library.parent.glob(pattern):
            os.truncate(path, path.stat().st_size // 2)
    assert load_compiled(sources, ["-DEXTRA=1"], Path).read_bytes() == whole
    assert answer(sources, 1) == 2

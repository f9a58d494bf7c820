"""Starts a function in a new Python process. multiprocessing would run the caller's script again."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def start_process(
    function: Callable[..., object], *arguments: int, **options: Any
) -> subprocess.Popen[bytes]:
    """Runs a module-level function in a new Python process. `options` go to `Popen`."""
    # The empty entry is the current folder, which may have a formwork.py of its own by now.
    path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    path.append(str(Path(__file__).parents[2]))
    name = function.__name__
    call = f"from {function.__module__} import {name}; {name}(*{arguments})"
    program = f"import sys; sys.path[:] = {path!r}; {call}"
    # In a session of its own, it does not get the terminal's Ctrl-C, so requests can still drain.
    return subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **options)

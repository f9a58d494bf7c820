"""Remembers which weights have passed the start-up check, and under which code."""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from formwork.engine.cpu.compiler import describe_target
from formwork.engine.folders import cache_folder
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import Checkpoint

ENGINE = Path(__file__).parents[1]
PACKAGES = ("cache", "cpu", "families", "models", "weights")
"""The engine's packages that have a part in either side of the check."""
LIBRARIES = ("cffi", "gguf", "numpy", "torch", "transformers")


class Receipt:
    """An empty file, named by a digest of all that the outcome of the check depends on."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        # The config is the one in use, which --max-context may have changed.
        model = checkpoint.fingerprint, checkpoint.config.to_json_string(), options.dtype, options.quantize
        digest = hashlib.sha256(repr((model, [*map(version, LIBRARIES)], describe_target())).encode())
        for package in PACKAGES:
            for source in sorted((ENGINE / package).rglob("*")):
                if source.suffix in (".py", ".c", ".h"):
                    digest.update(source.read_bytes())
        self._path = cache_folder() / "checked" / digest.hexdigest()[:32]

    def exists(self) -> bool:
        return self._path.exists()

    def write(self) -> None:
        """Records that the start-up check has passed.

        Where the cache can't be written, every start runs the check.
        """
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()

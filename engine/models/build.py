"""The former place of `build_runner`."""

from formwork.engine.loading import build_runner

__all__ = ["build_runner"]

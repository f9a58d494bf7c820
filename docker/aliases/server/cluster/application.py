"""The import path that the first release's rayservice.yaml names. It exists only inside the image."""

from formwork.server.cluster.application import build

__all__ = ["build"]

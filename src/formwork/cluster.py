"""The application for a Ray Serve config file: its `import_path` is `formwork.cluster:build`."""

from formwork.server.cluster.application import build

__all__ = ["build"]

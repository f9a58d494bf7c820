"""The installed version."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("formwork")
except PackageNotFoundError:
    # A checkout that is on the path, and not installed.
    VERSION = "0+unknown"

"""Prints the lowest version of each dependency that pyproject.toml allows, for `make test-lowest`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

# Another torch is a download of gigabytes. xgrammar would fetch it, and has one allowed version anyway.
KEPT = {"torch", "xgrammar"}


def lowest_versions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        floors = [each.version for each in requirement.specifier if each.operator in (">=", "==")]
        if not floors:
            raise SystemExit(f"{requirement} has no lowest version")
        if requirement.name not in KEPT:
            requirement.specifier &= f"=={floors[0]}"
            yield str(requirement)


if __name__ == "__main__":
    print("\n".join(lowest_versions()))

"""Stops a build that would give a package with no source."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        for name in ("server", "engine", "grammar"):
            # Without symbolic links, git checks out each link as a text file.
            if not Path(self.root, "src", "formwork", name).is_dir():
                raise RuntimeError(
                    f"src/formwork/{name} must be a symbolic link to a folder. "
                    "Clone again with `git clone --config core.symlinks=true`."
                )

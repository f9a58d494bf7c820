"""The manual's table of flags agrees with the commands."""

import re
from pathlib import Path

import typer

from formwork.server.cli.main import app
from formwork.server.cluster.settings import ClusterSettings

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
MODEL_COMMANDS = ["serve", "cluster", "batch", "extract"]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)


def documented():
    """Each command and flag, with the default if the table gives it as a literal."""
    for line in PAGE.read_text().splitlines():
        if line.startswith("| `--"):
            flags, commands, default = line.split("|")[1:4]
            for command in quoted(commands) + MODEL_COMMANDS * ("model" in commands):
                for flag in quoted(flags):
                    yield command, flag, next(iter(quoted(default)), None)


def options():
    commands = typer.main.get_command(app).commands
    return {
        (name, flag): option
        for name, command in commands.items()
        for option in command.params
        if option.param_type_name == "option"
        for flag in option.opts
    }


def test_the_table_has_every_flag_of_every_command_once_and_no_other():
    assert sorted((command, flag) for command, flag, _ in documented()) == sorted(options())


def test_its_defaults_are_the_commands():
    actual, vllm_names = options(), {"--tensor-parallel-size"}
    for command, flag, default in documented():
        if default is not None and flag not in vllm_names:
            option = actual[command, flag]
            # A setting's flag has no default of its own.
            value = (
                ClusterSettings.model_fields[option.name].default
                if option.default is None
                else option.default
            )
            shown = {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
            assert shown == default, (command, flag)

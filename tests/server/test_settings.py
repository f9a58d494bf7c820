import socket
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from formwork.engine.options import EngineOptions
from formwork.server.cli.flags import with_settings
from formwork.server.cli.main import app
from formwork.server.settings import EngineSettings, Settings


def parse(*arguments, **variables):
    """The settings, or the error's text."""
    found = []
    probe = typer.Typer(rich_markup_mode=None)
    probe.command()(with_settings(Settings, argument="model")(lambda settings: found.append(settings)))
    result = CliRunner().invoke(probe, arguments, env=variables)
    return found[0] if found else result.output


def test_the_engines_options_are_all_settings_with_the_same_defaults():
    assert EngineSettings.model_fields.keys() == EngineOptions.model_fields.keys()
    assert parse().engine_options() == EngineOptions()


def test_a_flag_wins_over_its_variable():
    variables = {"FORMWORK_PORT": "1", "FORMWORK_SPECULATE": "false", "FORMWORK_COALESCE": "true"}
    settings = parse("org/name", "--port", "2", "--no-coalesce", **variables, FORMWORK_API_KEY="")
    assert (settings.port, settings.speculate, settings.coalesce, settings.api_key) == (2, False, False, None)
    assert (settings.model, settings.name) == ("org/name", "name")


def test_origins_are_listed_with_commas_or_repeated():
    repeated = parse("--cors-origins", "http://a", "--cors-origins", "http://b")
    assert repeated.cors_origins == parse(FORMWORK_CORS_ORIGINS="http://a, http://b/").cors_origins
    assert repeated.cors_origins == ["http://a", "http://b"]


def test_the_key_is_not_shown():
    settings = parse("--api-key", "sesame")
    assert settings.api_key.get_secret_value() == "sesame" and "sesame" not in repr(settings)


@pytest.mark.parametrize(
    ("arguments", "variables", "source"),
    [
        (["--max-running", "0"], {}, "--max-running"),
        (["--api-key", ""], {}, "--api-key"),
        ([], {"FORMWORK_DTYPE": "half"}, "FORMWORK_DTYPE"),
    ],
)
def test_a_bad_value_names_its_source(arguments, variables, source):
    assert f"Invalid value for {source}" in parse(*arguments, **variables)


def test_a_busy_port_fails_before_the_model_loads(monkeypatch):
    monkeypatch.setattr("formwork.server.observability.logs.configure_logging", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["serve", "/no/such/model", "--port", str(port)])
    assert result.exit_code == 1
    assert f"can't listen on 127.0.0.1:{port}" in result.output


def test_the_command_line_and_the_app_load_no_heavy_library():
    code = "import sys, formwork.server.cli.main, formwork.server.app\n"
    code += "print({'torch', 'transformers', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

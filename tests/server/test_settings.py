import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from formwork.engine.options import EngineOptions
from formwork.server.cli.cluster import with_absolute_paths
from formwork.server.cli.flags import with_settings
from formwork.server.cli.main import app
from formwork.server.cluster.settings import ClusterSettings
from formwork.server.settings import EngineSettings, Settings


def parse(*arguments, **variables):
    """Parses a command line, and returns the settings or the error's text."""
    found = []
    probe = typer.Typer(rich_markup_mode=None)
    probe.command()(with_settings(Settings, argument="model")(lambda settings: found.append(settings)))
    result = CliRunner().invoke(probe, arguments, env=variables)
    return found[0] if found else result.output


def test_the_engines_options_are_all_settings_with_the_same_defaults():
    assert parse().engine_options() == EngineOptions()


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("quantize", "int4", "quantize", "int4"),
        ("chat-template", "t.jinja", "chat_template", "t.jinja"),
        ("generation-config", "auto", "generation_config", "auto"),
        ("max-context", "512", "max_context", 512),
        ("max-model-len", "512", "max_context", 512),
        ("tensor-parallel", "2", "tensor_parallel", 2),
        ("tensor-parallel-size", "2", "tensor_parallel", 2),
        ("served-model-name", "org/x", "name", "org/x"),
    ],
)
def test_an_option_is_a_flag_and_a_variable(name, text, field, value):
    variable = "FORMWORK_" + name.upper().replace("-", "_")
    assert getattr(parse(f"--{name}", text), field) == getattr(parse(**{variable: text}), field) == value


def test_two_names_of_one_option_must_agree():
    assert "different values" in parse("--max-model-len=512", FORMWORK_MAX_CONTEXT="1024")
    assert parse("--max-model-len=512", FORMWORK_MAX_CONTEXT="512").engine_options().max_context == 512


def test_adapters_are_repeated_listed_with_commas_or_a_mapping():
    for settings in (
        parse("--lora", "a=x", "--lora", "b=y"),
        parse(FORMWORK_LORA="a=x, b=y"),
        EngineSettings(lora={"a": "x", "b": Path("y")}),
    ):
        assert settings.engine_options().adapters == {"a": "x", "b": "y"}


def test_a_cluster_gets_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.gguf").touch()
    Path("tuned").mkdir()
    settings = with_absolute_paths(ClusterSettings(model="m.gguf", lora=["a=tuned", "b=org/name"]))
    assert settings.model == str(tmp_path / "m.gguf")
    assert settings.adapters == {"a": str(tmp_path / "tuned"), "b": "org/name"}


def test_a_flag_wins_over_its_variable():
    variables = {"FORMWORK_PORT": "1", "FORMWORK_SPECULATE": "false", "FORMWORK_COALESCE": "true"}
    settings = parse("org/name", "--port", "2", "--no-coalesce", **variables, FORMWORK_API_KEY="")
    assert (settings.port, settings.speculate, settings.coalesce, settings.api_key) == (2, False, False, [])
    assert (settings.model, settings.name) == ("org/name", "name")


def test_origins_are_listed_with_commas_or_repeated():
    repeated = parse("--cors-origins", "http://a", "--cors-origins", "http://b")
    assert repeated.cors_origins == parse(FORMWORK_CORS_ORIGINS="http://a, http://b/").cors_origins
    assert repeated.cors_origins == ["http://a", "http://b"]


def test_the_key_is_not_shown():
    settings = parse("--api-key", "sesame")
    assert settings.api_key[0].get_secret_value() == "sesame" and "sesame" not in repr(settings)


def test_keys_are_repeated_or_one_on_each_line():
    for settings in (parse("--api-key", "a,b", "--api-key", "c d"), parse(FORMWORK_API_KEY="a,b\r\nc d\n")):
        assert [key.get_secret_value() for key in settings.api_key] == ["a,b", "c d"]


@pytest.mark.parametrize(
    ("arguments", "variables", "source"),
    [
        (["--max-running", "0"], {}, "--max-running"),
        (["--api-key", ""], {}, "--api-key"),
        (["--lora", "folder"], {}, "--lora"),
        (["--lora", "a=x", "--lora", "a=y"], {}, "--lora"),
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
    code = "import sys, formwork.server.cli.main, formwork.server.http.app\n"
    code += "print({'torch', 'transformers', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("kind", [EngineSettings, Settings])
def test_config_keys_in_a_variable_are_split_at_commas(kind, monkeypatch):
    monkeypatch.setenv("FORMWORK_IGNORE_CONFIG_KEY", "a, b")
    assert kind().ignore_config_key == ["a", "b"]

"""Turns the fields of a settings class into a command's flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from pydantic import SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from formwork.server.cli.terminal import give_up
from formwork.server.jsontext import NotJson, parse
from formwork.server.settings import ENV_PREFIX

Command = Callable[..., None]


def with_settings(cls: type[BaseSettings], argument: str | None = None) -> Callable[[Command], Command]:
    """Replace a command's `settings` parameter by a flag for each field. `argument` is positional."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            flags = {name: values.pop(name) for name in cls.model_fields}
            command(settings=_build(cls, flags), **values)

        own = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command, eval_str=True).parameters.values()
            if parameter.name != "settings"
        ]
        added = [_parameter(name, field, name == argument) for name, field in cls.model_fields.items()]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        value = parse(text)
    except NotJson as error:
        give_up(f"{flag} is {error}")
    if not isinstance(value, dict):
        give_up(f"{flag} must be a JSON object")
    return value


def _parameter(name: str, field: FieldInfo, positional: bool) -> inspect.Parameter:
    # Every flag defaults to None, so that pydantic-settings can tell which were given.
    kind: Any = list[str] if field.annotation == list[SecretStr] else field.annotation
    default = {True: "on", False: "off"}[field.default] if kind is bool else field.default
    explanation = field.description if default in (None, []) else f"{field.description} [default: {default}]"
    declare = typer.Argument if positional else typer.Option
    # pydantic-settings reads the variables, also in a command whose own flags Typer reads them for.
    options: dict[str, Any] = {} if positional else {"allow_from_autoenv": False}
    annotation = Annotated[kind | None, declare(help=explanation, show_default=False, **options)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _build(cls: type[BaseSettings], flags: dict[str, Any]) -> BaseSettings:
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return cls(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else None
        source = name and (f"--{name.replace('_', '-')}" if name in given else ENV_PREFIX + name.upper())
        raise typer.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=source) from None

"""Every setting, declared once: each field is a flag and a FORMWORK_* variable."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.server.manifest import checked_manifests, require_manifest

ENV_PREFIX = "FORMWORK_"
TUNED = "tuned"
"""The name of the adapter that `extract --tuned` and `LLM(tuned=...)` load."""
_VLLM_NAMES = {
    "served_model_name": "served_name",
    "max_model_len": "max_context",
    "tensor_parallel_size": "tensor_parallel",
}


class EngineSettings(BaseSettings, EngineOptions):
    """The settings for loading a model, shared by `LLM` and every command that loads one."""

    # Without `enable_decoding`, a variable gives a list with commas, and not as JSON.
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, enable_decoding=False)

    served_name: str | None = Field(
        None, description="The model's name in replies. By default, the last part of MODEL."
    )
    thinking: Literal["auto", "on", "off"] = Field(
        "auto", description="Whether a model thinks where a request doesn't say. auto leaves it to the model."
    )
    served_model_name: str | None = Field(None, description="vLLM's name for --served-name.")
    max_model_len: int | None = Field(None, ge=2, description="vLLM's name for --max-context.")
    tensor_parallel_size: int | None = Field(None, ge=1, description="vLLM's name for --tensor-parallel.")

    @model_validator(mode="before")
    @classmethod
    def _take_vllm_names(cls, given: dict[str, Any]) -> dict[str, Any]:
        for theirs, ours in _VLLM_NAMES.items():
            if given.get(theirs) is None:
                continue
            if given.get(ours) is not None and str(given[ours]) != str(given[theirs]):
                raise ValueError(f"{theirs} is another name for {ours}, but they are set to different values")
            given = given | {ours: given[theirs]}
        return given

    @field_validator("model", "chat_template", mode="before")
    @classmethod
    def _take_paths(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("ignore_config_key", mode="before")
    @classmethod
    def _list_config_keys(cls, value: Any) -> Any:
        return [key.strip() for key in value.split(",")] if isinstance(value, str) else value

    @field_validator("lora", mode="before")
    @classmethod
    def _list_adapters(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [f"{name}={path}" for name, path in value.items()]
        return [entry.strip() for entry in value.split(",")] if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _take_tuned_base(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Checks the tuned adapters' weights, and defaults the model and its revision to the first one's."""
        paths = (str(entry).partition("=")[2] for entry in cls._list_adapters(given.get("lora") or []))
        try:
            manifests = checked_manifests(filter(None, paths))
        except ModelRefused as error:
            raise ValueError(str(error)) from None
        first = next(iter(manifests), None)
        if first and given.get("model", first.model) == first.model:
            return {"model": first.model, "revision": first.revision} | given
        return given

    def with_tuned(self, folder: str | os.PathLike[str]) -> Self:
        """Returns these settings with a tuned folder added as the adapter `TUNED`. Raises `ModelRefused`."""
        require_manifest(Path(folder))
        given = self.model_dump(exclude_unset=True)
        given["lora"] = [*self.lora, f"{TUNED}={os.fspath(folder)}"]
        try:
            return type(self)(**given)
        except ValidationError as invalid:
            raise ModelRefused(invalid.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def engine_options(self) -> EngineOptions:
        """Returns the engine's options.

        Those not given stay unset, since a default may depend on the device.
        """
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields), exclude_unset=True))

    @property
    def name(self) -> str:
        """The model's name in replies. By default it has no slash, which some clients take for a prefix."""
        return self.served_name or Path(self.model).absolute().name


class Settings(EngineSettings):
    """The settings of a server, on top of those for loading its model."""

    host: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 for any free one.")
    api_key: list[SecretStr] = Field(
        [], description="Require this key. Repeatable, with caches and stored responses apart for each."
    )
    cors_origins: list[str] = Field(
        [], description="Origins whose pages may call the API, separated by commas."
    )
    shutdown_seconds: float = Field(
        25, ge=0, allow_inf_nan=False, description="How long running requests get to finish on SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="What to log.")
    log_format: Literal["json", "text"] = Field("json", description="JSON lines, or key=value pairs.")
    log_prompts: bool = Field(False, description="Log each request's body.")

    @field_validator("api_key", mode="before")
    @classmethod
    def _list_keys(cls, value: Any) -> Any:
        """Splits `FORMWORK_API_KEY` into keys at line breaks, since a key may hold any other separator."""
        keys = value.strip().split("\n") if isinstance(value, str) else value or []
        keys = [key.strip() if isinstance(key, str) else key for key in keys]
        if not all(keys):
            raise ValueError("a key must not be empty")
        return keys

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: str | list[str]) -> list[str]:
        joined = value if isinstance(value, str) else ",".join(value)
        return [origin.rstrip("/") for origin in joined.replace(",", " ").split()]

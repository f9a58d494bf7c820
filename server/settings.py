"""Every setting, declared once: each field is a flag and a FORMWORK_* variable."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from formwork.engine.options import EngineOptions

ENV_PREFIX = "FORMWORK_"


class EngineSettings(BaseSettings, EngineOptions):
    """What any command that loads a model takes."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True)

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields)))

    @property
    def name(self) -> str:
        """The model's name in replies. It has no slash, which some clients read as a provider's prefix."""
        return Path(self.model).absolute().name


class Settings(EngineSettings):
    """What a server takes."""

    host: str = Field("127.0.0.1", description="The address to listen on; 0.0.0.0 for all.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on; 0 for any free one.")
    served_name: str | None = Field(
        None, description="The model's name in replies. By default, the last part of MODEL."
    )
    api_key: SecretStr | None = Field(None, min_length=1, description="Require this bearer token.")
    cors_origins: Annotated[list[str], NoDecode] = Field(
        [], description="Origins whose pages may call the API, separated by commas."
    )
    shutdown_seconds: float = Field(
        25, ge=0, allow_inf_nan=False, description="How long running requests get to finish on SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="What to log.")
    log_format: Literal["json", "text"] = Field("json", description="JSON lines, or key=value pairs.")
    log_prompts: bool = Field(False, description="Log each request's body.")

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: str | list[str]) -> list[str]:
        joined = value if isinstance(value, str) else ",".join(value)
        return [origin.rstrip("/") for origin in joined.replace(",", " ").split()]

    @property
    def name(self) -> str:
        return self.served_name or super().name

"""Every setting, declared once: each field is a flag and a FORMWORK_* variable."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from formwork.engine.options import EngineOptions

ENV_PREFIX = "FORMWORK_"


class EngineSettings(BaseSettings):
    """What any command that loads a model takes."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True)

    model: str = Field(EngineOptions.model, min_length=1, description="A Hugging Face id or a folder.")
    device: str = Field(EngineOptions.device, description="auto, cpu, cuda or cuda:N.")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        EngineOptions.dtype, description="The precision of the weights."
    )
    quantize: Literal["int8"] | None = Field(None, description="Trade some accuracy for speed on the CPU.")
    sampler: Literal["auto", "torch", "triton"] = Field(
        EngineOptions.sampler, description="The implementation that picks tokens."
    )
    fused: bool = Field(EngineOptions.fused, description="Use the fused CPU layers where the model allows.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    coalesce: bool = Field(EngineOptions.coalesce, description="Append forced text without sampling it.")
    speculate: bool = Field(EngineOptions.speculate, description="Draft tokens, and verify them in one pass.")
    max_running: int = Field(EngineOptions.max_running, ge=1, description="Sequences that generate at once.")
    max_waiting: int = Field(
        EngineOptions.max_waiting, ge=0, description="Sequences that may queue. More get a 429."
    )
    kv_cache_tokens: int | None = Field(
        None, ge=1, description="The size of the KV cache. By default, from free memory."
    )
    step_tokens: int | None = Field(
        None, ge=1, description="The token budget of one forward pass. By default, from the device."
    )

    def engine_options(self) -> EngineOptions:
        fields = dataclasses.fields(EngineOptions)
        return EngineOptions(**{field.name: getattr(self, field.name) for field in fields})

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

"""How an engine is set up. Each field is also a flag, a FORMWORK_* variable and a keyword of `LLM`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


class EngineOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(
        default=DEFAULT_MODEL,
        min_length=1,
        description="A Hugging Face id, a folder, a .gguf file, REPO:QUANT or REPO:FILE.gguf.",
    )
    revision: str | None = Field(
        default=None, min_length=1, description="The branch, tag or commit of a model on the hub."
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    tensor_parallel: int = Field(
        default=1, ge=1, description="Split the model across this many cards, from --device on."
    )
    engine_process: Literal["auto", "on", "off"] = Field(
        default="auto", description="Run the engine in a process of its own. auto does so on a GPU."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        default="auto", description="The precision of the weights."
    )
    quantize: Literal["int8", "int4", "fp8"] | None = Field(
        default=None, description="Trade some accuracy for speed and memory. fp8 needs a GPU."
    )
    weight_cache_gb: float = Field(
        default=20,
        ge=0,
        description="The most disk for packed CPU weights, which make a second start quick. 0 turns it off.",
    )
    lora: list[str] = Field(
        default=[], description="NAME=PATH of a PEFT adapter, which requests pick as their model. Repeatable."
    )
    chat_template: str | None = Field(
        default=None, description="A file with a Jinja chat template, to use in place of the model's."
    )
    generation_config: Literal["truncation", "auto", "off"] = Field(
        default="truncation",
        description="The checkpoint's sampling defaults to use: its top-k, top-p and min-p; all; or none.",
    )
    max_context: int | None = Field(
        default=None, ge=2, description="The most tokens of a prompt and its reply. By default, the model's."
    )
    sampler: Literal["auto", "torch", "triton"] = Field(
        default="auto", description="The implementation that picks tokens."
    )
    fused: bool = Field(default=True, description="Use the fused layers where the model allows.")
    trust_remote_code: bool = Field(default=False, description="Run Python code that comes with the model.")
    ignore_config_key: list[str] = Field(
        default=[], description="A key of config.json to leave unread, and not refuse. Repeatable."
    )
    coalesce: bool = Field(default=True, description="Append forced text without sampling it.")
    speculate: bool = Field(default=True, description="Draft tokens, and verify them in one pass.")
    repair: bool = Field(
        default=True, description="Repair JSON values where a request has no structured_outputs.repair."
    )
    max_running: int = Field(
        default=64, ge=1, description="Sequences that generate at once. A large GPU raises the default."
    )
    max_waiting: int = Field(default=512, ge=0, description="Sequences that may queue. More get a 429.")
    kv_cache_tokens: int | None = Field(
        default=None, ge=1, description="The size of the KV cache. By default, from free memory."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = Field(
        default="auto", description="fp8 holds nearly twice the tokens, for some accuracy. It needs a GPU."
    )
    step_tokens: int | None = Field(
        default=None, ge=1, description="The token budget of one forward pass. By default, from the device."
    )

    @field_validator("lora")
    @classmethod
    def _check_adapters(cls, entries: list[str], info: ValidationInfo) -> list[str]:
        names = {info.data.get("model")}
        for entry in entries:
            name, _, path = entry.partition("=")
            if not (name.strip() and path):
                raise ValueError(f"{entry!r} is not NAME=PATH")
            if name in names:
                raise ValueError(f"two models are named {name!r}")
            names.add(name)
        return entries

    @property
    def fp8_kv(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    @property
    def adapters(self) -> dict[str, str]:
        """Each LoRA adapter's path by its name. An adapter's number is its index in this mapping."""
        return {name: path for name, _, path in (entry.partition("=") for entry in self.lora)}

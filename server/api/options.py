"""The request fields that all generating routes share, and the engine request that they make."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from formwork.engine.request import Request, SamplingParams
from formwork.grammar.constraints import Constraint, JsonSchema, ToolCalls
from formwork.server import limits
from formwork.server.api.constraints import ConstrainedBody, Index
from formwork.server.api.content import Text
from formwork.server.body import Items, Json, Wire
from formwork.server.errors import ApiError, unsupported
from formwork.server.tenants import end_user


def _none_if_unlimited(limit: Any) -> Any:
    """Reads a token limit of -1, which llama.cpp's clients send, as no limit."""
    return None if limit == -1 else limit


Unlimited = BeforeValidator(_none_if_unlimited)
TokenLimit = Annotated[Annotated[int, Field(ge=1, lt=2**63)] | None, Unlimited]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
StopList = Annotated[Items[StopString], Field(max_length=limits.STOP_STRINGS)]

_NOT_SUPPORTED_UNLESS_EMPTY = """
    audio background background_options context_management conversation echo functions image moderation
    storage_routing suffix
    allowed_token_ids bad_words chat_template continue_final_message documents
    include_stop_str_in_output logits_processors prompt_embeds prompt_logprobs return_token_ids
    use_beam_search
    custom_logit_processor lora_path max_new_tokens min_new_tokens no_stop_trim sampling_params
    dry_multiplier dynatemp_range lora mirostat n_probs samplers top_a xtc_probability
    logprobs top_logprobs prompt messages input instructions text previous_response_id
"""
# Fields of OpenAI, vLLM, SGLang, llama.cpp and our other routes that would change the answer,
# each with the values at which it does not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NOT_SUPPORTED_UNLESS_EMPTY.split(), (False, "", [], {})),
    **dict.fromkeys(["best_of", "length_penalty", "repeat_penalty", "tfs_z", "typical_p"], (1,)),
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "skip_special_tokens": (True,),
    "function_call": ("none",),
    "modalities": (["text"], []),
    "n_predict": (-1,),
    "top_n_sigma": (-1,),
    "truncation": ("disabled",),
    "web_search_options": (),
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Wire):
    include_usage: bool = False


class Prediction(Wire):
    type: Literal["content"] = "content"
    content: Text


class GenerationBody(ConstrainedBody):
    PROMPT_FIELD: ClassVar[str]

    model: str = ""
    """The model to use. An adapter's name picks that adapter, and any other name picks the base model."""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_completion_tokens: TokenLimit = None
    max_output_tokens: TokenLimit = None
    max_tokens: TokenLimit = None
    min_tokens: Index = 0
    stop: Annotated[StopList, BeforeValidator(_as_list, str | StopList)] = Field([])
    stop_token_ids: Items[Index] = Field([], max_length=limits.STOP_TOKENS)
    ignore_eos: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    """Keep only so many of the prompt's last tokens. -1 keeps what fits beside the reply."""
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    """Top-k sampling: how many of the likeliest tokens to sample among. 0 and -1 switch it off."""
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[Index, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    prediction: Prediction | None = None
    """Text that the reply is expected to repeat. It changes the speed, never the answer."""
    cache_salt: str = Field("", max_length=1024)
    """A label for the caches. Requests share prefixes and draft history only under the same salt."""
    user: str | int = ""
    """The end user. One key's users share the cached system turn and tools, and nothing else."""
    safety_identifier: str | int = ""
    """The end user's id, with the same effect as `user`."""
    metadata: Json = Field({})
    """The caller's own data about the request. Its `user_id` has the same effect as `user`."""
    on_length: Literal["truncate", "close"] = "truncate"
    """What to do at the token limit. `close` steers a constrained reply to a valid ending within it."""
    token_origins: bool = False
    """Report whether each token was sampled, forced or drafted."""
    evidence: bool = False
    """Give each value of a JSON answer or a call a confidence, and its place in the source."""
    coalesce: bool = True
    speculate: bool = True

    def check_unknown_field(self, name: str, value: Any) -> None:
        if name == "reasoning_format":
            if value not in ("auto", "deepseek", "parsed"):
                raise unsupported(name, "Only `auto` is: thinking always comes back apart from the answer.")
        elif name not in _NEUTRAL:
            super().check_unknown_field(name, value)
        elif value not in _NEUTRAL[name]:
            raise unsupported(name, "It would change the answer, so it can't be ignored.")

    @property
    def limit_field(self) -> str:
        """The name of the request field that sets the token limit, such as `max_completion_tokens`."""
        if self.max_completion_tokens:
            return "max_completion_tokens"
        return "max_output_tokens" if self.max_output_tokens else "max_tokens"

    @property
    def token_limit(self) -> int | None:
        return getattr(self, self.limit_field)

    def field_names(self) -> dict[str, str]:
        """Maps the fields of the engine's request to this body's names for them, for error messages."""
        return {
            "prompt": self.PROMPT_FIELD,
            "written": self.PROMPT_FIELD,
            "images": self.PROMPT_FIELD,
            "adapter": "model",
            "choices": "n",
            "max_tokens": self.limit_field,
            "stop_tokens": "stop_token_ids",
            "score_from": "echo",
            "close_on_length": "on_length",
        }

    def engine_request(
        self, prompt: list[int], constraint: Constraint | None, logprobs: int | None
    ) -> Request:
        if self.evidence and not isinstance(constraint, JsonSchema | ToolCalls):
            raise ApiError("`evidence` needs a JSON schema, json_object or tools beside it.", "evidence")
        sampling = SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            logprobs=logprobs,
        )
        return Request(
            prompt=prompt,
            sampling=sampling,
            constraint=constraint,
            choices=self.n,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            stop=tuple(filter(None, self.stop)),
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            close_on_length=self.on_length == "close" and constraint is not None,
            prediction=self.prediction.content if self.prediction else "",
            cache_salt=self.cache_salt,
            user=end_user(vars(self)),
            coalesce=self.coalesce,
            speculate=self.speculate,
            evidence=self.evidence,
            repair=self.structured_outputs.repair,
            locale=self.structured_outputs.locale,
        )

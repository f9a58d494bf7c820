"""Models, a tokenizer and documents that need no download."""

import json
import math
import random
import zlib
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jsonschema_rs
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from formwork.engine.engine import Engine
from formwork.engine.options import EngineOptions
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader

CARD = torch.device("cuda", 0)
STOP = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}assistant\n"
)

# Random weights never choose to close a string or a number, so each is bounded.
_FIELDS = {
    "customer_name": {"type": "string", "maxLength": 24},
    "priority": {"enum": ["low", "normal", "urgent"]},
    "order_number": {"type": "integer", "minimum": 1, "maximum": 99999},
    "needs_refund": {"type": "boolean"},
    "summary": {"type": "string", "maxLength": 60},
}
MAX_DOCUMENT_TOKENS = 512


class Architecture(NamedTuple):
    name: str
    model_type: str
    sizes: dict[str, Any]
    """The fields of the model's config that set its size."""
    most_reads: float | None = None
    """The target for an unconstrained decode step, as a multiple of the time to read weights and KV.

    None for a small model.
    """


@dataclass(frozen=True)
class Plan:
    large: Architecture
    small: Architecture
    hybrid: Architecture
    vocab_size: int = 128256
    dtype: torch.dtype = torch.bfloat16
    batches: tuple[int, int, int] = (1, 32, 256)
    prompt_tokens: int = 128
    long_prompt_tokens: int = 2048
    prompts_at_once: int = 8
    instruction_tokens: int = 256
    document_tokens: int = 768
    steps: int = 96
    rounds: int = 3
    step_tokens: int | None = None
    probe_bytes: int = 1 << 30
    """The size of the buffer on which memory speed is measured: many times the card's cache."""
    working_bytes: int = 4 << 30
    """The memory that a model needs beside its weights, for its passes and a small cache."""
    fields: tuple[str, ...] = tuple(_FIELDS)

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: _FIELDS[name] for name in self.fields}
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }


def _sizes(layers: int, width: int, mlp: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


def _delta_net(key_heads: int, value_heads: int, head_dim: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}


FULL = Plan(
    large=Architecture("Llama 3.1 8B", "llama", _sizes(32, 4096, 14336, 32, 8, 128), most_reads=1.3),
    small=Architecture("Llama 3.2 1B", "llama", _sizes(16, 2048, 8192, 32, 8, 64)),
    hybrid=Architecture(
        "Qwen3.5 9B", "qwen3_5_text", _sizes(32, 4096, 12288, 16, 4, 256) | _delta_net(16, 32, 128)
    ),
)
_TINY_LLAMA = Architecture("A tiny Llama", "llama", _sizes(1, 64, 64, 2, 1, 32))
TINY = Plan(
    large=_TINY_LLAMA,
    small=_TINY_LLAMA,
    hybrid=Architecture(
        "A tiny Qwen3.5",
        "qwen3_5_text",
        _sizes(2, 64, 64, 2, 1, 32)
        | _delta_net(1, 1, 16)
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    vocab_size=400,
    batches=(1, 2, 3),
    prompt_tokens=1,
    long_prompt_tokens=3,
    prompts_at_once=1,
    instruction_tokens=1,
    document_tokens=1,
    steps=3,
    rounds=1,
    step_tokens=8,
    probe_bytes=1 << 16,
    working_bytes=0,
    fields=("needs_refund",),
)


class RandomCheckpoint(LazyCheckpoint):
    """A checkpoint of random weights, each drawn as it is read, so loading takes no extra memory."""

    fingerprint = None

    def __init__(self, plan: Plan, architecture: Architecture) -> None:
        self.name, self.architecture, self._plan = architecture.name, architecture, plan
        self.generation_config = GenerationConfig()
        self.config = self.outer_config = AutoConfig.for_model(
            architecture.model_type,
            vocab_size=plan.vocab_size,
            max_position_embeddings=8192,
            bos_token_id=None,
            eos_token_id=0,
            dtype=plan.dtype,
            **architecture.sizes,
        )

    @property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        return invented_tokenizer(self._plan.vocab_size)

    @property
    def fits(self) -> bool:
        weights = self._plan.dtype.itemsize * sum(map(math.prod, self.shapes.values()))
        return weights + self._plan.working_bytes < torch.cuda.mem_get_info(CARD)[0]

    def step_bytes(self, sequences: int, context_tokens: float, options: EngineOptions) -> float:
        """Returns the bytes that a decode step must read: weights, KV cache and recurrent state.

        The embedding table and the scales of quantized weights are not counted.
        """
        config, plain = self.config, self._plan.dtype.itemsize
        weights = sum(math.prod(shape) for name, shape in self.shapes.items() if "embed_tokens" not in name)
        recurrent = list(getattr(config, "layer_types", ())).count("linear_attention")
        kv = 2 * (config.num_hidden_layers - recurrent) * config.num_key_value_heads * config.head_dim
        state = recurrent and recurrent * config.linear_num_value_heads * config.linear_value_head_dim**2
        weight_bytes = {"int4": 0.5, "int8": 1, "fp8": 1, None: plain}[options.quantize]
        kv_bytes = 1 if options.kv_cache_dtype == "fp8" else plain
        return weight_bytes * weights + sequences * (kv_bytes * kv * context_tokens + 4 * state)

    def _find_weights(self) -> dict[str, Reader | Experts]:
        return {name: partial(self._draw, name) for name in self.shapes}

    def _draw(self, name: str) -> Tensor:
        """Draws a random weight, the same at each read. Matrices are drawn on the card, for speed."""
        seed, shape = zlib.crc32(name.encode()), self.shapes[name]
        if len(shape) == 2:
            matrix = torch.empty(shape, dtype=self._plan.dtype, device=CARD)
            generator = torch.Generator(CARD).manual_seed(seed)
            return matrix.normal_(0, self.config.initializer_range, generator=generator).cpu()
        owner, _, leaf = name.rpartition(".")
        module = deepcopy(self._skeleton.get_submodule(owner)).to_empty(device="cpu", recurse=False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._skeleton._init_weights(module)
        return getattr(module, leaf).detach().to(self._plan.dtype)


def largest_that_fits(plan: Plan) -> RandomCheckpoint:
    large = RandomCheckpoint(plan, plan.large)
    return large if large.fits else RandomCheckpoint(plan, plan.small)


class Subject(NamedTuple):
    """The engine under benchmark, with its workload, its weights and the GPU's memory bandwidth."""

    engine: Engine
    plan: Plan
    checkpoint: RandomCheckpoint
    bytes_a_second: float


@cache
def invented_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE of the full size, trained on tickets that hold invented words."""
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "bcdfghjklmnprstvwz" for vowel in "aeiou"]

    def ticket() -> str:
        words = ["".join(chance.choices(syllables, k=chance.randint(1, 4))) for _ in range(20)]
        priority = chance.choice(["low", "normal", "urgent"])
        values = [words[0].title(), priority, chance.randrange(1000), chance.random() < 0.5, " ".join(words)]
        return json.dumps(dict(zip(_FIELDS, values, strict=True)), separators=(",", ":"))

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[STOP],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([ticket() for _ in range(vocab_size // 5)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=STOP, chat_template=_TEMPLATE)


def random_prompts(plan: Plan, count: int, tokens: int) -> list[list[int]]:
    """Makes new random prompts, so that no run finds its prompts in the prefix cache."""
    return torch.randint(1, plan.vocab_size, (count, tokens)).tolist()


def count_valid(plan: Plan, texts: list[str]) -> int:
    validator = jsonschema_rs.validator_for(plan.schema)
    return sum(validator.is_valid(_parse(text)) for text in texts)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None

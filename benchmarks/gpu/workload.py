"""Models, a tokenizer and documents that need no download."""

import json
import math
import random
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jsonschema_rs
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader

STOP = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}assistant\n"
)
_WORKING_BYTES = 4 << 30
"""What a model needs beside its weights, for its passes and a small cache."""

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
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    most_reads: float | None = None
    """The floor of a free step, in reads of the weights and KV. A small model's is bound by its launches."""


@dataclass(frozen=True)
class Plan:
    architectures: dict[str, Architecture]
    """The largest first."""
    vocab_size: int
    dtype: torch.dtype
    batches: tuple[int, int, int]
    prompt_tokens: int
    long_prompt_tokens: int
    steps: int
    rounds: int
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


FULL = Plan(
    {
        "Llama 3.1 8B": Architecture(32, 4096, 14336, 32, 8, most_reads=1.3),
        "Llama 3.2 1B": Architecture(16, 2048, 8192, 32, 8),
    },
    vocab_size=128256,
    dtype=torch.bfloat16,
    batches=(1, 32, 256),
    prompt_tokens=128,
    long_prompt_tokens=2048,
    steps=96,
    rounds=3,
)
TINY = Plan(
    {"tiny": Architecture(1, 32, 32, 2, 1)},
    vocab_size=2000,
    dtype=torch.float32,
    batches=(1, 2, 3),
    prompt_tokens=4,
    long_prompt_tokens=20,
    steps=4,
    rounds=1,
    fields=("priority",),
)


class RandomCheckpoint(LazyCheckpoint):
    """Each weight is drawn as it is read, so that loading takes the server's own way and no more memory."""

    fingerprint = tokenizer = None

    def __init__(self, plan: Plan, name: str, device: torch.device) -> None:
        self.name, self.architecture, self._device = name, plan.architectures[name], device
        self.generation_config = GenerationConfig()
        self.config = self.outer_config = LlamaConfig(
            vocab_size=plan.vocab_size,
            num_hidden_layers=self.architecture.layers,
            hidden_size=self.architecture.hidden_size,
            intermediate_size=self.architecture.mlp_size,
            num_attention_heads=self.architecture.heads,
            num_key_value_heads=self.architecture.kv_heads,
            max_position_embeddings=8192,
            bos_token_id=None,
            eos_token_id=0,
            dtype=plan.dtype,
        )

    @property
    def fits(self) -> bool:
        needed = self.config.dtype.itemsize * sum(map(math.prod, self.shapes.values())) + _WORKING_BYTES
        return self._device.type == "cpu" or needed < torch.cuda.mem_get_info(self._device)[0]

    def step_bytes(self, context_tokens: float) -> float:
        """What a step must read: every weight but the embeddings' table, and the KV of so many tokens."""
        config = self.config
        weights = sum(math.prod(shape) for name, shape in self.shapes.items() if "embed_tokens" not in name)
        kv = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return config.dtype.itemsize * (weights + kv * context_tokens)

    def _find_weights(self) -> dict[str, Reader | Experts]:
        return {name: partial(self._draw, name) for name in self.shapes}

    def _draw(self, name: str) -> Tensor:
        weight = torch.ones(self.shapes[name], dtype=self.config.dtype, device=self._device)
        if weight.ndim == 2:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            weight.normal_(0, self.config.initializer_range, generator=generator)
        return weight.cpu()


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


def random_prompts(plan: Plan, count: int) -> list[list[int]]:
    """New ones at each call, so that no run finds its prompts in the prefix cache."""
    return torch.randint(1, plan.vocab_size, (count, plan.prompt_tokens)).tolist()


def count_valid(plan: Plan, texts: list[str]) -> int:
    validator = jsonschema_rs.validator_for(plan.schema)
    return sum(validator.is_valid(_parse(text)) for text in texts)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None

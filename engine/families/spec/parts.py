"""Data types that describe a decoder's layers for the fused kernels, pointing at transformers' modules."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor, nn

from formwork.engine.errors import NotFusable

ALL = slice(None)

ActivationKind = Literal["silu", "gelu", "squared_relu", "clamped"]

_ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "relu2": "squared_relu",
    "clamped_swiglu": "clamped",
}


class Norm(NamedTuple):
    """The description of an RMSNorm: its gains and its epsilon."""

    weight: Tensor
    """The norm's gains in fp32, with any offset added."""
    epsilon: float

    @classmethod
    def of(cls, module: Any, offset: float = 0) -> Self:
        """Reads a norm off transformers' module.

        `offset` is 1 for families that store their gains less one.
        """
        epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        return cls(module.weight.float() + offset, float(epsilon))


class Projection(NamedTuple):
    """A linear projection: some or all output rows of a module's `weight`, and perhaps its `bias`."""

    module: Any
    rows: slice = ALL


class Activation(NamedTuple):
    name: str
    """An MLP's activation function, by transformers' name or as `clamped_swiglu` with `alpha` and `limit`."""
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def kind(self) -> ActivationKind:
        """Returns the kernels' name for the activation, or raises `NotFusable` if they lack it."""
        if self.name not in _ACTIVATIONS:
            raise NotFusable(f"they lack the model's activation, {self.name}")
        return _ACTIVATIONS[self.name]


class Rope(NamedTuple):
    """Rotary positions, with the frequencies of transformers' module, so that any scaling applies."""

    rotary: Any
    layer_type: str | None = None
    """The type of layer whose RoPE frequencies to use, where each type has its own."""

    @property
    def frequencies(self) -> Tensor:
        return self._attribute("inv_freq")

    @property
    def scale(self) -> float:
        return self._attribute("attention_scaling")

    def _attribute(self, name: str) -> Any:
        return getattr(self.rotary, f"{self.layer_type}_{name}" if self.layer_type else name)


class Attention(NamedTuple):
    """Softmax attention. Its head sizes, scale and window are those of `module`."""

    module: Any
    query: Projection
    key: Projection | None
    """An attention layer's key projection.

    None if the layer reuses the KV cache of the last earlier layer that has keys and the same window.
    """
    value: Projection | None
    """An attention layer's value projection. None if the keys, before norm and RoPE, are the values too."""
    output: Projection
    rope: Rope | None
    norms: Sequence[Norm] = ()
    """The norms applied to each head of the queries, keys and values, in that order. There may be fewer."""
    gated: bool = False
    """Whether each attention head's query comes with a sigmoid gate for the head's output."""
    sinks: Tensor | None = None
    """The attention sinks: for each head, a score that joins the softmax and has no value."""
    softcap: float | None = None
    """The soft cap on attention scores, which a tanh enforces."""
    scale_growth: tuple[float, int] | None = None
    """The factor and period of query scaling by position: queries grow with log(position / period)."""


class ShortConvolution(NamedTuple):
    """A gated short convolution layer: output(gate * convolution(key * value))."""

    module: Any
    key: Projection
    gate: Projection
    value: Projection
    output: Projection
    convolution: nn.Conv1d


class Recurrence(NamedTuple):
    """A recurrent layer of linear attention after a short convolution: a gated delta net, or Mamba2."""

    module: Any
    gate: Projection
    inputs: Projection
    """A recurrent layer's projection that gives its queries, keys and values, before the convolution."""
    time_step: Projection
    strength: Projection | None
    """The projection that gives the delta rule's beta. With None, the rule is Mamba2's."""
    output: Projection
    convolution: nn.Conv1d
    activation: str
    """transformers' name for the activation that follows a recurrent layer's short convolution."""
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    starts: tuple[int, int, int]
    """Where the queries, the keys and the values start among a recurrent layer's channels."""
    decay_rates: Tensor
    step_bias: Tensor
    step_limits: tuple[float, float]
    skip: Tensor | None
    """A recurrent layer's skip connection: the share of each head's value that goes straight to output."""
    norm: Norm
    norm_group: int
    """The group size of the norm on a recurrent layer's output."""

    def check_activation(self) -> None:
        """Raises `NotFusable` unless the convolution's activation is SiLU, as the kernels assume."""
        if _ACTIVATIONS.get(self.activation) != "silu":
            raise NotFusable(f"the activation of the model's convolutions is {self.activation}, not silu")


class Mlp(NamedTuple):
    """A gated MLP: down(activation(gate) * up)."""

    gate: Projection
    up: Projection | None
    down: Projection
    activation: Activation


class LayerInputGate(NamedTuple):
    """An MLP whose gate multiplies a per-layer input embedding, in place of an up projection's output."""

    gate: Projection
    down: Projection
    activation: Activation
    layer: int


class Router(NamedTuple):
    """An MoE router, which chooses each token's experts and weighs them."""

    scores: Projection
    top_k: int
    renormalize: bool = True
    """Whether the router normalizes its chosen experts' weights to sum to one, before any scaling."""
    sigmoid: bool = False
    """Whether an MoE router scores the experts with a sigmoid, and not a softmax."""
    choice_bias: Tensor | None = None
    """A bias that is added to the router's scores to choose the experts, but not to weigh them."""
    scale: float = 1.0
    expert_scales: Tensor | None = None
    float32: bool = False
    """Whether an MoE router computes its scores in fp32, whatever the model's type."""


class BranchNorms(NamedTuple):
    """The separate norms of an MoE block that runs in parallel with a dense MLP."""

    router: Norm
    experts_input: Norm
    experts_output: Norm
    shared_output: Norm


class Moe(NamedTuple):
    """A mixture-of-experts (MoE) block."""

    router: Router
    experts: Any
    """The module that holds the experts, as marked by transformers' `use_experts_implementation`."""
    activation: Activation
    shared: Mlp | None = None
    """The shared expert, which runs on every token, if there is one."""
    shared_gate: Projection | None = None
    """The projection that gives the logit of the gate on an MoE block's shared expert."""
    norms: BranchNorms | None = None
    """The MoE block's own norms, if it runs in parallel with a dense MLP.

    If set, the sublayer's input norm is that MLP's alone.
    """


class Opaque(NamedTuple):
    """A stateless sublayer that the fused kernels don't implement, so only transformers' module runs it."""

    module: Any
    reason: str


Part = Attention | ShortConvolution | Recurrence | Mlp | LayerInputGate | Moe | Opaque


class Sublayer(NamedTuple):
    """One residual step of a layer, such as its attention or its MLP.

    residual = (residual + update_scale * output_norm(part(input_norm(residual)))) * residual_scale
    """

    part: Part
    input_norm: Norm | None
    output_norm: Norm | None = None
    update_scale: float = 1.0
    residual_scale: float | Tensor = 1.0


class LayerInputs(NamedTuple):
    """Input embeddings of which each layer has its own.

    Each is (norm(projection(embedding) * projection_scale) + table(token)) * scale.
    """

    table: nn.Embedding
    table_scale: float
    """The factor that the per-layer embedding table's module applies to its rows."""
    projection: Projection
    projection_scale: float
    norm: Norm
    scale: float
    image_token: int
    """The token whose per-layer embedding is used for an image's tokens."""


class Decoder(NamedTuple):
    """A language model, from its embeddings to its logits."""

    layers: Sequence[Sequence[Sublayer]]
    final_norm: Norm
    table_scale: float = 1.0
    """The factor that the embedding module itself applies to its rows."""
    embedding_scale: float = 1.0
    """The factor that the model applies to the output of its embedding module."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: LayerInputs | None = None

    @property
    def parts(self) -> list[Part]:
        return [sublayer.part for layer in self.layers for sublayer in layer]

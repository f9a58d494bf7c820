"""A fused GPU recurrent sublayer: the input projection, the scan, a gated norm and the output projection."""

from dataclasses import dataclass

from torch import Tensor

from formwork.engine.gpu.fused.body import PassInputs
from formwork.engine.gpu.fused.linear import Linear
from formwork.engine.gpu.fused.norm import Norm, normalize_gated
from formwork.engine.models.layers import ScanRule


@dataclass
class Recurrent:
    project: Linear
    """A recurrent layer's input projection, which gives its output gates and then its scan's inputs."""
    rule: ScanRule
    norm: Norm
    norm_group: int
    output: Linear

    def __call__(self, states: Tensor, inputs: PassInputs) -> Tensor:
        assert inputs.context.scan
        gates, mixed = self.project(states).tensor_split([len(self.norm.weight)], 1)
        scanned = inputs.context.scan(self.rule, mixed)
        return self.output(normalize_gated(scanned, gates, self.norm, self.norm_group, not self.rule.delta))

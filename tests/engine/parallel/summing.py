"""A runner that shows what reaches every rank. Other processes import it, so it imports little."""

import torch

from formwork.engine.protocols import RunnerInfo


class SummingRunner:
    def __init__(self, group):
        self._group = group
        self.info = RunnerInfo("sums", 9, 64, 8, 20 - group.rank.number, 8, 8)

    def forward(self, segments):
        return self._group.sum(torch.tensor([segment.start for segment in segments]))

    def forward_after(self, segments, sampled):
        return self._group.sum(sampled.clone())

"""The recurrence that Mamba2 and the gated delta rule share, in its chunked form.

For each head and token, with a state `S` of shape (key_dim, value_dim):

    S = exp(log_decay) * S
    S = S + outer(key, value)                       in Mamba2
    S = S + outer(key, beta * (value - key @ S))    under the delta rule
    output = query @ S
"""

from typing import NamedTuple

import torch
from torch import Tensor


class ScanInputs(NamedTuple):
    """The inputs of a recurrent scan in fp32, each (..., heads, dim).

    A token of zeros leaves the state alone.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    """The log of the state's decay at each token. Its last dimension is 1, like `beta`'s."""
    beta: Tensor | None = None


def scan_chunk(state: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Runs the recurrence over one chunk of each sequence, and returns the outputs and last states.

    The inputs have the shape (sequences, tokens, heads, dim).
    """
    query, key, value, log_decay = (each.transpose(1, 2) for each in inputs[:4] if each is not None)
    total = log_decay.cumsum(2)
    decay = total.exp()
    # How much of token j's update is left at token i. The exponent is cut first, as it overflows for j > i.
    between = (total - total.mT).tril().exp().tril()
    if inputs.beta is not None:
        beta = inputs.beta.transpose(1, 2)
        value = beta * (value - decay * (key @ state))
        if value.shape[2] > 1:
            overlaps = beta * (key @ key.mT) * between
            value = torch.linalg.solve_triangular(overlaps, value, upper=False, unitriangular=True)
    outputs = decay * (query @ state) + ((query @ key.mT) * between) @ value
    state = torch.addcmul((key * between[:, :, -1:].mT).mT @ value, decay[:, :, -1:], state)
    return outputs.transpose(1, 2), state

"""Sampling as a textbook gives it: one row, in float64, with a full sort."""

from collections import Counter

import numpy as np
import torch

from formwork.engine.protocols import Masks


def run(sampler, logits, rows, legal=None):
    """Samples some rows. `legal` has a boolean tensor for each constrained row, or None for a free one."""
    masks = None
    if legal is not None:
        # Masks in reverse order, so that a sampler must follow `Masks.rows`.
        constrained = [index for index, flags in enumerate(legal) if flags is not None][::-1]
        masks = Masks(sampler.mask_buffer(len(constrained)), [-1] * len(rows))
        for place, index in enumerate(constrained):
            masks.rows[index] = place
            # Bits beyond the vocabulary are set, and must be ignored.
            flags = np.pad(legal[index].numpy(), (0, -logits.shape[1] % 32), constant_values=True)
            masks.bits[place] = np.packbits(flags, bitorder="little").view(np.int32)
    return sampler.sample(logits.clone(), rows, masks)()


def only(vocab_size, *tokens):
    flags = torch.zeros(vocab_size, dtype=torch.bool)
    flags[list(tokens)] = True
    return flags


def logprobs(logits, row, legal=None):
    sampling, logits = row.sampling, logits.double().clone()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    for token in {*row.prompt, *row.output}:
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(row.output).items():
        logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    logits[list(row.banned)] = -torch.inf
    if legal is not None:
        logits[~legal] = -torch.inf
    return logits.log_softmax(0)


def probabilities(logits, row, legal=None):
    sampling, scores = row.sampling, logprobs(logits, row, legal)
    if sampling.temperature == 0 or sampling.top_k == 1:
        return only(len(scores), int(scores.argmax())).double()
    scores = scores / sampling.temperature
    if 0 < sampling.top_k < len(scores):
        scores[scores < scores.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        ranked = scores.sort(descending=True).values
        scores[scores < ranked[(ranked.softmax(0).cumsum(0) < sampling.top_p).sum()]] = -torch.inf
    kept = scores.softmax(0)
    kept[kept < sampling.min_p * kept.max()] = 0
    return kept / kept.sum()


def assert_drawn(token, logits, row, legal=None):
    """The token is kept, and its share of the CDF holds the row's uniform, up to float32's rounding."""
    expected = probabilities(logits, row, legal)
    assert token >= 0
    assert expected[token] > 0
    below = float(expected[:token].sum())
    assert below - 1e-5 <= row.uniform <= below + float(expected[token]) + 1e-5

"""Maps a checkpoint's tensor names to transformers' parameter names, by transformers' own rules."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from formwork.engine.weights.experts import group_experts, quantized_stack, stack_experts
from formwork.engine.weights.lazy import Experts, Reader
from formwork.engine.weights.methods.method import StoredMatrix
from formwork.engine.weights.quantized import dense
from formwork.engine.weights.skeleton import decoder_prefix

STACKING = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
"""transformers' weight conversions that only stack MoE experts, so each expert can stay quantized."""


def rename_weights(stored: Mapping[str, Reader], model: PreTrainedModel) -> dict[str, Reader | Experts]:
    """Returns a reader for each of the model's parameters, by name. Unused tensors are left out."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected, prefix = model.state_dict(), model.base_model_prefix
    weights: dict[str, Reader | Experts] = {}
    sources: dict[str, dict[str, list[Reader]]] = defaultdict(lambda: defaultdict(list))
    unknown: dict[str, Reader] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        reader = stored[key]
        if name not in expected:
            unknown[key] = reader
        elif isinstance(reader, StoredMatrix) and reader.is_stack:
            weights[name] = quantized_stack(reader, name, model)
        elif pattern is None:
            weights[name] = reader
        else:
            sources[name][pattern].append(reader)
    for name, readers in sources.items():
        weights |= _converted(name, by_pattern[next(iter(readers))], readers, model, expected[name])
    for key, projections in group_experts(unknown).items():
        name, _ = rename_source_key(key, renamings, [], prefix, expected)
        if name in expected and name not in weights:
            weights[name] = stack_experts(projections, name, model)
    return weights


def lift_language_model(
    weights: dict[str, Reader | Experts], outer: PreTrainedModel, language: PreTrainedModel
) -> dict[str, Reader | Experts]:
    """Gives a multimodal model's language layers the names that they have in a text-only model."""
    old, new = decoder_prefix(outer), f"{language.base_model_prefix}."
    return {
        new + name.removeprefix(old) if name.startswith(old) else name: weight
        for name, weight in weights.items()
    }


def _converted(
    name: str,
    converter: WeightConverter,
    readers: dict[str, list[Reader]],
    model: PreTrainedModel,
    expected: Tensor,
) -> dict[str, Reader | Experts]:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if steps in STACKING:
        return {name: stack_experts([readers[pattern] for pattern in converter.source_patterns], name, model)}
    if steps == [(Transpose, None)]:
        ((read,),) = readers.values()
        return {name: partial(_transposed, read, converter.operations[0], expected)}

    def convert(target: str) -> Tensor:
        fresh = deepcopy(converter)
        for pattern, part in readers.items():
            for read in part:
                fresh.add_tensor(name, name, pattern, dense(read()))
        result = fresh.convert(name, model=model, config=model.config)[target]
        return result[0] if isinstance(result, list) else result

    targets = [name.replace(converter.target_patterns[0], pattern) for pattern in converter.target_patterns]
    return {target: partial(convert, target) for target in targets}


def _transposed(read: Reader, step: Transpose, expected: Tensor) -> Tensor:
    """Reads stacked experts transposed, as a view, where transformers would copy them all."""
    tensor = dense(read())
    return (
        tensor
        if step.check_dims and tensor.shape == expected.shape
        else tensor.transpose(step.dim0, step.dim1)
    )

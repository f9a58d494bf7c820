"""Quantizes with llm-compressor, which writes the compressed-tensors format."""

from compressed_tensors.quantization import preset_name_to_scheme
from jobs import logits, model_class, run
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe, repack_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from torch.utils.data import DataLoader

IGNORED = ["lm_head", "re:.*(visual|vision|router).*", "re:.*[._]gate$", "re:.*in_proj_[ab]$"]


def produce(source, output, tokens, preset, calibrated=False, gptq=False, stacked=False, **weights):
    with load_quantizable_moe(model_class(source)):
        model = model_class(source).from_pretrained(source, dtype="float32")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    recipe = (GPTQModifier if gptq else QuantizationModifier)(config_groups={"all": scheme}, ignore=IGNORED)
    samples = DataLoader([{"input_ids": tokens[0]}]) if calibrated or gptq else None
    oneshot(model=model, recipe=recipe, dataset=samples, pipeline="basic" if samples else "datafree")
    expected = with_exact_activations(model, tokens)
    if stacked:
        from compressed_tensors import ModelCompressor

        ModelCompressor.from_pretrained_model(model).compress_model(model)
        repack_moe(model)
    model.save_pretrained(output, save_compressed=True)
    return expected


def with_exact_activations(model, tokens):
    """Stops a model from rounding its activations, since Formwork reads only the quantized weights."""
    schemes = [each.quantization_scheme for each in model.modules() if hasattr(each, "quantization_scheme")]
    stated = [scheme.input_activations for scheme in schemes]
    for scheme in schemes:
        scheme.input_activations = None
    expected = logits(model, tokens)
    for scheme, activations in zip(schemes, stated, strict=True):
        scheme.input_activations = activations
    return expected


run(produce)

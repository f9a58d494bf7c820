"""The tiny models that the producers quantize."""

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tests.engine.weights.families import family_model
from tests.engine.weights.models import SIZES, language_model

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_key_value_heads": 4, "vocab_size": 384}
"""The sizes of a tiny model that is wide enough for whole groups and blocks of 128."""
WITH_EXPERTS = (
    *("qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe", "gemma4_moe"),
    *("gpt_oss", "mixtral", "granite_moe", "granite4_h_moe"),
)


def save_source(name, folder):
    """Saves a tiny model to be quantized, and returns its folder. "wide" is a dense model."""
    if (path := folder / name).exists():
        return path
    model = language_model("qwen2", **WIDE) if name == "wide" else family_model(name)
    # Like a released model's, the values fit 16 bits, in which some producers store biases.
    model.half().float().save_pretrained(path)
    words = Tokenizer(WordLevel({f"t{token}": token for token in range(SIZES["vocab_size"])}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", eos_token="t2").save_pretrained(path)
    return path

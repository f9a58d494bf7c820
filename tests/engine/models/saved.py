"""Tiny models with a tokenizer, as folders that the engine can load."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.engine.models.tiny import IMAGE_TOKEN, tiny_model

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}</s>"
    "{% endfor %}assistant\n"
)
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_MARKERS = ["<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", *_TILES]


def tiny_tokenizer():
    """A token for each byte and for runs of line breaks, and the special ones where `tiny` has them."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ", *_MARKERS]
    pieces[IMAGE_TOKEN - 2 : IMAGE_TOKEN - 2] = ["<audio>", "<video>", "<image>"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([piece for piece in pieces if piece.startswith("<") and piece != "<"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=TEMPLATE)


def save_tiny_model(name, folder, **settings):
    """Saves a tiny model to a folder, and returns the model and its tokenizer."""
    tokenizer = tiny_tokenizer()
    sizes = (
        ["vocab_size", "vocab_size_per_layer_input"]
        if re.match("gemma4(?!_unified)", name)
        else ["vocab_size"]
    )
    model = tiny_model(name, **dict.fromkeys(sizes, len(tokenizer)) | settings)
    if hasattr(model.config, "boi_token_id"):
        model.config.boi_token_id, model.config.eoi_token_id = tokenizer.encode("<boi><eoi>")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer

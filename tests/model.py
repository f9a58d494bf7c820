"""The real model that the tests use."""

from functools import cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from formwork.grammar.vocabulary import Vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def load_vocabulary():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return Vocabulary(tokenizer, tokenizer.get_vocab_size(), [tokenizer.token_to_id("<|im_end|>")])

"""The pre-tokenizers' regexes, which split text into words. GGUF stores only a pre-tokenizer's name."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

MERGED_BY_SCORE, MERGED_BY_LIST = "llama", "gemma4"
"""The values of `tokenizer.ggml.model` for SentencePiece vocabularies, which need no split into words."""
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """The regexes that split text into words. Each splits the pieces that the one before left."""
    whole_words: bool = False
    """Whether the tokenizer takes a word that is in its vocabulary whole, ignoring the BPE merges."""
    adds_bos: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, as_bytes])


def _cl100k(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{CONTRACTION}|{LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACE}",)


def _o200k(number: str, ending: str = "") -> tuple[str]:
    words = rf"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACE}",)


_RULES = {
    "gpt-2 phi-2 mpt olmo trillion granite-docling mellum gigachat a.x-4.0": Splitting((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((DIGIT, GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": Splitting(_cl100k(DIGITS), True, adds_bos=True),
    "dbrx smaug-bpe": Splitting(_cl100k(DIGITS)),
    "qwen2 megrez deepseek-r1-qwen stablelm2 kormo": Splitting(_cl100k(DIGIT)),
    "qwen35": Splitting(_cl100k(DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": Splitting(_o200k(DIGIT), True, adds_bos=True),
    "gpt-4o llama4 kanana2": Splitting(_o200k(DIGITS, f"{CONTRACTION}?")),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)
    ),
}
SPLITTINGS = {name: rule for names, rule in _RULES.items() for name in names.split()}

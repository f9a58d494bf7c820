"""A GGUF file's vocabulary as a transformers tokenizer that splits text as llama.cpp does."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers import TokenizersBackend

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.gguf.splitting import MERGED_BY_LIST, MERGED_BY_SCORE, SPLITTINGS

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"
NAMED_TOKENS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
TURN_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<eos>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|return|>", "<|call|>"),
}
"""The texts of known end-of-turn tokens, since a GGUF file names only one end-of-sequence token."""
KEEP_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
"""The added tokens of Phi-3 that keep the whitespace after them. Its others swallow it."""


class GgufTokenizer(TokenizersBackend):
    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        # Passed as `tokenizer_object` it would be copied, which takes seconds for a large vocabulary.
        self._tokenizer = backend
        super().__init__(**settings)


def build_tokenizer(metadata: Metadata) -> GgufTokenizer:
    tokens, types = _tokens(metadata)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    named = {
        name: tokens[index]
        for name, index in metadata.renamed(NAMED_TOKENS, PREFIX).items()
        if 0 <= index < len(tokens)
    }
    kind = metadata[PREFIX + "model"]
    if kind == "gpt2":
        backend, adds_bos = _byte_level(metadata, vocabulary)
    elif kind in (MERGED_BY_SCORE, MERGED_BY_LIST):
        backend, adds_bos = _sentencepiece(metadata, vocabulary, types, named.get("unk_token")), True
    else:
        raise Unreadable(f"its kind, {kind}, is not supported")
    special = {*(tokens[index] for index in stop_tokens(metadata)), *named.values()}
    strips = kind == MERGED_BY_SCORE and metadata.architecture == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=token in special or token_type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in KEEP_SPACE_AFTER,
            )
            for token, token_type in zip(tokens, types, strict=True)
            if token in special or token_type not in (TokenType.NORMAL, TokenType.BYTE)
        ]
    )
    return GgufTokenizer(
        backend,
        add_bos_token=metadata.get(PREFIX + "add_bos_token", adds_bos),
        chat_template=_chat_template(metadata),
        clean_up_tokenization_spaces=False,
        **named,
    )


def stop_tokens(metadata: Metadata) -> list[int]:
    tokens = metadata.get(PREFIX + "tokens", [])
    by_text = {token: index for index, token in enumerate(tokens) if token in TURN_ENDS}
    if "<|return|>" in by_text:
        # In the Harmony format it ends a message, of which a reply has several.
        by_text.pop("<|end|>", None)
    declared = [metadata.get(f"{PREFIX}{name}_token_id", -1) for name in ("eos", "eot", "eom")]
    return [index for index in dict.fromkeys([*declared, *by_text.values()]) if 0 <= index < len(tokens)]


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Returns a GGUF vocabulary's tokens and their types, without the padding at its end."""
    tokens = metadata[PREFIX + "tokens"]
    types = metadata.get(PREFIX + "token_type") or [TokenType.NORMAL] * len(tokens)
    size = len(tokens)
    while types[size - 1] == TokenType.UNUSED and tokens[size - 1].startswith("[PAD"):
        size -= 1
    tokens, types = tokens[:size], types[:size]
    if len(set(tokens)) < size:
        # A vocabulary has one id for each text. As in llama.cpp, it is the last.
        last = {token: index for index, token in enumerate(tokens)}
        for index in set(range(size)) - set(last.values()):
            tokens[index], types[index] = f"[PAD{index}]", TokenType.UNUSED
    return tokens, types


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    if (name := metadata[PREFIX + "pre"]) not in SPLITTINGS:
        raise Unreadable(f"its pre-tokenizer, {name}, is not supported")
    splitting = SPLITTINGS[name]
    backend = Tokenizer(BPE(vocabulary, _stored_merges(metadata), ignore_merges=splitting.whole_words))
    if metadata.get(PREFIX + "normalizer.nfc"):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], types: list[int], unknown: str | None
) -> Tokenizer:
    has_merges = metadata[PREFIX + "model"] == MERGED_BY_LIST
    merges = _stored_merges(metadata) if has_merges else _merges_by_score(metadata, vocabulary, types)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(PREFIX + "add_space_prefix", True):
        encoding, decoding = [normalizers.Prepend(SPACE), *encoding], [*decoding, decoders.Strip(" ", left=1)]
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _merges_by_score(
    metadata: Metadata, vocabulary: dict[str, int], types: list[int]
) -> list[tuple[str, str]]:
    """Derives BPE merges from SentencePiece's scores: the highest first, and among equals the lowest id."""
    scores = metadata.get(PREFIX + "scores") or [0.0] * len(types)
    pieces = {
        token: -scores[index] for token, index in vocabulary.items() if types[index] == TokenType.NORMAL
    }
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=pieces.__getitem__)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _stored_merges(metadata: Metadata) -> list[tuple[str, str]]:
    return [
        (merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in metadata[PREFIX + "merges"]
    ]


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    if names := metadata.get("tokenizer.chat_templates"):
        return metadata.renamed({"default": key} | {name: f"{key}.{name}" for name in names})
    return metadata.get(key)

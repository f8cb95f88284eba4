"""The tokenizers that previews, truncation and training share, built from bundled files. They add no markers."""

import gzip
import json
from functools import cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

START = 49406
END = 49407
COMMA = 267  # CLIP's
T5_END = 1
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def bundled(name: str) -> str:
    return gzip.decompress((Path(__file__).parent / f"{name}.gz").read_bytes()).decode("utf-8")


def _merges(name: str) -> list[tuple[str, str]]:
    halves = bundled(f"{name}/merges.txt").split()
    return list(zip(halves[::2], halves[1::2], strict=True))


def clip_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Token ids and merges. The ids follow from the order of the merges."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = _merges("clip")
    tokens = [*letters, *(f"{c}</w>" for c in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return {token: number for number, token in enumerate(tokens)}, merges


def qwen_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    merges = _merges("qwen")
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    return {token: number for number, token in enumerate(tokens)}, merges


@cache
def clip_tokenizer() -> Tokenizer:
    """A marker typed in a caption stays text."""
    tokenizer = Tokenizer(models.BPE(*clip_vocabulary(), end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


@cache
def t5_tokenizer() -> Tokenizer:
    stored = json.loads(bundled("t5/tokenizer.json"))
    return Tokenizer.from_str(json.dumps(stored | {"added_tokens": [], "post_processor": None}))


@cache
def qwen_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(*qwen_vocabulary()))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


# Those that captions are counted and cut with.
TOKENIZERS = {"clip": clip_tokenizer, "t5": t5_tokenizer, "qwen": qwen_tokenizer}
KEEPS_SPACES = ("qwen",)  # a word behind a space has other tokens than the same word at the start


def hard_cut(text: str, limit: int, name: str) -> str:
    """The part of `text` that its first `limit` tokens cover."""
    offsets = TOKENIZERS[name]().encode(text).offsets
    if len(offsets) <= limit:
        return text
    if name == "clip":
        return text[: offsets[limit - 1][1]]
    short = text[: offsets[limit][0]].rstrip()  # T5's mark for a word's start shares its first letter's place
    while len(TOKENIZERS[name]().encode(short)) > limit:  # and half a word may split otherwise
        short = short[:-1].rstrip()
    return short


def word_cut(text: str, limit: int, name: str) -> str:
    """The most whole words within `limit` tokens. Text without spaces, such as Chinese, is cut between characters."""
    end = len(hard_cut(text, limit, name))
    while True:
        space = text.rfind(" ", 0, end + 1)
        short = text[: space if space > 0 else end].rstrip(", ")
        if len(TOKENIZERS[name]().encode(short)) <= limit:
            return short
        end = len(short) - 1

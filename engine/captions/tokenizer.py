"""CLIP's tokenizer, built from the bundled merges: the one that previews, truncation and training share."""

import gzip
from functools import cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

START, END, COMMA = 49406, 49407, 267
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


def clip_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Token ids and merges. The ids follow from the order of the merges."""
    text = gzip.decompress((Path(__file__).parent / "clip" / "merges.txt.gz").read_bytes()).decode("utf-8")
    halves = text.split()
    merges = list(zip(halves[::2], halves[1::2], strict=True))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{c}</w>" for c in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return {token: number for number, token in enumerate(tokens)}, merges


@cache
def clip_tokenizer() -> Tokenizer:
    """It adds no markers, and a marker typed in a caption stays text."""
    tokenizer = Tokenizer(models.BPE(*clip_vocabulary(), end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def hard_cut(text: str, limit: int) -> str:
    """The part of `text` that its first `limit` tokens cover."""
    offsets = clip_tokenizer().encode(text).offsets
    return text if len(offsets) <= limit else text[: offsets[limit - 1][1]]


def word_cut(text: str, limit: int) -> str:
    """The most whole words within `limit` tokens. Text without spaces, such as Chinese, is cut between characters."""
    end = len(hard_cut(text, limit))
    while True:
        space = text.rfind(" ", 0, end + 1)
        short = text[: space if space > 0 else end].rstrip(", ")
        if len(clip_tokenizer().encode(short)) <= limit:
            return short
        end = len(short) - 1

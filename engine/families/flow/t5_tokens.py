"""The tokens of a model that reads T5's and those of a second tokenizer."""

from collections.abc import Iterable

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ...captions.draw import Draw
from ...captions.limit import NO_TOKEN
from ...captions.tokenizer import T5_END, t5_tokenizer
from ...settings.tokenizers import T5_TOKENS


def t5_and_second(draws: Iterable[Draw], count: int, second: Tokenizer, most: int) -> Tensor:
    """T5's ids with their end marker, and at most so many of the second tokenizer's: both of the whole caption."""
    tokens = torch.full((count, 2, max(most, T5_TOKENS + 1)), NO_TOKEN)
    for rows, draw in zip(tokens, draws, strict=True):
        found = [*t5_tokenizer().encode(draw.caption).ids, T5_END], second.encode(draw.caption).ids[:most]
        for row, values in zip(rows, found, strict=True):
            row[: len(values)] = torch.tensor(values)
    return tokens

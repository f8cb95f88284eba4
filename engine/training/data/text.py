"""Encoding captions between steps. Their states wait in RAM until they are needed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ...families.model import Conditioning, Model
from ..batch import with_text_length
from ..predictor import Predictor
from .room import Room, in_halves_if_needed


def encode_groups(
    predictor: Predictor, groups: Sequence[Tensor], at_once: int, room: Room | None = None
) -> list[Conditioning]:
    """For each group of captions' tokens. `at_once` captions are encoded together, or fewer if the card runs out."""
    parts = []
    for tokens in torch.cat(list(groups)).split(at_once):
        encode = partial(in_halves_if_needed, partial(_encode, predictor), tokens)
        parts += room.between_steps(encode) if room else encode()
    whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    texts = []
    start = 0
    for tokens in groups:
        text = {name: tensor[start : start + len(tokens)] for name, tensor in whole.items()}
        texts.append(_without_padding(predictor.model, text, tokens))
        start += len(tokens)
    return texts


def encode_each(predictor: Predictor, tokens: Tensor, room: Room | None = None) -> Iterator[Conditioning]:
    rows = predictor.hardware.text_window(predictor.model.text_window)
    at_once = math.ceil(rows / tokens.shape[1])
    for window in tokens.split(at_once):
        yield from encode_groups(predictor, window.split(1), at_once, room)


def _without_padding(model: Model, text: Conditioning, tokens: Tensor) -> Conditioning:
    """The padding of a masked text changes no result, and every block would still compute with it."""
    length = model.text_length(tokens)
    return with_text_length(text, length) if length else text


def _encode(predictor: Predictor, tokens: Tensor) -> Conditioning:
    with torch.no_grad():
        return {name: tensor.cpu() for name, tensor in predictor.encode(tokens).items()}

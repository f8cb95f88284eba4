"""The tokenizers that captions can be counted with. Each family names its own; captions/tokenizer.py builds them."""

from typing import NamedTuple

CHUNK_TOKENS = 75  # CLIP's, without its markers
T5_TOKENS = 511  # without the end marker
QWEN_TOKENS = 500  # the models read 512, of which their chat templates take up to 12
DEFAULT_TOKENIZER = "clip"  # while no model is known


class TokenLimits(NamedTuple):
    chunk: int  # the tokens that its text encoder reads at once
    most: int


TOKEN_LIMITS = {
    "clip": TokenLimits(CHUNK_TOKENS, 4 * CHUNK_TOKENS),
    "t5": TokenLimits(T5_TOKENS, T5_TOKENS),
    "qwen": TokenLimits(QWEN_TOKENS, QWEN_TOKENS),
}

"""The one rule for whether a caption holds a trigger."""

import re
from functools import lru_cache

from .caption import Caption

# Chinese and Japanese have no spaces, so their letters may touch a whole word.
_WORD_PART = r"(?:[^\W\u3040-\u9fff]|-)"


@lru_cache(maxsize=256)
def whole_word(words: str) -> re.Pattern[str]:
    """Finds them in any letter case, but not in `ohwx2`, `ohwx_coat` or `ohwx-style`."""
    return re.compile(rf"(?<!{_WORD_PART}){re.escape(words)}(?!{_WORD_PART})", re.IGNORECASE)


def fixed_texts(caption: Caption) -> list[str]:
    """Its main prompts and sentences, which no shuffle moves and no tag dropout drops."""
    if not (caption.kinds or caption.more_mains):
        return [caption.main]
    return [piece.text for piece in caption.body if piece.is_main or piece.is_sentence]

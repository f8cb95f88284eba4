"""What a kohya subset's prefix, suffix and separators make of a caption."""

from typing import Any

from ...captions.caption import BARS, JOINER, Caption, as_line, clean
from .layers import Layer
from .reader import Reader


def as_kohya_reads(reader: Reader, caption: Caption, layers: list[Layer], values: dict[str, Any]) -> Caption:
    """kohya joins the prefix and the suffix to the text with a space, and only then looks for separators."""
    prefix = values.get("caption_prefix", "")
    suffix = values.get("caption_suffix", "")
    bars = values.get("keep_tokens_separator") or BARS
    texts = [layer.text for layer in layers if layer.caption]
    if len(texts) == 1 and texts[0] is not None:
        text = texts[0]
    else:
        text = as_line(caption, reader.separator)
    if prefix or suffix or bars != BARS:
        lines = [line for line in text.split("\n") if line.strip()]
        text, *lines = (f"{prefix} {one} {suffix}".replace(bars, BARS) for one in (text.strip(), *lines))
        weights = dict(zip(caption.tags, caption.weights, strict=True))
        read = reader.parse(text)
        read = read._replace(weights=tuple(weights.get(tag, 1.0) for tag in read.tags))
        parsed_lines = tuple(map(reader.parse, lines)) if caption.lines else ()
        caption = caption.with_text(read)._replace(lines=parsed_lines)
    if BARS in text and caption.keep_tags:  # the bars take the place of keep_tokens
        caption = caption._replace(keep_tags=0)
    glue = values.get("secondary_separator")
    return _unglued(caption, glue) if glue else caption


def _unglued(caption: Caption, glue: str) -> Caption:
    """Tags that are glued together move as one, and are trained with commas between them."""

    def unglued(text: str) -> str:
        return JOINER.join(filter(None, map(clean, text.split(glue))))

    tags = tuple(map(unglued, caption.tags))
    lines = tuple(_unglued(line, glue) for line in caption.lines)
    return caption._replace(main=unglued(caption.main), tags=tags, tail=unglued(caption.tail), lines=lines)

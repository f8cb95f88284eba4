"""What one file says about an image, and how several such layers merge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..captions.caption import Caption, check_tag_count
from ..settings import SETTINGS, Setting
from .dataset import Example

OPTIONS = {
    option.name: option
    for option in (
        Setting("multiply", float, 1.0, "Draws per epoch. A fraction is a chance.", 0, 10_000),
        Setting("cond_dropout", float, 0.0, "The chance of an empty caption.", 0, 1),
        SETTINGS["flip_p"],
        Setting("loss_scale", float, 1.0, "How much the image counts.", 0, 1000),
        Setting("batch_id", str, None, "Only images with the same one share a batch."),
        Setting("shuffle_tags", bool, False, "Overrides the run's setting."),
        Setting("max_caption_length", int, None, "In characters.", 1, 10**9),
    )
}


class Layer(NamedTuple):
    caption: Caption | None  # None says nothing; an empty caption file gives an empty caption
    options: dict[str, Any]  # fields of Example and Caption


def merge(name: str, path: str, layers: Sequence[Layer]) -> Example:
    """Layers come strongest first."""
    options = {key: value for layer in reversed(layers) for key, value in layer.options.items()}
    captions = [layer.caption for layer in layers if layer.caption is not None]
    caption = captions[0]
    if len(captions) > 1:
        place, lines = next(((n, c.lines) for n, c in enumerate(captions) if c.lines), (0, ()))
        lines = tuple(_merge_captions([*captions[:place], line, *captions[place + 1 :]]) for line in lines)
        caption = _merge_captions(captions)._replace(lines=lines)
    if overrides := {key: options.pop(key) for key in list(options) if key in Caption._fields}:
        caption = caption._replace(**overrides)
    return Example(name, path, caption, **options)


def _merge_captions(captions: Sequence[Caption]) -> Caption:
    main = next((caption.main for caption in captions if caption.main), "")
    tail = next((caption.tail for caption in captions if caption.tail), "")
    tags: list[str] = []
    weights: list[float] = []
    for caption in captions:
        named = {"", main, tail, *tags}
        # A main prompt or tail that loses becomes a tag, so that no text is lost.
        for tag, weight in zip((caption.main, *caption.tags, caption.tail), (1.0, *caption.weights, 1.0), strict=True):
            if tag not in named:
                tags.append(tag)
                weights.append(weight)
    check_tag_count(len(tags))
    return Caption(main, tuple(tags), tuple(weights), tail, weighted=any(caption.weighted for caption in captions))


def own(layer: Layer) -> Layer:
    """An image's own YAML: where it lists tags, the caption is a weighted one."""
    return (
        layer._replace(caption=layer.caption._replace(weighted=True)) if layer.caption and layer.caption.tags else layer
    )

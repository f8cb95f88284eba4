"""What one file says about an image, and how several such layers merge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...captions.caption import Caption, Kind, Piece
from ...settings import SETTINGS, Setting
from ..dataset import Example

OPTIONS = {
    option.name: option
    for option in (
        Setting("multiply", float, 1.0, "Draws per epoch. A fraction is a chance.", 0, 10_000),
        Setting("cond_dropout", float, 0.0, "The chance of an empty caption.", 0, 1),
        SETTINGS["flip_p"],
        Setting("loss_scale", float, 1.0, "How much the image counts.", 0, 1000),
        Setting("batch_id", str, None, "Only images with the same one share a batch."),
        Setting("shuffle_tags", bool, False, "Overrides the run's setting."),
        Setting("use_keep_tags", bool, False, "keep_tags holds in this weighted caption too."),
        Setting("max_caption_length", int, None, "In characters.", 1, 10**9),
    )
}


class Layer(NamedTuple):
    caption: Caption | None  # None says nothing; an empty caption file gives an empty caption
    options: dict[str, Any]  # fields of Example and Caption
    text: str | None = None  # that the caption was read from, unless it was YAML


def merge(name: str, path: str, layers: Sequence[Layer], shared: Sequence[Layer] = ()) -> Example:
    """The image's own layers and those of its folders, each strongest first."""
    options = {key: value for layer in reversed([*layers, *shared]) for key, value in layer.options.items()}
    captions = [layer.caption for layer in layers if layer.caption is not None]
    folders = [layer.caption for layer in shared if layer.caption is not None]
    if len(captions) == 1 and not folders:
        caption = captions[0]
    else:
        place, lines = next(((n, c.lines) for n, c in enumerate(captions) if c.lines), (0, ()))
        lines = tuple(_merge_captions([*captions[:place], line, *captions[place + 1 :]], folders) for line in lines)
        caption = _merge_captions(captions, folders)._replace(lines=lines)
    if overrides := {key: options.pop(key) for key in list(options) if key in Caption._fields}:
        caption = caption._replace(**overrides)
    return Example(name, path, caption, **options)


def _merge_captions(captions: Sequence[Caption], folders: Sequence[Caption]) -> Caption:
    """Folders' main prompts stand first, outermost first. One of the image's own that loses becomes a tag."""
    leading = [caption.body[0] for caption in reversed(folders) if caption.main]
    leading += [caption.body[0] for caption in captions if caption.main][:1]
    body = list({piece.text: piece for piece in leading}.values()) or [Piece("")]
    tail = next((caption.tail for caption in captions if caption.tail), "")
    for caption in [*captions, *folders]:
        named = {"", tail, *(piece.text for piece in body)}
        pieces = [*caption.body, Piece(caption.tail)]
        body = _with_pieces(body, [piece._replace(is_main=False) for piece in pieces if piece.text not in named])
    return Caption.of(body, tail)._replace(weighted=any(caption.weighted for caption in captions))


def _with_pieces(body: list[Piece], pieces: list[Piece]) -> list[Piece]:
    """Tags alone join the last list of tags: before its full stop, and before the sentences behind it."""
    ends = [place + 1 for place, piece in enumerate(body) if not piece.is_sentence and not piece.is_main]
    if not ends or any(piece.kind != Kind.TAG for piece in pieces):
        return body + pieces
    end = ends[-1]
    return [*body[:end], *(piece._replace(kind=body[end - 1].kind) for piece in pieces), *body[end:]]


def own(layer: Layer) -> Layer:
    """An image's own YAML: where it lists tags, the caption is a weighted one."""
    if layer.caption and layer.caption.tags:
        return layer._replace(caption=layer.caption._replace(weighted=True))
    return layer

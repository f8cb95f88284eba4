"""Changing one image's caption in its own files. What folder files add is shown, and never copied."""

import hashlib
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from ..captions.caption import JOINER, Caption, check_tag_count, clean, even, parse_caption, split_tags
from ..errors import TagloomError
from ..files import numbered, publishing, read_bytes
from ..settings import Setting
from .dataset import Dataset
from .folder import NO_CAPTIONS, surroundings
from .layers import merge
from .reader import TEXT, YAML, Reader, sidecar_paths
from .yaml_writing import with_caption

BACKUP = ".tagloom-backup"
_WEIGHT = Setting("A weight", float, 1.0, "")
_WEIGHTED = re.compile(r"(.*\S) +[*×] *([-+]?[\d.,]+(?:e[-+]?\d+)?)")


@dataclass(frozen=True)
class Sidecars:
    image: str
    own: Caption
    inherited: list[str]
    yamls: dict[str, str]  # their text, by path
    texts: list[str]
    in_yaml: bool  # a YAML file holds part of the caption
    separator: str | None
    stamp: str  # of their content

    @classmethod
    def read(cls, dataset: Dataset, image: str) -> "Sidecars":
        folders = [s for s in dataset.sources if Path(image).is_relative_to(str(s.data)) and os.path.isdir(str(s.data))]
        if not folders:
            raise TagloomError("This dataset is a list or a config file", "To edit captions, load the image folder.")
        reader = Reader(folders[-1], root := str(folders[-1].data), {})
        files, shared, words, listed = surroundings(reader, root, image)
        if listed:
            raise TagloomError("This image is in a metadata file", "Edit its caption there.")
        yamls, texts = (sidecar_paths(files, os.path.basename(image), suffixes) for suffixes in (YAML, TEXT))
        layers = reader.sidecars(files, os.path.basename(image))
        whole = reader.example(image, layers, shared, words).caption
        if any(layer.caption for layer in layers):
            own = merge("", image, layers).caption
        else:  # its name's or its folder's words count only while it has no file, so they are offered as its own
            own = Caption() if any(layer.caption for layer in shared) else whole
            own = words or own
        stamp = hashlib.sha256(ascii([(path, read_bytes(path)) for path in yamls + texts]).encode()).hexdigest()
        in_yaml = any(layer.caption for layer in layers[: len(yamls)])
        inherited = [piece for piece in whole.pieces if piece not in own.pieces]
        return cls(image, own, inherited, {p: reader.text(p) for p in yamls}, texts, in_yaml, reader.separator, stamp)

    @property
    def tag_lines(self) -> str:
        pairs = zip(self.own.tags, self.own.weights, strict=True)
        weights = ((tag, repr(w).removesuffix(".0") * (w != 1 or bool(_WEIGHTED.fullmatch(tag)))) for tag, w in pairs)
        return "\n".join(f"{tag} * {weight}" if weight else tag for tag, weight in weights)

    def edited(self, main: str, tag_lines: str, tail: str) -> Caption:
        """From what the editor holds: a tag on each line, with ` * weight` behind it unless that is 1."""
        main, tail, tags = clean(main), clean(tail), {}
        for line in map(clean, tag_lines.splitlines()):
            text, weight = found.groups() if (found := _WEIGHTED.fullmatch(line)) else (line, "1")
            for tag in [text] if text in self.own.tags else split_tags(text, self.separator):
                if tag not in (main, tail):
                    tags[tag] = _WEIGHT.parse(weight)
        check_tag_count(len(tags))
        return Caption(main, tuple(tags), tuple(tags.values()), tail)

    def save(self, caption: Caption, stamp: str) -> str:
        """`stamp` is that of the files when the editing began. Returns what was done, in words."""
        if stamp != self.stamp:
            raise TagloomError("its caption changed on disk meanwhile", "Press Revert, then edit again.", self.image)
        if _content(caption) == _content(self.own):
            return "Nothing has changed."
        text = _as_text(caption, self.separator)
        as_yaml = bool(caption.pieces) and (self.in_yaml or text is None)
        if as_yaml and caption.tail:
            raise TagloomError("This caption needs a YAML file, which has no ending", "Move the ending into the tags.")
        # Only one file may hold the caption, since the reader would merge them.
        contents: dict[str, str | None] = dict.fromkeys(self.texts)
        if self.in_yaml:
            contents |= {path: with_caption(path, old, Caption()) for path, old in self.yamls.items()}
        if as_yaml:
            target = next(iter(self.yamls), None) or self._new_file(".yaml")
            content = with_caption(target, self.yamls.get(target, ""), caption)
        else:
            target, content = next(iter(self.texts), None) or self._new_file(".txt"), f"{text}\n"
        contents.pop(target, None)
        backup = _replace_files({target: content} | contents)
        weighted = as_yaml and not self.in_yaml
        return (
            f"Saved to {os.path.basename(target)}."
            + " Its tags are now shuffled by weight." * weighted
            + " The text file has moved to the backup." * (as_yaml and bool(self.texts))
            + f" The earlier version is in {backup}" * bool(backup)
        )

    def _new_file(self, suffix: str) -> str:
        stem = os.path.splitext(self.texts[0] if self.texts else self.image)[0]
        return (self.image if os.path.basename(stem).lower() in NO_CAPTIONS else stem) + suffix


def _content(caption: Caption) -> tuple[object, ...]:
    return caption.main, caption.tags, caption.weights, caption.tail


def _as_text(caption: Caption, separator: str | None) -> str | None:
    """A line that reads back as this caption, if there is one."""
    joiner = f"{separator} " if separator else JOINER
    marked = f"{caption.main} ||| {joiner.join(caption.tags)}" + f" ||| {caption.tail}" * bool(caption.tail)
    lines = (joiner.join(caption.pieces), marked) if caption.weights == even(len(caption.tags)) else ()
    return next((line for line in lines if _content(parse_caption(line, separator)) == _content(caption)), None)


def _replace_files(contents: dict[str, str | None]) -> Path | None:
    """None removes a file. Returns the folder with copies of those that were there."""
    backup, paths = None, list(map(Path, contents))
    try:
        if existing := [path for path in paths if path.exists()]:
            names = numbered(paths[0].parent / BACKUP, time.strftime("%Y-%m-%d %H.%M.%S"))
            with publishing(backup := next(name for name in names if not name.exists())) as scratch:
                scratch.mkdir()
                for path in existing:
                    shutil.copyfile(path, scratch / path.name)
        for path, content in zip(paths, contents.values(), strict=True):
            if content is None:
                path.unlink()
            else:
                with publishing(path) as scratch:
                    scratch.write_text(content, encoding="utf-8")
    except OSError as error:
        remedy = "Close programs that hold it, and check the folder's permissions."
        raise TagloomError(f"cannot be written ({error.strerror})", remedy, paths[0]) from None
    return backup

"""Changing one image's caption in its own files. What folder files add is shown, and never copied."""

import hashlib
import os
import re
import shutil
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ...captions.caption import BARS, Caption, Kind, Piece, as_line, clean, even, split_tags, written
from ...errors import TagloomError
from ...files import numbered, publishing, read_bytes
from ...settings import Setting
from ..dataset import Dataset
from ..formats.folder import surroundings
from ..formats.layers import merge
from ..formats.reader import YAML, Reader, sidecar_paths
from ..formats.side_files import NO_CAPTIONS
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
    reader: Reader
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
        yamls, texts = (
            sidecar_paths(files, os.path.basename(image), suffixes)
            for suffixes in (YAML, reader.settings.caption_suffixes)
        )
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
        return cls(image, own, inherited, {p: reader.text(p) for p in yamls}, texts, in_yaml, reader, stamp)

    @property
    def tag_lines(self) -> str:
        pairs = zip(self.own.tags, self.own.weights, strict=True)
        weights = (
            (tag, (repr(w).removesuffix(".0") if w != 1 or bool(_WEIGHTED.fullmatch(tag)) else "")) for tag, w in pairs
        )
        return "\n".join(f"{tag} * {weight}" if weight else tag for tag, weight in weights)

    def edited(self, main: str, tag_lines: str, tail: str) -> Caption:
        """From what the editor holds: a tag on each line, with ` * weight` behind it unless that is 1."""
        main = clean(main)
        tail = clean(tail)
        pieces: dict[str, Piece] = {}
        for line in map(clean, tag_lines.splitlines()):
            text, weight = found.groups() if (found := _WEIGHTED.fullmatch(line)) else (line, "1")
            for piece in self._pieces(text):
                if piece.text not in (main, tail):
                    pieces[piece.text] = piece._replace(weight=_WEIGHT.parse(weight), is_main=False)
        first, *others = self._pieces(main) or [Piece("")]
        body = [Piece(main) if others else first, *pieces.values()]
        # A new tag belongs to the list that it stands in, and so before that list's full stop.
        runs = [list(run) for _, run in groupby(body, lambda piece: piece.is_sentence)]
        body = [
            piece._replace(kind=Kind.STOPPED) if any(other.kind == Kind.STOPPED for other in run) else piece
            for run in runs
            for piece in run
        ]
        caption = Caption.of(body, tail)
        if any(piece.is_sentence for piece in body) and not self.in_yaml and caption.weights == even(len(caption.tags)):
            return self.reader.parse(as_line(caption, self.reader.separator))  # what is a sentence depends on the rest
        return caption

    def _pieces(self, line: str) -> list[Piece]:
        """A line that was there stays what it was."""
        if known := [piece for piece in self.own.body if piece.text == line]:
            return known[:1]
        if self.in_yaml:
            return list(map(Piece, split_tags(line, self.reader.separator)))
        return [piece for piece in self.reader.parse(line).body if piece.text]

    def save(self, caption: Caption, stamp: str) -> str:
        """`stamp` is that of the files when the editing began. Returns what was done, in words."""
        if stamp != self.stamp:
            raise TagloomError("its caption changed on disk meanwhile", "Press Revert, then edit again.", self.image)
        if _content(caption) == _content(self.own):
            return "Nothing has changed."
        text = _as_text(caption, self.reader)
        as_yaml = bool(caption.pieces) and (self.in_yaml or text is None)
        if as_yaml and caption.tail:
            raise TagloomError("This caption needs a YAML file, which has no ending", "Move the ending into the tags.")
        if as_yaml and any(piece.is_sentence for piece in caption.body[1:]):
            remedy = "Leave out the weights, or move the sentences into the main prompt."
            raise TagloomError("This caption needs a YAML file, where its sentences would be shuffled", remedy)
        # Only one file may hold the caption, since the reader would merge them.
        contents: dict[str, str | None] = dict.fromkeys(self.texts)
        if self.in_yaml:
            contents |= {path: with_caption(path, old, Caption()) for path, old in self.yamls.items()}
        if as_yaml:
            target = next(iter(self.yamls), None) or self._new_file(".yaml")
            content = with_caption(target, self.yamls.get(target, ""), caption)
        else:
            target = next(iter(self.texts), None) or self._new_file(self.reader.settings.caption_suffixes[0])
            content = f"{text}\n"
        contents.pop(target, None)
        backup = _replace_files({target: content} | contents)
        weighted = as_yaml and not self.in_yaml
        return (
            f"Saved to {os.path.basename(target)}."
            + (" Its tags are now shuffled by weight." if weighted else "")
            + (" The text file has moved to the backup." if as_yaml and bool(self.texts) else "")
            + (f" The earlier version is in {backup}" if backup else "")
        )

    def _new_file(self, suffix: str) -> str:
        stem = os.path.splitext(self.texts[0] if self.texts else self.image)[0]
        return (self.image if os.path.basename(stem).lower() in NO_CAPTIONS else stem) + suffix


def _content(caption: Caption) -> tuple[object, ...]:
    return caption.main, caption.tags, caption.weights, caption.tail


def _as_text(caption: Caption, reader: Reader) -> str | None:
    """A line that reads back as this caption, if there is one."""
    if caption.weights != even(len(caption.tags)):
        return None
    plain = as_line(caption, reader.separator)
    marked = f"{caption.main} {BARS} {written(caption.body[1:], reader.separator)}"
    return next((line for line in (plain, marked) if _content(reader.parse(line)) == _content(caption)), None)


def _replace_files(contents: dict[str, str | None]) -> Path | None:
    """None removes a file. Returns the folder with copies of those that were there."""
    backup = None
    paths = list(map(Path, contents))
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

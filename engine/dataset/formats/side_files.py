"""What other trainers, taggers, downloaders and systems leave in a folder: what to pass over, and what to name."""

import os
from collections.abc import Collection

from ...errors import Problem
from .disk import Listing, spelling
from .layers import OPTIONS
from .reader import TEXT, YAML, Reader

OPTION_FILES = [name for name in OPTIONS if name not in ("max_caption_length", "use_keep_tags")]
NO_CAPTIONS = {"global", "local", "readme", "license", *OPTION_FILES}
_FOLDERS = {
    *("@eadir", "@__thumb", "#recycle", "@recycle", "#snapshot", "@recently-snapshot"),  # Synology's and QNAP's
    *("$recycle.bin", "recycler", "system volume information", "lost+found"),
    *("_latent_cache", "_t_e_cache", "_clip_vision_cache", "_controls"),  # ai-toolkit's
}
_CACHES = {"metadata_cache.json"}  # kohya's
_PICTURES = {
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".exr", ".hdr", ".svg"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
    *(".kra", ".clip", ".xcf", ".sai", ".sai2", ".procreate", ".psb"),
    *(".mp4", ".webm", ".mov", ".mkv", ".avi"),
}
_LISTS = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}
_CAPTIONS = {
    *TEXT,
    *(".json", ".xml", ".tag", ".tags", ".wd", ".wd14", ".cap", ".captions", ".text", ".prompt"),
    *(".md", ".rtf", ".doc", ".docx", ".odt"),
}
_REMEDIES = {
    "picture": "Save such pictures as PNG or JPEG, or they are not trained.",
    "caption": "To train its text, put that into the image's caption file.",
    "list": "If it holds your captions, give that file as the dataset.",
}


def is_side_folder(name: str) -> bool:
    return name.lower() in _FOLDERS


def note_unread(reader: Reader, files: Listing, images: Collection[str]) -> None:
    """Name all that looks like a picture or a caption, and has not been read."""
    image_names = {spelling(image).lower() for image in images}
    stems = image_names | {name.rpartition(".")[0] for name in image_names}
    unread: dict[tuple[str, str], list[str]] = {}
    for name in sorted(set(files.files).difference(images)):
        path = os.path.join(files.folder, name)
        if path in reader.read_files or name.lower() in _CACHES:
            continue
        stem, suffix = os.path.splitext(spelling(name).lower())
        if suffix in _PICTURES:
            unread.setdefault(("picture", suffix), []).append(path)
        elif suffix in _CAPTIONS and stem in stems:
            unread.setdefault(("caption", suffix), []).append(path)
        elif suffix in _LISTS:
            unread.setdefault(("list", suffix), []).append(path)
        elif suffix in TEXT + YAML and stem not in NO_CAPTIONS:
            problem = Problem(
                "a caption without an image", "Name it like its image, or remove it.", path, kind="orphan"
            )
            # a.txt.txt is what Notepad saves when Windows hides extensions.
            if stem.rpartition(".")[0] in stems:
                reader.warnings.append(problem)
            else:
                reader.remarks.append(problem)
    for (kind, suffix), (first, *others) in unread.items():
        cause = f"this {kind} is not read"
        if others:
            cause += f", nor {len(others)} more {suffix} beside it ({_some(others)})"
        reader.warnings.append(Problem(cause, _REMEDIES[kind], first, kind="unread"))


def _some(paths: list[str]) -> str:
    names = [os.path.basename(path) for path in paths[:3]]
    return ", ".join(names if len(paths) <= 3 else [*names, "…"])

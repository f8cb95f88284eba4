"""Reading the text files that people write, and writing files that are never seen half done."""

import codecs
import errno
import os
import re
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from .errors import TagloomError

MAX_TEXT_BYTES = 1_000_000
DEFAULT_ENCODING = "cp1252"
_UNFINISHED = ".unfinished-"
# Windows neither renames nor removes a file that a program has open or mapped. Virus scanners soon let go.
_PATIENCE = 5  # seconds
_PATIENCE_FOR_NEW_FILES = 60  # only a scanner can hold those, and a state may be gigabytes


class FileInUse(TagloomError, PermissionError):
    def __init__(self, path: Path) -> None:
        super().__init__("in use or write-protected", "Close the program that has it open, and try again.", path)
        self.strerror = self.problem.cause


class DiskFull(TagloomError):
    pass


def write_error(error: OSError, path: str | Path, then: str = "") -> TagloomError:
    """With the remedy that fits its cause, and `then` behind that."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull("cannot be written, as its disk is full", f"Free some space there. {then}".strip(), path)
    if isinstance(error, PermissionError):
        remedy = "Close programs that hold it, and check the folder's permissions."
    else:
        remedy = "Check its name, and that its drive is connected and can be written to."
    return TagloomError(f"cannot be written ({error.strerror})", f"{remedy} {then}".strip(), path)


def typed_path(text: str | Path) -> Path:
    """An absolute path from what someone typed. Explorer's "Copy as path" adds quotes."""
    return Path(os.path.abspath(os.path.expanduser(str(text).strip().strip('"'))))


def cache_folder() -> Path:
    return typed_path(os.environ.get("TAGLOOM_CACHE") or "~/.cache/tagloom")


def home_folder() -> Path:
    """For what cannot be made again. It is platformdirs' user_data_dir, a package that some hosts lack."""
    if named := os.environ.get("TAGLOOM_HOME"):
        return typed_path(named)
    if sys.platform == "win32":
        parent = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        parent = "~/Library/Application Support"
    else:
        parent = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return typed_path(parent) / "tagloom"


def read_bytes(path: str | Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    with opened_within(path, limit) as file:
        return file.read()


@contextmanager
def opened_within(path: str | Path, limit: int) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise TagloomError(f"larger than {limit // 10**6} MB", "Make it smaller, or move it away.", path)
            yield file
    except OSError as error:
        raise TagloomError(f"cannot be read ({error.strerror})", "Check the name and permissions.", path) from None


def decode(path: str | Path, data: bytes, encoding: str = DEFAULT_ENCODING) -> tuple[str, bool]:
    """With plain line ends, and whether it was Unicode."""
    text, found = decode_exactly(path, data, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n"), found.startswith("utf")


def decode_exactly(path: str | Path, data: bytes, encoding: str = DEFAULT_ENCODING) -> tuple[str, str]:
    """The text of a Unicode file or, failing that, of one in `encoding`; and which it was. Never garbled."""
    from bs4.dammit import UnicodeDammit  # slow to import, and an indexed dataset needs no decoding

    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "", "utf-8"  # UnicodeDammit takes an empty result for a failure
    decoded = UnicodeDammit(data, user_encodings=["utf-8", encoding])
    text = decoded.unicode_markup or ""
    found = decoded.original_encoding or ""
    legacy = not found.startswith("utf")
    misread = legacy and (found != encoding or (found == DEFAULT_ENCODING and re.search(r"[^\0-\x7f]{4}", text)))
    if misread or "\0" in text or decoded.contains_replacement_characters:
        remedy = "Save it as UTF-8, or set caption_encoding to its encoding (such as gbk or shift_jis)."
        raise TagloomError(f"not text in UTF-8 or {encoding}", remedy, path)
    return text, found


def read_text(path: str | Path) -> str:
    return decode(path, read_bytes(path))[0]


@contextmanager
def publishing(target: Path, spare: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, and rename it to `target` once it is whole on disk.

    Where `target` cannot be replaced, it takes the free name `spare`, in the same folder.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    # In a folder of its own, so that a library's temporary files beside the scratch path are known to be ours.
    folder = _scratch(target)
    folder.mkdir()
    scratch = folder / "new"
    try:
        yield scratch
        # safetensors makes files for their owner alone. The new folder's mode shows what the umask allows.
        if target.is_file():
            mode = target.stat().st_mode
        else:
            mode = folder.stat().st_mode & 0o666
        if scratch.is_dir():
            files = [path for path in scratch.rglob("*") if path.is_file()]
        else:
            files = [scratch]
        for path in files:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # some drives have no modes
                path.chmod(stat.S_IMODE(mode))
        _rename(scratch, target, spare)
        if os.name != "nt":  # NTFS journals a rename by itself
            _sync_folders([target.parent, target] if target.is_dir() else [target.parent])
    finally:
        _remove(folder)


def _rename(scratch: Path, target: Path, spare: Path | None) -> None:
    try:
        replace_patiently(scratch, target)
    except PermissionError:
        if not spare:
            raise FileInUse(target) from None
        _rename(scratch, spare, None)


def replace_patiently(source: str | Path, target: str | Path) -> None:
    seconds = _PATIENCE if os.path.exists(target) else _PATIENCE_FOR_NEW_FILES
    _patiently(partial(os.replace, source, target), seconds)


def remove_patiently(path: str | Path) -> None:
    """A file, if it is there."""
    _patiently(partial(Path(path).unlink, missing_ok=True), _PATIENCE)


def _patiently(change: Callable[[], None], seconds: int) -> None:
    retries = 10 * seconds if os.name == "nt" else 0
    for _ in range(retries):
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.1)
    change()


def _sync_folders(folders: list[Path]) -> None:
    """So that after a power cut a new state is there if an older one was pruned."""
    for folder in folders:
        handle = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # some network drives cannot
            os.fsync(handle)
        os.close(handle)


def discard(path: Path) -> None:
    """Remove a folder so that no part of it is ever seen under its name."""
    with suppress(OSError):  # Windows refuses while a virus scanner reads it
        _remove(path.rename(_scratch(path)))


def _scratch(target: Path) -> Path:
    return target.with_name(f"{_UNFINISHED}{uuid.uuid4().hex[:12]}")


def remove_unfinished(folder: Path) -> None:
    """Clear what a killed `publishing` left behind."""
    for path in list(folder.rglob(f"{_UNFINISHED}{'[0-9a-f]' * 12}")):
        _remove(path)


def _remove(path: Path) -> None:
    """What is in use stays, for a later `remove_unfinished`."""
    if not path.is_dir():
        with suppress(OSError):
            path.unlink()
        return
    try:
        path.rmdir()
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def numbered(folder: Path, stem: str, suffix: str = "") -> Iterator[Path]:
    """`stem`, `stem-2`, `stem-3` and so on, for finding a name that replaces nothing."""
    for number in count(1):
        yield folder / (f"{stem}-{number}{suffix}" if number > 1 else f"{stem}{suffix}")


def safe_name(name: str) -> str:
    """A name from a front end, refused unless it is one file name on every system."""
    name = name.strip().removesuffix(".safetensors")
    reserved = re.fullmatch(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name, re.IGNORECASE)
    if reserved or not re.fullmatch(r'[^<>:"/\\|?*\0-\x1f]{1,60}', name) or name != name.strip(". "):
        raise TagloomError(f"'{name[:80]}' cannot name a file. Use up to 60 letters, digits, spaces, - and _.")
    return name


def write_new(path: Path, text: str, encoding: str = "utf-8") -> None:
    if path.exists():
        raise TagloomError("already exists, and nothing is overwritten", "Pick another name.", path)
    with publishing(path) as scratch:
        scratch.write_bytes(text.encode(encoding, "backslashreplace"))

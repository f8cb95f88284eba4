"""Writing one caption file at one stroke, so that after a kill it is old or new."""

import codecs
import os
import stat
from contextlib import suppress

from ...errors import TagloomError
from ...files import read_bytes, remove_patiently, replace_patiently

SCRATCH = ".tagloom-writing"
PADDING = b" "
_BLOCK = 4096
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def content(path: str) -> bytes | None:
    try:
        is_link = stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if is_link:  # it could lead anywhere, and replacing it would cut it
        raise TagloomError("a link to another file", "Edit that file, or put a copy in the link's place.", path)
    return read_bytes(path)


def check_writable(path: str, old: bytes | None, new: bytes | None) -> None:
    """Replacing a file asks only its folder, and an administrator is not asked at all."""
    if old is not None and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        remedy = "Turn off Read-only in its properties, or leave its image out."
        raise TagloomError("read-only, so nothing was written", remedy, path)
    folder = os.path.dirname(path)
    changes_folder = old is None or new is None
    if changes_folder and not os.access(folder, os.W_OK):
        raise TagloomError("read-only or gone, so nothing was written", "Check its name and permissions.", folder)


def write_caption(path: str, data: bytes | None) -> None:
    """None removes it."""
    if data is None:
        remove_patiently(path)
    elif not _overwrite(path, data):
        _replace(path, data)


def _replace(path: str, data: bytes) -> None:
    scratch = os.path.join(os.path.dirname(path), SCRATCH)
    remove_patiently(scratch)
    try:
        with open(scratch, "xb") as file:
            file.write(data)
        with suppress(OSError):  # it is new, or its drive has no modes
            os.chmod(scratch, stat.S_IMODE(os.stat(path).st_mode))
        replace_patiently(scratch, path)
    except OSError:
        remove_patiently(scratch)
        raise


def _overwrite(path: str, data: bytes) -> bool:
    """Ten times as fast as replacing a file. False where one write of one block would not do."""
    try:
        with open(path, "r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            # Spaces change no caption, except in UTF-16. A hard link's twin may belong to another dataset.
            if max(status.st_size, len(data)) > _BLOCK or status.st_nlink > 1 or data.startswith(_UTF_16):
                return False
            padded = data.ljust(status.st_size, PADDING)
            if file.write(padded) != len(padded):
                return False
            return file.truncate(len(data)) == len(data)
    except (FileNotFoundError, PermissionError):
        return False

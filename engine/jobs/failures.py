"""What an error of torch's or of the system's means."""

import errno
import re
from collections.abc import Iterator

_NO_VRAM = re.compile("out of memory|STATUS_ALLOC_FAILED", re.I)  # the second is cuBLAS's and cuDNN's
# Windows words its errors in the user's language, so their numbers count too: 8, 14 and 1455.
_NO_RAM = re.compile(
    r"not enough memory|can('|no)t allocate memory|paging file is too small|bad.alloc"
    r"|WinError (8|14|1455)\b|(os error|error code:?) <?1455\b",
    re.I,
)


def is_out_of_memory(error: BaseException) -> bool:
    """On the card."""
    return bool(_NO_VRAM.search(str(error))) and not is_out_of_ram(error)


def is_out_of_ram(error: BaseException) -> bool:
    """Libraries wrap this in errors of their own, as when a DLL does not load."""
    for cause in _causes(error):
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) == errno.ENOMEM:
            return True
        if _NO_RAM.search(str(cause)):
            return True
    return False


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:")[:200] or type(error).__name__


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__

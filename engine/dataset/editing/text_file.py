"""A caption file's text, which is written back in the encoding that it came in."""

import re
from typing import NamedTuple

from ...files import decode_exactly, read_bytes


class Change(NamedTuple):
    """None stands for no file."""

    path: str
    old: bytes | None
    new: bytes | None


class TextFile(NamedTuple):
    path: str
    data: bytes | None = None
    text: str = "\n"
    encoding: str = "utf-8"

    @classmethod
    def read(cls, path: str, encoding: str) -> "TextFile":
        data = read_bytes(path)
        return cls(path, data, *decode_exactly(path, data, encoding))

    def changed(self, text: str | None) -> list[Change]:
        """None removes the file. Nothing, where the text is as it was."""
        if text == self.text:
            return []
        return [Change(self.path, self.data, None if text is None else self._encoded(text))]

    def _encoded(self, text: str) -> bytes:
        mark = "\ufeff".encode(self.encoding, "ignore") if self.encoding.startswith("utf") else b""
        try:
            return (mark if (self.data or b"").startswith(mark) else b"") + text.encode(self.encoding)
        except UnicodeEncodeError:  # its old encoding lacks a letter of the new tag
            return text.encode("utf-8")


def line_end_of(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"

"""A caption file's text, which is written back in the encoding that it came in."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

from ...errors import TagloomError
from ...files import DEFAULT_ENCODING, MAX_TEXT_BYTES, decode_exactly, read_bytes

_BEYOND_ASCII = re.compile(r"[^\0-\x7f]")
_ACCENTS_IN_A_WORD = re.compile(r"(?<=[A-Za-z])[’ß-ü]{1,2}(?![^\0-\x7f])")  # as in café
_LAST_OF_TWO_BYTES = "\u07ff"  # in UTF-8
_TWO_BYTE_ENCODINGS = ("gbk", "cp932", "cp949", "big5")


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
    caption_encoding: str = DEFAULT_ENCODING  # the setting that it was read with

    @classmethod
    def read(cls, path: str, encoding: str) -> "TextFile":
        data = read_bytes(path)
        return cls(path, data, *decode_exactly(path, data, encoding), encoding)

    def changed(self, text: str | None) -> list[Change]:
        """None removes the file. Nothing, where the text is as it was."""
        if text == self.text:
            return []
        data = None if text is None else self._encoded(text)
        return [Change(self.path, self.data, data)]

    def check_recoding(self, text: str) -> None:
        """Before `text` takes some of its letters into another encoding, after which a misreading would be final."""
        if self._may_be_misread() and not set(_BEYOND_ASCII.findall(self.text)).isdisjoint(text):
            cause = f"it may not be {self.encoding}, and then this edit would garble it"
            remedy = "Save it as UTF-8 with BOM, or set caption_encoding to its encoding (such as gbk or shift_jis)."
            raise TagloomError(cause, remedy, self.path)

    def _may_be_misread(self) -> bool:
        """A caption of one Chinese letter or one short Russian word passes for Western text, or even for UTF-8."""
        data = self.data or b""
        if data.isascii() or _ACCENTS_IN_A_WORD.sub("", self.text).isascii():
            return False
        if self.encoding == DEFAULT_ENCODING:
            has_pairs = any(_has_two_byte_letters(data, encoding) for encoding in _TWO_BYTE_ENCODINGS)
            return has_pairs or bool(re.search(rb"[\x80-\xff]{2}", data))
        if self.encoding != "utf-8" or data.startswith(codecs.BOM_UTF8) or self.caption_encoding.startswith("utf"):
            return False
        return max(self.text) <= _LAST_OF_TWO_BYTES and _has_two_byte_letters(data, self.caption_encoding)

    def _encoded(self, text: str) -> bytes:
        may_not_fit = not text.isascii() and not set(self.text).issuperset(_BEYOND_ASCII.findall(text))
        if may_not_fit:
            self.check_recoding(text)
        if self.encoding.startswith("utf"):
            data = self._in_unicode(text)
        else:
            data = self._in_legacy_encoding(text)
        if len(data) > MAX_TEXT_BYTES:
            raise TagloomError(f"it would be larger than {MAX_TEXT_BYTES // 10**6} MB", "Add less.", self.path)
        return data

    def _in_unicode(self, text: str) -> bytes:
        mark = "\ufeff".encode(self.encoding)
        if self.data and self.data.startswith(mark):
            return mark + text.encode(self.encoding)
        return text.encode(self.encoding)

    def _in_legacy_encoding(self, text: str) -> bytes:
        """UTF-8 where that lacks a letter of the text, or where it would be read back as another text or refused."""
        with suppress(UnicodeEncodeError, TagloomError):
            data = text.encode(self.encoding)
            if decode_exactly(self.path, data, self.caption_encoding)[0] == text:
                return data
        self.check_recoding(text)
        return text.encode("utf-8")


def _has_two_byte_letters(data: bytes, encoding: str) -> bool:
    try:
        return len(data.decode(encoding)) < len(data)
    except UnicodeDecodeError:
        return False


def line_end_of(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found[0] if found else "\n"

"""Bytes to text."""

import codecs
import re

from mmlu_fast.data.options import Settings, named
from mmlu_fast.data.records import quoted
from mmlu_fast.errors import DataError, warn

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western European text has neither long runs of accented letters nor much that happens to be valid UTF-8.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{3}|[\x80-\xff]{6}|[\xc2\xc3][\xa0-\xbf]|\xe2[\x80-\xbf]{2}")


def decode(content: bytes, name: str, settings: Settings) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)
    given = settings.use("encoding")
    stated = marked or given or _unmarked_utf16(content[:4096])
    try:
        text = content.decode(stated or "utf-8")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(stated or "utf-8", "replace").count("\n") + 1
        western = None if stated else _as_western(content)
        if western is None:
            raise DataError(
                f"{name}, line {line}: byte 0x{content[error.start]:02x} is not {stated or 'UTF-8'} text. "
                f"Save the file as UTF-8, or give its {named('encoding')}"
            ) from None
        text = western
        example = quoted(text[max(error.start - 15, 0) : error.start + 15])
        warn(
            f"{name} is not UTF-8 and is read as Windows-1252. "
            f"If {example} on line {line} looks wrong, give its {named('encoding')}"
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{name}, line {line}: a NUL byte; this is not text, or needs its {named('encoding')}")
    # One kind of line ending throughout is the system's, also inside cells. Among other kinds it may be
    # content: one of MMLU's shots has CRLF in its text, and prompts must match to the byte.
    if text.count("\r\n") == text.count("\n"):
        text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z


def _unmarked_utf16(start: bytes) -> str | None:
    """Separators and line ends are ASCII in any language, so one byte of the pair is often zero."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) * 20 <= len(start):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _as_western(content: bytes) -> str | None:
    try:
        return None if b"\0" in content or _NOT_WESTERN.search(content) else content.decode("cp1252")
    except UnicodeDecodeError:
        return None

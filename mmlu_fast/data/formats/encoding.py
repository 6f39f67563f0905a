"""Bytes to text."""

import re

from charset_normalizer import from_bytes

from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import quoted
from mmlu_fast.errors import DataError, warn

# Offered every encoding, the detector misreads short files. A table's separators have zero bytes in the wide ones.
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Windows-1252 decodes nearly anything: also another script, and UTF-8 with one stray byte.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{3}|[\x80-\xff]{6}|[\xc2\xc3][\xa0-\xbf]|\xe2[\x80-\xbf]{2}")


def decode(content: bytes, name: str, settings: ReadOptions) -> str:
    offered = _WIDE if b"\0" in content else _NARROW[:1] if _NOT_WESTERN.search(content) else _NARROW
    found, given = from_bytes(content, cp_isolation=offered, threshold=0.9).best(), settings.use("encoding")
    encoding = found.encoding if found and (found.bom or not given) else given or "UTF-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{name}, line {line}: byte 0x{content[error.start]:02x} is not {encoding} text. "
            f"Save the file as UTF-8, or give its {named('encoding')}"
        ) from None
    if encoding == "cp1252" and not given and (first := re.search(r"[^\x00-\x7f]", text)):
        line, example = text.count("\n", 0, first.start()) + 1, text[max(first.start() - 15, 0) : first.end() + 14]
        warn(
            f"{name} is not UTF-8 and is read as Windows-1252. "
            f"If {quoted(example)} on line {line} looks wrong, give its {named('encoding')}"
        )
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{name}, line {line}: a NUL byte; this is not text, or needs its {named('encoding')}")
    # One kind of line ending throughout is the system's, also inside cells. Among other kinds it may be
    # content: one of MMLU's shots has CRLF in its text, and prompts must match to the byte.
    if text.count("\r\n") == text.count("\n"):
        text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z

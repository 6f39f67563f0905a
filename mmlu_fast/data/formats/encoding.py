"""Bytes to text."""

import re

from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.errors import DataError

_ADVICE = (
    f"Save the file as UTF-8, or give its {named('encoding')}. On Windows, Excel's CSV is usually cp1252, "
    "and its Unicode Text is utf-16"
)


def decode(content: bytes, name: str, settings: ReadOptions) -> str:
    encoding = settings.use("encoding") or "UTF-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{name}, line {line}: byte 0x{content[error.start]:02x} is not {encoding} text. {_ADVICE}"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{name}, line {line}: a NUL byte, so this is not {encoding} text. {_ADVICE}")
    # One kind of line ending throughout is the system's, also inside cells. Among other kinds it may be
    # content: one of MMLU's shots has CRLF in its text, and prompts must match to the byte.
    if text.count("\r\n") == text.count("\n"):
        text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z

"""A running text, from a UTF-8 file or a string. A file is read in pieces, and is never held whole."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path

from mmlu_fast.errors import DataError, UsageError

_PIECE_BYTES = 2**16


class Text:
    """Making one reads it through, so a text that is empty or is not UTF-8 is refused at once.

    Nothing in it is changed: line ends and a byte order mark stay, as they do in llama.cpp.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"text must be a Path to a file or the text itself as a str, not {type(source).__name__}")
        self._source = source
        self._content: bytes | None = None  # where there is no file to read again
        if isinstance(source, str):
            self.name = self.label = "the text"
            self._content = source.encode(errors="surrogatepass")
        else:
            self._path = Path(source).expanduser()
            self.name, self.label = self._path.name, str(self._path)
        try:
            if self._content is None and not self._path.is_file():  # a pipe
                self._content = self._path.read_bytes()
            is_blank = [piece.isspace() for piece in self.pieces()]
        except OSError as error:
            raise DataError(f"cannot read {self.label}: {error.strerror}") from error
        if all(is_blank):
            raise DataError(f"{self.label} is empty{', apart from white space' if is_blank else ''}")

    @property
    def may_be_a_path(self) -> bool:
        """Whether a file's name was given as a str."""
        return isinstance(self._source, str) and os.path.isfile(os.path.expanduser(self._source))

    def pieces(self) -> Iterator[str]:
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        with self._path.open("rb") if self._content is None else io.BytesIO(self._content) as file:
            at_end = False
            while not at_end:
                block = file.read(_PIECE_BYTES)
                at_end = not block
                try:
                    piece = decoder.decode(block, final=at_end)
                except UnicodeDecodeError as error:
                    lines_before = error.object.count(b"\n", 0, error.start)
                    raise self._not_utf8(line + lines_before, error.object[error.start]) from None
                if "\0" in piece:  # as in UTF-16
                    raise self._not_utf8(line + piece.count("\n", 0, piece.index("\0")), 0)
                line += piece.count("\n")
                if piece:
                    yield piece

    def _not_utf8(self, line: int, byte: int) -> DataError:
        return DataError(f"{self.label}, line {line}: byte 0x{byte:02x} is not UTF-8 text. Save it as plain UTF-8")

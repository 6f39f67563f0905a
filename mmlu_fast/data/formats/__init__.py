"""A file's bytes as records. The content decides the format, since files are often misnamed."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable

from mmlu_fast.data import limits
from mmlu_fast.data.formats.columnar import columnar_records, is_columnar
from mmlu_fast.data.formats.delimited import delimited_lines
from mmlu_fast.data.formats.encoding import decode
from mmlu_fast.data.formats.grid import grid_records
from mmlu_fast.data.formats.json_text import json_records
from mmlu_fast.data.formats.workbook import workbook_lines
from mmlu_fast.data.options import ReadOptions
from mmlu_fast.data.records import Record
from mmlu_fast.errors import DataError

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow")
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file; save it as plain xlsx or CSV",
    b"%PDF-": "is a PDF; give the questions as CSV, xlsx, JSON or Parquet",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull` in its repository",
}
_JSON_START = re.compile(r'\s*(\[\s*[{\[]|\{\s*")')


def file_records(content: bytes, name: str, settings: ReadOptions) -> Iterable[Record]:
    if content.startswith(b"\x1f\x8b"):
        content = _decompress(content, name)
    for start, problem in _REFUSED.items():
        if content.startswith(start):
            raise DataError(f"{name} {problem}")
    kind = name.lower().removesuffix(".gz")
    if is_columnar(content) or kind.endswith((".parquet", ".arrow")):
        return columnar_records(content, name)
    if content.startswith(b"PK\x03\x04"):
        return grid_records(workbook_lines(content, name, settings), settings)
    text = decode(content, name, settings)
    if _JSON_START.match(text) or kind.endswith((".json", ".jsonl", ".ndjson")):
        return json_records(text, name, settings)
    return grid_records(delimited_lines(text, name, settings), settings)


def _decompress(content: bytes, name: str) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limits.FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name} is a damaged gzip file: {error}") from error
    limits.check_size(name, len(content))
    return content

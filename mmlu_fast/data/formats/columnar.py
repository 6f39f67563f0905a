"""Parquet files and Arrow tables."""

import json
from collections.abc import Iterator
from typing import Any

from mmlu_fast.data import limits
from mmlu_fast.data.records import Record
from mmlu_fast.errors import DataError

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def is_columnar(content: bytes) -> bool:
    return content.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def columnar_records(content: bytes, name: str) -> Iterator[Record]:
    import pyarrow as pa

    try:
        if content.startswith((_ARROW_FILE, _ARROW_STREAM)):
            is_file = content.startswith(_ARROW_FILE)
            reader = pa.ipc.open_file(content) if is_file else pa.ipc.open_stream(content)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            yield from batch_records(batches, reader.schema, name)
            return
        import pyarrow.parquet as pq

        file = pq.ParquetFile(pa.BufferReader(content))
        limits.check_rows(name, file.metadata.num_rows)
        limits.check_size(name, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
        # Small batches, as a dictionary-encoded column is far larger than the metadata says.
        yield from batch_records(file.iter_batches(512, use_threads=False), file.schema_arrow, name)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{name} is not a readable Parquet or Arrow file: {error}") from error


def batch_records(batches: Any, schema: Any, name: str) -> Iterator[Record]:
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"{name}: two of its columns have the same name: {', '.join(schema.names)}")
    labels = _class_labels(schema)
    count = size = 0
    for batch in batches:
        size += batch.nbytes
        limits.check_size(name, size)
        limits.check_rows(name, count + batch.num_rows)
        for fields in batch.to_pylist():
            count += 1
            for column, names in labels.items():
                if isinstance(fields.get(column), int) and 0 <= fields[column] < len(names):
                    fields[column] = names[fields[column]]
            yield Record(f"{name}, row {count}", fields)


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores a label as its position in a list of names, kept in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if "names" in kind}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}

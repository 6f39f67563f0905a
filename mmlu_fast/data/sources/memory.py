"""Lists, `datasets` objects, Arrow tables and pandas frames, recognised without importing their libraries."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mmlu_fast.data.formats.columnar import batch_records
from mmlu_fast.data.formats.objects import numbered, object_records, unwrap
from mmlu_fast.data.options import ReadOptions, named
from mmlu_fast.data.records import Record
from mmlu_fast.data.sources.source import Part, Source
from mmlu_fast.data.splits import SPLITS, split_name
from mmlu_fast.errors import UsageError


def memory_source(data: Any, settings: ReadOptions, argument: str) -> Source:
    name = f"the {type(data).__name__} given as {argument}"

    def parts(table: Any, label: str) -> list[Part]:
        is_table = hasattr(table, "__iter__") or hasattr(table, "to_batches")
        if not is_table or isinstance(table, str | bytes | set | frozenset | io.IOBase):
            raise UsageError(
                f"{named(argument)} must be a hub name, a path, 'sample', a Dataset or a list of dicts, "
                f"not {type(table).__name__}"
            )
        return [Part(label, partial(_records, table, label, settings))]

    if isinstance(data, Mapping) and SPLITS & {split_name(str(key)) for key in data}:
        splits = {split_name(str(key)): partial(parts, data[key], f"{argument}[{key!r}]") for key in data}
        return Source(name, "memory", splits, settings, is_single=len(splits) == 1)
    return Source(name, "memory", {"test": partial(parts, data, argument)}, settings, is_single=True)


def _records(table: Any, name: str, settings: ReadOptions) -> Iterable[Record]:
    if hasattr(table, "with_format") and hasattr(table, "num_rows"):
        # The features' schema has the names of class labels.
        return batch_records(table.with_format("arrow").iter(512), table.features.arrow_schema, name)
    if hasattr(table, "to_batches"):
        return batch_records(table.to_batches(512), table.schema, name)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return (replace(record, from_pandas=True) for record in object_records(numbered(rows, name), settings))
    items = unwrap(table, name, name) if isinstance(table, Mapping) else numbered(table, name)
    return object_records(items, settings)

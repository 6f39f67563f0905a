"""Sizes past which input is refused. All of MMLU's test is 7 MB, and its longest cell 4,671 characters."""

from mmlu_fast.errors import DataError

FILE_BYTES = 256 << 20  # after decompression
ARCHIVE_BYTES = 1 << 30
ENTRIES = 20_000  # in a folder or an archive
ROWS = 1_000_000  # in a file
FIELD_CHARACTERS = 100_000  # below the csv module's own limit, which is global and so not ours to raise


def check_size(name: str, size: int, limit: int | None = None) -> None:
    limit = limit or FILE_BYTES
    if size > limit:
        raise DataError(f"{name} holds more than the limit of {limit / 2**20:,.0f} MiB; split it up")


def check_rows(name: str, count: int) -> None:
    if count > ROWS:
        raise DataError(f"{name} has more than the limit of {ROWS:,} rows; split it up")


def check_entries(name: str, count: int) -> None:
    if count > ENTRIES:
        raise DataError(f"{name} has more than the limit of {ENTRIES:,} entries; give just the questions")


def long_field(place: str) -> DataError:
    return DataError(f"{place}: a field is longer than the limit of {FIELD_CHARACTERS:,} characters")

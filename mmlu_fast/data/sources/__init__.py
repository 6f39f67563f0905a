"""What `data` refers to: the sample, a path, a hub data set or Python objects."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmlu_fast.data.formats import SUFFIXES
from mmlu_fast.data.options import LAYOUT_OPTIONS, ReadOptions, named, nearest
from mmlu_fast.data.sources.family import find_member
from mmlu_fast.data.sources.hub import hub_files
from mmlu_fast.data.sources.layout import file_parts, tree_parts
from mmlu_fast.data.sources.local import archive_files, folder_files, is_archive, read_file
from mmlu_fast.data.sources.memory import memory_source
from mmlu_fast.data.sources.source import Source
from mmlu_fast.errors import DataError, UsageError

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<folder>[^@]+))?(?:@(?P<revision>.+))?", re.A)
_FILE_ENDINGS = (*SUFFIXES, ".txt", ".xls", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz")


@contextmanager
def open_source(data: Any, settings: ReadOptions, argument: str) -> Iterator[Source]:
    """`argument` is "data" or "shots_data", for messages."""
    if not isinstance(data, str | os.PathLike):
        yield memory_source(data, settings, argument)
        return
    if data == "":
        raise UsageError(f"{named(argument)} is empty; give a hub data set, a folder, a file or 'sample'")
    path = Path(os.path.expanduser(data))
    if data == "sample":
        known = settings.fixing(**dict.fromkeys(LAYOUT_OPTIONS))
        parts, _ = tree_parts(folder_files(Path(__file__).parents[1] / "sample"), "the sample", known)
        yield Source("sample (not MMLU)", "sample", parts, known)
    elif not os.path.exists(path):
        yield _hub_source(data, path, settings, argument)
    elif path.is_dir() or is_archive(path):
        name = Path(os.path.abspath(path)).name
        with nullcontext(folder_files(path)) if path.is_dir() else archive_files(path) as files:
            parts, language = tree_parts(files, str(path), settings)
            yield Source(f"{name} ({language})" if language else name, os.path.abspath(path), parts, settings)
    else:
        content = read_file(path)  # once, since it may be a pipe
        parts = file_parts(str(path), lambda: content, settings)
        yield Source(path.name, os.path.abspath(path), parts, settings, is_single=True)


def _hub_source(data: Any, path: Path, settings: ReadOptions, argument: str) -> Source:
    match = _HUB_NAME.fullmatch(data) if isinstance(data, str) else None
    member = find_member(match["repo"]) if match else None
    if not match or (not member and (data.lower().endswith(_FILE_ENDINGS) or os.path.isdir(path.parts[0]))):
        beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        raise DataError(
            f"{named(argument)}: there is no file or folder {os.fspath(data)!r}."
            f"{nearest(path.name, [*beside, 'sample'])} "
            "A hub data set is written as owner/name, as in cais/mmlu"
        )
    revision = settings.use("data_revision")
    if revision and match["revision"]:
        raise UsageError(f"{data} already has a revision; drop {named('data_revision')}")
    repo = member.repo if member else match["repo"]
    commit, files, are_all = hub_files(repo, revision or match["revision"], member.pinned if member else None, argument)
    place = repo
    if match["folder"]:
        prefix = match["folder"].strip("/") + "/"
        files = {name: file for name, file in files.items() if name.startswith(prefix)}
        place = f"{repo}/{prefix[:-1]}"
    if member:
        settings = settings.fixing(**{**dict.fromkeys(LAYOUT_OPTIONS), "answer_base": 0})
    parts, language = tree_parts(files, place, settings)
    name = member.name if member else place
    source = Source(
        f"{name} ({language})" if language else name, f"{place}@{commit}", parts, settings, may_lack_files=not are_all
    )
    if not member:
        return source
    if member.shots_split and member.shots_split in parts:
        parts["dev"] = parts.pop(member.shots_split)
    return replace(source, member=member)

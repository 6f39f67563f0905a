"""A sweep's models, with a training run standing for each of its checkpoints."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmlu_fast.errors import ModelError, UsageError
from mmlu_fast.scorers.server.address import Server


class Entry(NamedTuple):
    model: str | Server
    name: str | None = None
    loading: dict[str, Any] = {}  # noqa: RUF012  (in place of the sweep's own)
    training: tuple[str, int] | None = None  # its run and step

    @property
    def folder(self) -> str:
        given = f"{self.model.url} {self.model.model or ''}" if isinstance(self.model, Server) else self.model
        return folder_name(f"{given} {self.loading.get('revision', '')}")


def folder_name(model: str) -> str:
    return re.sub(r"[^\w.-]+", "--", model).strip("-.")


def entries_of(model: str | Server, name: str | None, revisions: Sequence[str], has_tokenizer: bool) -> list[Entry]:
    if revisions:
        if isinstance(model, Server) or Path(model).expanduser().exists():
            raise UsageError(f"--revisions is for a model on the hub, and {model} is not one")
        series, found = name or model, _matching(model, revisions)
        steps = [_step_in(revision) for revision in found]
        return [
            Entry(model, f"{series}@{revision}", {"revision": revision}, None if step is None else (series, step))
            for revision, step in sorted(zip(found, steps, strict=True), key=lambda pair: (pair[1] is None, pair[1]))
        ]
    if isinstance(model, Server):
        return [Entry(model, name)]
    root = Path(model).expanduser()
    steps_of = {
        path: int(match[1])
        for path in root.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and path.is_dir()
    }
    entries = []
    for path in sorted(steps_of, key=steps_of.__getitem__):
        borrows = not (has_tokenizer or _has(path, "tokenizer_config.json")) and _has(root, "tokenizer_config.json")
        loading = {"tokenizer": str(root)} if borrows else {}
        entries.append(Entry(str(path), name and f"{name}/{path.name}", loading, (name or model, steps_of[path])))
    return entries + [Entry(model, name)] * (not entries or _has(root, "config.json", "adapter_config.json"))


def _has(folder: Path, *names: str) -> bool:
    return any((folder / name).is_file() for name in names)


def _matching(repo: str, revisions: Sequence[str]) -> list[str]:
    """A pattern stands for the branches and tags that it matches."""
    from huggingface_hub import HfApi

    known: list[str] = []
    found = []
    for revision in revisions:
        if not re.search(r"[*?\[]", revision):
            found.append(revision)
            continue
        try:
            refs = None if known else HfApi().list_repo_refs(repo)
        except Exception as error:  # the HTTP library, and so its errors, differ between versions
            raise ModelError(f"cannot list the revisions of {repo}: {error}") from error
        known += [ref.name for ref in (*refs.branches, *refs.tags)] if refs else []
        if not (matches := fnmatch.filter(known, revision)):
            raise UsageError(f"{repo} has no revision like {revision!r}; it has {', '.join(known[:10])}")
        found += matches
    return list(dict.fromkeys(found))


def _step_in(revision: str) -> int | None:
    found = re.search(r"(?:step|checkpoint|ckpt|iter)[-_]?(\d+)", revision, re.I) or re.fullmatch(
        r"(\d{1,9})", revision
    )
    return int(found[1]) if found else None

"""A data set's files on the Hugging Face hub, cached so that later runs need no network."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from urllib.parse import quote

from mmlu_fast.data import limits
from mmlu_fast.data.options import named
from mmlu_fast.data.sources.local import read_file
from mmlu_fast.data.sources.source import File
from mmlu_fast.errors import DataError, warn

TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True)
class _Listing:
    commit: str
    sizes: dict[str, int]  # by path


class _UnreachableError(DataError):
    pass


def hub_files(repo: str, revision: str | None, pinned: str | None, argument: str) -> tuple[str, dict[str, File]]:
    """The commit that `revision`, or else `pinned`, or else the main branch resolves to, and its files."""
    wanted = revision or pinned or "main"
    advice = (
        f"Without the hub, give {named(argument)} a local copy, such as the authors' data.tar or its folder; "
        f"--data sample runs a few built-in questions that are not MMLU"
    )
    ask = cache(partial(_ask_hub, repo, advice=advice, or_main=not revision))
    listing = _saved_listing(repo, wanted)
    if listing is None or listing.commit != wanted:  # a branch may have moved; a commit cannot
        try:
            listing = ask(wanted)
            for name in {wanted, listing.commit}:
                _save_listing(repo, name, listing)
        except _UnreachableError:
            if listing is None:
                raise
    commit = listing.commit
    if pinned and not revision and commit != pinned:
        warn(f"this hub lacks the usual revision {pinned[:12]} of {repo}, so {commit[:12]} is read")

    def read(name: str, size: int) -> bytes:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        limits.check_size(f"{repo}/{name}", size)
        path = try_to_load_from_cache(repo, name, repo_type="dataset", revision=commit)
        if not isinstance(path, str):
            ask(wanted)  # fails at once without a network, where a download would retry for half a minute
            try:
                path = hf_hub_download(repo, name, repo_type="dataset", revision=commit)
            except Exception as error:  # the HTTP library, and so its errors, differ between versions
                raise DataError(f"cannot download {repo}/{name}: {_first_line(error)}. {advice}") from error
        return read_file(Path(path))

    sizes = sorted(listing.sizes.items())
    return commit, {name: File(f"{repo}/{name}", partial(read, name, size)) for name, size in sizes}


def _ask_hub(repo: str, revision: str, *, advice: str, or_main: bool) -> _Listing:
    from huggingface_hub import HfApi, errors

    try:
        info = HfApi().dataset_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
    except errors.RevisionNotFoundError as error:
        if or_main and revision != "main":  # a mirror may keep only the newest commit
            return _ask_hub(repo, "main", advice=advice, or_main=False)
        raise DataError(f"{repo} has no revision {revision!r}; check {named('data_revision')}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DataError(
            f"{repo} is neither a local path nor a data set that the hub lets you read. "
            f"Check the name, and run `hf auth login` if it is private or gated. {advice}"
        ) from error
    except Exception as error:  # offline mode, no route, a time-out, a server's error, a proxy's own page
        raise _UnreachableError(
            f"{repo} is not in the cache, and the hub cannot be reached ({_first_line(error)}). {advice}"
        ) from error
    if not info.sha:
        raise _UnreachableError(f"the hub names no commit for {repo}. {advice}")
    return _Listing(info.sha, {file.rfilename: file.size or 0 for file in info.siblings or ()})


def _listing_path(repo: str, revision: str) -> Path:
    """The hub's cache holds only the files fetched, so it cannot show that a split is complete."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "datasets--" + repo.replace("/", "--"))
    return folder / "mmlu_fast" / f"{quote(revision, safe='')}.json"


def _saved_listing(repo: str, revision: str) -> _Listing | None:
    try:
        return _Listing(**json.loads(_listing_path(repo, revision).read_bytes()))
    except (OSError, TypeError, ValueError):
        return None


def _save_listing(repo: str, revision: str, listing: _Listing) -> None:
    path = _listing_path(repo, revision)
    with suppress(OSError):  # a read-only cache still serves this run
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(asdict(listing)), "utf-8")
            os.replace(draft, path)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

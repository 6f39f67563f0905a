"""A data set's files on the Hugging Face hub, cached so that later runs need no network."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from mmlu_fast.data import limits
from mmlu_fast.data.options import named
from mmlu_fast.data.sources.local import read_file
from mmlu_fast.data.sources.source import File
from mmlu_fast.errors import DataError, warn

TIMEOUT_SECONDS = 10.0


class _Listing(NamedTuple):
    commit: str
    sizes: dict[str, int]  # by path
    is_complete: bool = True  # False for the files that happen to be in the cache


class HubFiles(NamedTuple):
    commit: str
    files: dict[str, File]  # by path
    are_all: bool  # False where the hub cannot be reached, and the cache has files but no listing


class _UnreachableError(DataError):
    pass


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def hub_files(repo: str, revision: str | None, pinned: str | None, argument: str) -> HubFiles:
    """The commit that `revision`, or else `pinned`, or else the main branch resolves to, and its files."""
    wanted = revision or pinned or "main"
    advice = (
        f"Without the hub, give {named(argument)} a local copy, such as the authors' data.tar or its folder; "
        f"--data sample runs a few built-in questions that are not MMLU"
    )
    ask = cache(partial(_ask_hub, repo, advice=advice, or_main=not revision))
    listing = _cached_listing(repo, wanted)
    if listing is None or listing.commit != wanted:  # a branch may have moved; a commit cannot
        try:
            listing = ask(wanted)
        except _UnreachableError:
            revisions = [wanted] if revision else [wanted, "main"]
            found = (look(repo, own) for look in (_cached_listing, _cached_files) for own in revisions)
            if (listing := listing or next(filter(None, found), None)) is None:
                raise
    commit = listing.commit
    if pinned and not revision and commit != pinned:
        warn(f"this hub or its cache lacks the usual revision {pinned[:12]} of {repo}, so {commit[:12]} is read")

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
    files = {name: File(f"{repo}/{name}", partial(read, name, size)) for name, size in sizes}
    return HubFiles(commit, files, are_all=listing.is_complete)


def _ask_hub(repo: str, revision: str, *, advice: str, or_main: bool) -> _Listing:
    from huggingface_hub import HfApi, errors, snapshot_download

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
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    # Fetching any file this way has the hub's cache keep the listing, which shows later that a split is complete.
    smallest = sorted(sizes, key=sizes.__getitem__)[:1]
    with suppress(OSError):  # a read-only cache still serves this run
        snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=smallest, tqdm_class=_NoBar)
    return _Listing(info.sha, sizes)


def _cached_listing(repo: str, revision: str) -> _Listing | None:
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
        files = get_cached_repo_tree(repo, repo_type="dataset", revision=revision)
        folder = snapshot_download(
            repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
        )
        return _Listing(Path(folder).name, {file.path: file.size for file in files})
    return None


def _cached_files(repo: str, revision: str) -> _Listing | None:
    """Older clients keep the files with no listing."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "datasets--" + repo.replace("/", "--"))
    commit = (root / "refs" / revision).read_text().strip() if (root / "refs" / revision).is_file() else revision
    folder = root / "snapshots" / commit
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    return _Listing(commit, sizes, is_complete=False) if sizes else None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

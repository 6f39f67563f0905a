"""Which commit of a hub repository a loaded model came from. Newer versions of transformers do not record it."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.checkpoint import explained
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.errors import ModelError

_SAMPLED_TENSORS = 8  # of each shard
_SAMPLED_ROWS = 16
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")


class Candidates(NamedTuple):
    """The commits that a model may have come from, the main branch's first."""

    commits: list[str]
    have_its_weights: bool = True  # False if the model was trained or quantised since, so that nothing tells


def possible_commits(model: LanguageModel) -> Candidates:
    """Those in the hub's cache that have weights, and of several, those whose weights are the model's."""
    if recorded := internals.loaded_commit(model.config):
        return Candidates([recorded])
    repository = Path(constants.HF_HUB_CACHE, "models--" + model.config.name_or_path.replace("/", "--"))
    main_ref = repository / "refs" / "main"
    main = main_ref.read_text(encoding="utf-8") if main_ref.is_file() else None
    snapshots = [
        folder
        for folder in sorted(repository.glob("snapshots/*"), key=lambda folder: (folder.name != main, folder.name))
        if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    ]
    matching = [folder for folder in snapshots if len(snapshots) == 1 or _holds_its_weights(folder, model)]
    return Candidates([folder.name for folder in matching or snapshots], have_its_weights=bool(matching))


def tokenizer_commit(name: str, candidates: Candidates) -> str | None:
    """The commit to take the model's tokenizer from, or None if the hub's cache does not know the model."""
    if not candidates.commits:
        return None
    if not candidates.have_its_weights:
        with explained(f"compare the tokenizers of {name}"):
            vocabularies = {_vocabulary_file(name, commit) for commit in candidates.commits}
        if len(vocabularies) > 1:
            raise ModelError(
                f"it is not known which revision of {name} was loaded, and those in the hub's cache have different "
                "tokenizers. Pass revision, or the tokenizer"
            )
    return candidates.commits[0]


def _vocabulary_file(name: str, commit: str) -> bytes | None:
    for file_name in _VOCABULARY_FILES:
        if path := internals.optional_file(name, file_name, commit):
            return path.read_bytes()
    return None


def _holds_its_weights(folder: Path, model: LanguageModel) -> bool:
    """Judged by the first rows of some tensors. Those that are renamed, quantised or offloaded cannot tell."""
    parameters = {
        name: parameter
        for name, parameter in model.base.named_parameters()
        if parameter.is_floating_point() and not parameter.is_meta and parameter.ndim
    }
    matches = []
    for shard in folder.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(shard, "pt") as file:
            names = sorted(parameters.keys() & file.keys())
            for name in names[:: 1 + len(names) // _SAMPLED_TENSORS]:
                loaded = parameters[name][:_SAMPLED_ROWS].cpu()
                matches.append(torch.equal(file.get_slice(name)[:_SAMPLED_ROWS].to(loaded.dtype), loaded))
    return bool(matches) and all(matches)

"""Which commit of a hub repository a loaded model came from. Newer versions of transformers do not record it."""

from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.language_model import LanguageModel

_SAMPLES = 8  # tensors of a shard


def possible_commits(model: LanguageModel) -> list[str]:
    """Those in the hub's cache that have weights, and of several, those whose weights are the model's."""
    if recorded := internals.loaded_commit(model.config):
        return [recorded]
    repository = Path(constants.HF_HUB_CACHE, "models--" + model.config.name_or_path.replace("/", "--"))
    snapshots = [
        folder
        for folder in sorted(repository.glob("snapshots/*"))
        if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    ]
    if len(snapshots) > 1:
        snapshots = [folder for folder in snapshots if _holds_its_weights(folder, model)] or snapshots
    return [folder.name for folder in snapshots]


def _holds_its_weights(folder: Path, model: LanguageModel) -> bool:
    """By the first rows of some tensors. Those that are renamed, quantised or offloaded cannot tell."""
    own = {name: p for name, p in model.base.named_parameters() if p.is_floating_point() and not p.is_meta and p.ndim}
    verdicts = []
    for shard in folder.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(shard, "pt") as file:
            names = sorted(own.keys() & file.keys())
            for name in names[:: 1 + len(names) // _SAMPLES]:
                verdicts.append(torch.equal(file.get_slice(name)[:16].to(own[name].dtype), own[name][:16].cpu()))
    return bool(verdicts) and all(verdicts)

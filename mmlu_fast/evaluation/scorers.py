"""The scorer for whatever was given as the model."""

from collections.abc import Mapping
from typing import Any

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle, PassedChecks
from mmlu_fast.errors import UsageError
from mmlu_fast.scorers.local import LocalScorer
from mmlu_fast.scorers.scorer import Scorer
from mmlu_fast.scorers.server.address import as_server

_LOADING = {
    "tokenizer": None,
    "revision": None,
    "trust_remote_code": False,
    "download": True,
    "auto_tokenizer": False,
    "reference": None,
}


def open_scorer(
    model: Any, loading: Mapping[str, Any], how: EngineOptions, reference: Any, passed: PassedChecks | None = None
) -> Scorer:
    """`loading` has ModelHandle's arguments."""
    if as_server(reference):
        raise UsageError("a server cannot be the reference, since it gives only its top tokens")
    if (server := as_server(model)) is None:
        return LocalScorer(Engine(ModelHandle(model, **loading), how, passed))
    defaults, given = _LOADING | vars(EngineOptions()), {**loading, "reference": reference, **vars(how)}
    if local := [name for name, value in given.items() if value is not defaults[name] and value != defaults[name]]:
        raise UsageError(f"{local[0]} is for a model that runs here, not for a server")
    from mmlu_fast.scorers.server.scorer import ServerScorer  # it needs the `server` extra

    return ServerScorer(server)

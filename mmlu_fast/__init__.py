"""MMLU for transformers models. Names load on first use, so importing the package costs nothing."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from mmlu_fast.errors import MMLUFastError, MMLUFastWarning

if TYPE_CHECKING:
    from mmlu_fast.analysis.variants import compare
    from mmlu_fast.engine.layers.head_arguments import head_arguments
    from mmlu_fast.evaluation.evaluate import evaluate
    from mmlu_fast.evaluation.perplexity import perplexity
    from mmlu_fast.evaluation.score import score
    from mmlu_fast.kernels.choice_softmax import choice_softmax
    from mmlu_fast.kernels.divergence import kl_divergence, token_entropy
    from mmlu_fast.kernels.label_logprobs import label_logprobs
    from mmlu_fast.kernels.token_logprobs import token_logprobs
    from mmlu_fast.result import Result, load_result
    from mmlu_fast.scorers.server.address import Server

# In a clone's root this folder hides the installed package, which alone has the compiled module.
__path__ = pkgutil.extend_path(__path__, __name__)

__version__ = "0.2.0"
__all__ = [
    "MMLUFastError",
    "MMLUFastWarning",
    "Result",
    "Server",
    "choice_softmax",
    "compare",
    "evaluate",
    "head_arguments",
    "kl_divergence",
    "label_logprobs",
    "load_result",
    "perplexity",
    "score",
    "token_entropy",
    "token_logprobs",
]

_HOMES = {
    "Result": "result",
    "Server": "scorers.server.address",
    "choice_softmax": "kernels.choice_softmax",
    "compare": "analysis.variants",
    "evaluate": "evaluation.evaluate",
    "head_arguments": "engine.layers.head_arguments",
    "kl_divergence": "kernels.divergence",
    "label_logprobs": "kernels.label_logprobs",
    "load_result": "result",
    "perplexity": "evaluation.perplexity",
    "score": "evaluation.score",
    "token_entropy": "kernels.divergence",
    "token_logprobs": "kernels.token_logprobs",
}


def __getattr__(name: str) -> Any:
    if name == "integrations":
        return importlib.import_module("mmlu_fast.integrations")
    if name not in _HOMES:
        raise AttributeError(f"module 'mmlu_fast' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"mmlu_fast.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""An lm-eval back end. Importing this module registers it as `mmlu_fast`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from mmlu_fast.engine import Engine, EngineOptions, ModelHandle
from mmlu_fast.engine.model.language_model import LanguageModel
from mmlu_fast.errors import UsageError, import_extra, warn
from mmlu_fast.evaluation.score import score_pairs, score_queries
from mmlu_fast.prompts.encoder import spanning_warning
from mmlu_fast.queries import Query
from mmlu_fast.results.record import grouped

import_extra("lm_eval", "lm-eval")

import lm_eval.models  # noqa: E402, F401  (lm-eval lists its own back ends only while its registry is empty)
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

from mmlu_fast.integrations.lm_eval_generation import generated, is_greedy  # noqa: E402


@register_model("mmlu_fast")
class FastLM(HFLM):
    """lm-eval's `hf` back end, with log-likelihoods and greedy generation on our engine.

    `model` is a loaded model, a hub name or a folder. Further arguments are `trust_hooks` and those of `hf`.
    """

    def __init__(self, model: Any = None, tokenizer: Any = None, max_length: int | None = None, **options: Any) -> None:
        model = options.pop("pretrained", None) if model is None else model
        self._options = EngineOptions(trust_hooks=bool(options.pop("trust_hooks", False)))
        self._spanning: list[str] = []
        if model is None:
            raise UsageError("name the model: --model_args pretrained=NAME")
        if options.get("mixed_precision_dtype"):
            raise UsageError("mixed_precision_dtype is not supported; load the model in that dtype with dtype=")
        with ExitStack() as self._while_loading:
            if isinstance(model, nn.Module):
                model = LanguageModel(model).module
                self._keep_head(model)
                for module in model.modules():  # HFLM calls eval()
                    self._while_loading.callback(setattr, module, "training", module.training)
            else:
                model = str(model)
                best = torch.accelerator.current_accelerator(check_available=True)
                options["device"] = options.get("device") or (best.type if best else "cpu")
            super().__init__(model, tokenizer=tokenizer, max_length=max_length, **options)

    def _create_model(self, *args: Any, **options: Any) -> None:
        super()._create_model(*args, **options)
        self._keep_head(self.model)

    def _keep_head(self, model: nn.Module) -> None:
        """HFLM calls tie_weights(), which overwrites the head of a model such as Flan-T5."""
        self._while_loading.enter_context(patch.object(model, "tie_weights", lambda: None))

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self.add_bos_token is not None or self.custom_prefix_token_id is not None:
            self._spanning.clear()
            answered = super().loglikelihood(requests, disable_tqdm)  # lm-eval tokenises, in the way asked of it
            if self._spanning:
                warn(spanning_warning(self._spanning, len(requests)))
            return answered
        pairs = [request.args for request in requests]
        found = score_pairs(self._engine(), pairs, self.max_length, self._shows(disable_tqdm))
        return self._remembered("loglikelihood", pairs, list(map(tuple, found)))

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts: dict[int, str] = {}
        for numbers in grouped(range(len(requests)), lambda number: repr(requests[number].args[1])).values():
            alike = [requests[number] for number in numbers]
            if is_greedy(self, alike[0].args[1]):
                found = generated(self, self._engine(), alike, self._shows(disable_tqdm))
            else:
                found = super().generate_until(alike, disable_tqdm)
            texts.update(zip(numbers, found, strict=True))
        return [texts[number] for number in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows, owners = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                windows.append((None, *make_disjoint_window(window)))
                owners.append(number)
        totals = [0.0] * len(requests)
        for owner, found in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            totals[owner] += found[0]
        return self._remembered("loglikelihood_rolling", [request.args for request in requests], totals)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any) -> list[Any]:
        contexts = {key: np.array(key, np.int32) for key in {tuple(context) for _, context, _ in requests}}
        queries = [
            Query(number, f"request {number}", contexts[tuple(context)], np.empty(0, np.int32), (tuple(continuation),))
            for number, (_, context, continuation) in enumerate(requests)
        ]
        for query in queries:
            query.check_lengths(self.max_length)
        found = score_queries(self._engine(), queries, self.max_length, self._shows(disable_tqdm))
        return self._remembered(
            "loglikelihood", [request[0] for request in requests], [tuple(scores[0]) for scores in found]
        )

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        before, beyond = super()._encode_pair(context, continuation)
        if self.backend == "causal" and before + beyond != self.tok_encode(context + continuation):
            self._spanning.append(f"{context[-20:]!r} + {continuation[:20]!r}")
            beyond = beyond or self.tok_encode(
                context[len(context.rstrip()) :] + continuation, add_special_tokens=False
            )
        return before, beyond

    def _model_generate(self, *args: Any, **options: Any) -> Any:
        with LanguageModel(self.model).borrowed():
            return super()._model_generate(*args, **options)

    def _engine(self) -> Engine:
        return Engine(ModelHandle(self.model, self.tokenizer), self._options)

    def _shows(self, disable_tqdm: bool) -> bool:
        return not disable_tqdm and self.rank == 0

    def _remembered(self, kind: str, keys: Sequence[Any], results: list[Any]) -> list[Any]:
        for key, result in zip(keys, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial(kind, key, result)
        return results

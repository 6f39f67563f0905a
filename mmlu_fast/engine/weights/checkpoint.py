"""A model given by name or folder: its config and headers first, its weights only when asked."""

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, logging

from mmlu_fast.engine.agreement import is_out_of_memory
from mmlu_fast.engine.weights.stored import FileTensor, read_header
from mmlu_fast.errors import BudgetError, MMLUFastError, ModelError, import_extra

_INDEX = "model.safetensors.index.json"


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Loading fails in as many exception types as there are libraries under transformers."""
    try:
        yield
    except MMLUFastError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise BudgetError(f"cannot {what}: out of memory. Pass max_memory to stream the weights") from error
        raise ModelError(f"cannot {what}: {error}") from error


class Checkpoint:
    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
            raise ModelError(f"there is no model folder at {name}")
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        self.revision, self.trust_remote_code = revision, trust_remote_code
        self.adapter: tuple[str, str | None] | None = None  # a PEFT adapter's name and revision
        with explained(f"read the config of {name}"):
            if adapter_config := self.file("adapter_config.json"):
                settings = json.loads(adapter_config.read_text(encoding="utf-8"))
                self.adapter = self.name, revision
                self.adapter_files = [
                    adapter_config,
                    self.file("adapter_model.safetensors") or self.file("adapter_model.bin"),
                ]
                self.own_tokenizer = self.file("tokenizer_config.json") is not None
                if not settings.get("base_model_name_or_path"):
                    raise ModelError(
                        f"{adapter_config} names no base model; load the adapter yourself and pass the model"
                    )
                self.name, self.revision = settings["base_model_name_or_path"], settings.get("revision")
            if (path := self.file("config.json")) is None:
                raise ModelError(
                    f"found no config.json for {self.name}. Give a model's folder, or a hub name that can be reached"
                )
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self.options)
        self.commit = path.parent.name if path.parent.parent.name == "snapshots" else self.revision

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def quantisation(self) -> dict[str, Any]:
        found = getattr(self.config, "quantization_config", None) or {}
        return found if isinstance(found, dict) else found.to_dict()

    def file(self, name: str) -> Path | None:
        path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return path and Path(path)

    @cached_property
    def tensors(self) -> dict[str, FileTensor]:
        """From the shards' headers; empty where the weights are not in safetensors."""
        with explained(f"read the weights of {self.name}"):
            if single := self.file("model.safetensors"):
                return read_header(single)
            if (index := self.file(_INDEX)) is None:
                return {}
            places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            tensors: dict[str, FileTensor] = {}
            for shard in sorted(set(places.values())):
                if (path := self.file(shard)) is None:
                    raise ModelError(f"the shard {shard} is missing from {self.name}, though {_INDEX} lists it")
                tensors |= read_header(path)
        if absent := [name for name in places if name not in tensors]:
            raise ModelError(f"{absent[0]} is not in the shard {places[absent[0]]}, though {_INDEX} lists it there")
        return tensors

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with its parameters on the meta device, and its buffers set up as loading would."""
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        with explained(f"build {self.name} from its config"), torch.random.fork_rng([]):
            with torch.device("meta"):
                model = self._auto_class().from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)
            for module in model.modules():
                vars(module).pop("_is_hf_initialized", None)
                for name, buffer in module.named_buffers(recurse=False):
                    fill = torch.nan if buffer.is_floating_point() else 0
                    module._buffers[name] = torch.full_like(buffer, fill, device="cpu")
            model.initialize_weights()
        return model.eval()

    def load(self, device: torch.device, dtype: torch.dtype, *, quiet: bool) -> Any:
        with explained(f"load {self.name}"), ExitStack() as stack:
            if quiet and logging.is_progress_bar_enabled():
                logging.disable_progress_bar()
                stack.callback(logging.enable_progress_bar)
            model, report = self._auto_class().from_pretrained(
                self.name,
                dtype=dtype,
                device_map={"": device},
                use_kernels=False,  # no code is fetched from the hub unasked
                ignore_mismatched_sizes=True,  # they are reported below, by name
                output_loading_info=True,
                **self.options,
            )
        # transformers fills in such tensors with random values, and goes on.
        if missing := sorted(report["missing_keys"]):
            raise ModelError(f"{self.name} has no tensor for {missing[0]} ({len(missing)} are missing in all)")
        for name, found, wanted in sorted(report["mismatched_keys"]):
            raise ModelError(f"{name} in {self.name} has shape {list(found)}, but the config calls for {list(wanted)}")
        if self.adapter is None:
            return model
        peft = import_extra("peft", "peft")
        with explained(f"load the adapter {self.adapter[0]}"), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return peft.PeftModel.from_pretrained(model, self.adapter[0], revision=self.adapter[1])

    def _auto_class(self) -> Any:
        kind, remote = type(self.config), getattr(self.config, "auto_map", None) or {}
        if getattr(self.config, "is_encoder_decoder", False):
            return transformers.AutoModelForSeq2SeqLM
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            if any(name.endswith("ForMaskedLM") for name in self.config.architectures or ()):
                raise ModelError(f"{self.name} is a masked language model, and does not predict the next token")
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        raise ModelError(f"{self.name} is a {self.config.model_type} model, which does not generate text")

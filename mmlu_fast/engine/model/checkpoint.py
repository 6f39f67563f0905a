"""A model given by name or folder: its config and headers first, its weights only when asked."""

import copy
import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.model.adapter_files import Adapter
from mmlu_fast.engine.model.rope_settings import merge_rope_spellings
from mmlu_fast.engine.model.weight_files import WeightFiles
from mmlu_fast.engine.runtime.failures import is_out_of_memory
from mmlu_fast.engine.storage import modelopt
from mmlu_fast.engine.storage.formats import FP8, Format, find_weights, format_of, method_of, quantisation_of
from mmlu_fast.engine.storage.quantised import Quantised, Weight
from mmlu_fast.engine.storage.rearranged import Rearranged
from mmlu_fast.engine.storage.stored import FileTensor, Stamp, replaced
from mmlu_fast.errors import BudgetError, MMLUFastError, ModelError

# While it builds a model, transformers changes torch's default dtype and initialisers for the whole process.
BUILDING = threading.RLock()

# What DDP, torch.compile, activation checkpointing and FSDP add to the names in a state dict.
_WRAPPER_NAMES = re.compile(r"^(_orig_mod\.|module\.)+|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Kimi K2 is DeepSeek-V3 under another name. These need remote code for their tokenizer, but the remote model beside it
# was written for an earlier transformers, so the built-in class runs whatever trust_remote_code says.
BUILT_IN_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}
_MODEL_FILES = ("config.json", "adapter_*", "*model*.safetensors*", "pytorch_model*")


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn any error into one of ours: loading fails in as many ways as there are libraries under transformers."""
    try:
        yield
    except MMLUFastError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise BudgetError(f"cannot {what}: out of memory. Pass max_memory to stream the weights") from error
        raise ModelError(f"cannot {what}: {error}") from error


def build_skeleton(build: Callable[[], Any]) -> Any:
    """The model that `build` makes, with its parameters on the meta device and its buffers computed on the CPU."""
    with BUILDING, torch.random.fork_rng([]):
        with torch.device("meta"):
            model = build()
        for module in model.modules():
            internals.mark_uninitialised(module)
            for name, buffer in module.named_buffers(recurse=False):
                fill = torch.nan if buffer.is_floating_point() else 0
                module._buffers[name] = torch.full_like(buffer, fill, device="cpu")
        model.initialize_weights()
    return model.eval()


def without_wrappers(name: str) -> str:
    """A tensor's name as the model inside the training wrappers has it."""
    return _WRAPPER_NAMES.sub("", name)


class Checkpoint:
    """For an adapter, `name` and the config are those of its base."""

    adapter: Adapter | None = None
    by_ranges = False  # its weights are read from the hub as they are needed
    may_omit_buffers = False  # in its format, an absent buffer has its default value
    _modelopt_config: Mapping[str, Any] = {}  # where that is not in config.json

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool, download: bool = True) -> None:
        self.name, self.revision, self.trust_remote_code = _expanded(name), revision, trust_remote_code
        self._stamps = _stamps(self.name)
        with explained(f"read the config of {name}"):
            self.adapter = Adapter.find(self.name, revision)
            config_path = self._move_to_base(self.adapter) if self.adapter else self._config_path()
            self._stated_config = json.loads(config_path.read_text(encoding="utf-8"))
            self.config = self._read_config()
            merge_rope_spellings(self.config, self._stated_config, config_path)
        is_in_hub_cache = config_path.parent.parent.name == "snapshots"
        self.commit = config_path.parent.name if is_in_hub_cache else self.revision
        if self.on_hub:
            self.revision = self.commit  # a branch may move before the weights are fetched
            self.by_ranges = not download
        if not self.quantisation and (path := self.file(modelopt.CONFIG_FILE)):
            with explained(f"read {path}"):
                self._modelopt_config = {"quant_method": "modelopt"} | json.loads(path.read_text(encoding="utf-8"))
        if self.format and self.format.refusal:
            raise ModelError(f"{self.name} {self.format.refusal}; load it with that, and pass the model")
        if self.format and self.needs_its_library and not internals.has_quantiser(method_of(self.quantisation)):
            raise ModelError(
                f"{self.name} is in a format that neither mmlu_fast nor transformers knows, {self.format.name}"
            )

    def _read_config(self) -> Any:
        if model_type := BUILT_IN_TYPES.get(self._stated_config.get("model_type")):
            settings = {
                key: value for key, value in self._stated_config.items() if key not in ("auto_map", "model_type")
            }
            return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings), name_or_path=self.name)
        return transformers.AutoConfig.from_pretrained(self.name, **self.options)

    def _config_path(self) -> Path:
        if (path := self.file("config.json")) is None:
            raise ModelError(
                f"found no config.json for {self.name}. Give a model's folder, or a hub name that can be reached"
            )
        return path

    def _move_to_base(self, adapter: Adapter) -> Path:
        """Stand for the adapter's base from now on, and return the path of that model's config."""
        try:
            self.name, self.revision = _expanded(adapter.base), adapter.config.get("revision")
            self._stamps |= _stamps(self.name)
            return self._config_path()
        except (ModelError, OSError, ValueError) as error:
            raise adapter.base_not_found(error) from error

    @property
    def on_hub(self) -> bool:
        return not Path(self.name).exists()

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def adapter_config(self) -> dict[str, Any] | None:
        return self.adapter.config if self.adapter else None

    @property
    def adapter_files(self) -> list[Path | None]:
        return [self.adapter.config_path, self.adapter.weights_path] if self.adapter else []

    @property
    def quantisation(self) -> dict[str, Any]:
        return quantisation_of(self.config) or dict(self._modelopt_config)

    @cached_property
    def format(self) -> Format | None:
        """The quantised format that the config states."""
        return format_of(self.quantisation)

    @cached_property
    def found_format(self) -> Format | None:
        """The quantised format, judged by the tensors too: FP8 needs no config."""
        return self.format or (FP8 if any(isinstance(weight, Quantised) for weight in self.weights.values()) else None)

    @property
    def needs_its_library(self) -> bool:
        """Whether it is quantised in a format that we cannot dequantise."""
        return self.format is not None and self.format.find is None

    @property
    def stated_dtype(self) -> torch.dtype | None:
        return self.config.dtype or self.config.get_text_config(decoder=True).dtype

    @property
    def is_at_hand(self) -> bool:
        """Whether it is a local folder or file with weights in a form that we read."""
        place = Path(self.name)
        return place.is_file() or any(place.glob("model*.safetensors"))

    @property
    def has_only_pickles(self) -> bool:
        """Whether it is a local folder whose weights are in PyTorch's older format."""
        return not self.is_at_hand and any(Path(self.name).glob("pytorch_model*.bin"))

    def file(self, name: str) -> Path | None:
        """The path of one of its files, which is downloaded if need be."""
        return internals.optional_file(self.name, name, self.revision)

    def require_unchanged(self, *, may_be_replaced: bool = False) -> None:
        """Raise if a folder's files are not those first seen.

        With `may_be_replaced`, only writing into a safetensors file counts, which changes weights mapped from it.
        """
        for path, stamp in self._stamps.items():
            try:
                now = Stamp.of(path.stat())
            except FileNotFoundError:
                now = None
            written_to = now and now.inode == stamp.inode and path.suffix == ".safetensors"
            if now != stamp and (written_to or not may_be_replaced):
                raise replaced(path)

    @cached_property
    def generation_config(self) -> Any:
        """Its settings for `generate`, the end-of-turn tokens among them. An adapter's end tokens join its base's."""
        with explained(f"read the generation config of {self.name}"):
            settings = transformers.GenerationConfig.from_model_config(copy.deepcopy(self._stated_config))
            end_tokens = _end_tokens(settings)
            if path := self.file("generation_config.json"):
                settings = transformers.GenerationConfig.from_pretrained(path.parent)
                end_tokens = _end_tokens(settings) or end_tokens
            if self.adapter and (path := self.adapter.file("generation_config.json")):
                end_tokens += _end_tokens(transformers.GenerationConfig.from_pretrained(path.parent))
        if set(end_tokens) != set(_end_tokens(settings)):
            settings.eos_token_id = list(dict.fromkeys(end_tokens))
        return settings

    @cached_property
    def tensors(self) -> dict[str, FileTensor]:
        """From the shards' headers, by their stored names; empty where the weights are not in safetensors."""
        with explained(f"read the weights of {self.name}"):
            files = WeightFiles(self.name, self.revision, by_ranges=self.by_ranges)
            return files.tensors(named_file=self._stated_config.get("transformers_weights"))

    @cached_property
    def weights(self) -> Mapping[str, Weight | Rearranged]:
        """The tensors under the model's names, with those that make one quantised weight taken together."""
        renamed = [replace(tensor, name=without_wrappers(name)) for name, tensor in self.tensors.items()]
        with explained(f"read the weights of {self.name}"):
            return find_weights({tensor.name: tensor for tensor in renamed}, self.quantisation)

    @cached_property
    def adapter_vocabulary(self) -> int | None:
        """The size of the vocabulary, if it was resized for the adapter."""
        if self.adapter is None:
            return None
        with explained(f"read the adapter {self.adapter.name}"):
            sizes = self.adapter.saved_vocabularies()
        return max(sizes - {self.config.get_text_config(decoder=True).vocab_size}, default=None)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Those that its matrices are stored in."""
        return {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1}

    @property
    def attention_options(self) -> dict[str, Any]:
        """For building the model. transformers would choose SDPA, which leaves out a soft cap on attention."""
        has_softcap = getattr(self.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if has_softcap else {}

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with its parameters on the meta device, and all else set up as loading would."""
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        options = {"dtype": dtype, "trust_remote_code": self.trust_remote_code, **self.attention_options}
        with explained(f"build {self.name} from its config"):
            model = build_skeleton(partial(self.auto_class().from_config, config, **options))
        model.generation_config = copy.deepcopy(self.generation_config)
        return model

    def auto_class(self) -> Any:
        """The `AutoModelFor...` that builds it."""
        config_class, remote_classes = type(self.config), getattr(self.config, "auto_map", None) or {}
        is_multimodal = config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if getattr(self.config, "is_encoder_decoder", False):
            return transformers.AutoModelForSeq2SeqLM
        if is_multimodal and self.adapter and self.adapter.wraps_multimodal_class:
            return transformers.AutoModelForImageTextToText
        if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote_classes:
            if any(name.endswith("ForMaskedLM") for name in self.config.architectures or ()):
                raise ModelError(f"{self.name} is a masked language model, and does not predict the next token")
            return transformers.AutoModelForCausalLM
        if is_multimodal:
            return transformers.AutoModelForImageTextToText
        raise ModelError(f"{self.name} is a {self.config.model_type} model, which does not generate text")


def _expanded(name: str) -> str:
    """A hub name as it is, or the path of a folder that exists."""
    if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
        raise ModelError(f"there is no model folder at {name}")
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _stamps(folder: str) -> dict[Path, Stamp]:
    if not Path(folder).is_dir():
        return {}
    paths = [path for pattern in _MODEL_FILES for path in Path(folder).glob(pattern) if path.is_file()]
    return {path: Stamp.of(path.stat()) for path in paths}


def _end_tokens(generation_config: Any) -> list[int]:
    stated = generation_config.eos_token_id
    return [stated] if isinstance(stated, int) else list(stated or ())

"""A model given by name or folder: its config and headers first, its weights only when asked."""

import copy
import json
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from mmlu_fast.engine.model import internals
from mmlu_fast.engine.runtime.failures import is_out_of_memory
from mmlu_fast.engine.storage.formats import FP8, Format, find_weights, format_of, method_of, quantisation_of
from mmlu_fast.engine.storage.hub import CONNECTIONS, HubFile
from mmlu_fast.engine.storage.quantised import Quantised, Weight
from mmlu_fast.engine.storage.stored import FileTensor, Stamp, read_header, replaced
from mmlu_fast.errors import BudgetError, MMLUFastError, ModelError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# While it builds a model, transformers changes torch's default dtype and initialisers for the whole process.
BUILDING = threading.RLock()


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


def _stamps(folder: str) -> dict[Path, Stamp]:
    patterns = ("config.json", "adapter_*", "*model*.safetensors*", "pytorch_model*") if Path(folder).is_dir() else ()
    return {
        path: Stamp.of(path.stat()) for pattern in patterns for path in Path(folder).glob(pattern) if path.is_file()
    }


class Checkpoint:
    adapter: tuple[str, str | None] | None = None  # a PEFT adapter's name and revision
    adapter_config: dict[str, Any] | None = None
    by_ranges = False  # its weights are read from the hub as they are needed

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool, download: bool = True) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).expanduser().is_dir():
            raise ModelError(f"there is no model folder at {name}")
        self.name = str(Path(name).expanduser()) if name.startswith("~") else name
        self.revision, self.trust_remote_code = revision, trust_remote_code
        self._stamps = _stamps(self.name)
        with explained(f"read the config of {name}"):
            if adapter_config := self.file("adapter_config.json"):
                settings = json.loads(adapter_config.read_text(encoding="utf-8"))
                self.adapter, self.adapter_config = (self.name, revision), settings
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
                self._stamps |= _stamps(self.name)
            if (path := self.file("config.json")) is None:
                raise ModelError(
                    f"found no config.json for {self.name}. Give a model's folder, or a hub name that can be reached"
                )
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self.options)
        self.commit = path.parent.name if path.parent.parent.name == "snapshots" else self.revision
        if self.on_hub:  # a branch may move before the weights are fetched
            self.revision, self.by_ranges = self.commit, not download
        if self.format and self.format.refusal:
            raise ModelError(f"{self.name} {self.format.refusal}; load it with that, and pass the model")
        if self.format and self.needs_its_library and not internals.has_quantiser(method_of(self.quantisation)):
            raise ModelError(
                f"{self.name} is in a format that neither mmlu_fast nor transformers knows, {self.format.name}"
            )

    @property
    def on_hub(self) -> bool:
        return not Path(self.name).exists()

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def quantisation(self) -> dict[str, Any]:
        return quantisation_of(self.config)

    @cached_property
    def format(self) -> Format | None:
        """As its config states it."""
        return format_of(self.quantisation)

    @cached_property
    def found_format(self) -> Format | None:
        """FP8 may show only in the tensors."""
        return self.format or (FP8 if any(isinstance(weight, Quantised) for weight in self.weights.values()) else None)

    @property
    def needs_its_library(self) -> bool:
        return self.format is not None and self.format.find is None

    @property
    def stated_dtype(self) -> torch.dtype | None:
        return self.config.dtype or self.config.get_text_config(decoder=True).dtype

    @property
    def is_at_hand(self) -> bool:
        """Whether it is a folder or file with its weights in it, in a form that we read."""
        place = Path(self.name)
        return place.is_file() or any(place.glob("model*.safetensors"))

    def file(self, name: str) -> Path | None:
        return internals.optional_file(self.name, name, self.revision)

    def require_unchanged(self, *, may_be_replaced: bool = False) -> None:
        """Raise if a folder's files are not those first seen. Mapped ones `may_be_replaced`, but not written to."""
        for path, stamp in self._stamps.items():
            try:
                now = Stamp.of(path.stat())
            except FileNotFoundError:
                now = None
            written_to = now and now.inode == stamp.inode and path.suffix == ".safetensors"
            if now != stamp and (written_to or not may_be_replaced):
                raise replaced(path)

    @cached_property
    def tensors(self) -> dict[str, FileTensor]:
        """From the shards' headers; empty where the weights are not in safetensors."""
        with explained(f"read the weights of {self.name}"):
            if not self.file(_INDEX) if self.by_ranges else self.file(_WHOLE):
                return self._header(_WHOLE)
            if (index := self.file(_INDEX)) is None:
                return {}
            places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            with ThreadPoolExecutor(CONNECTIONS, "mmlu_fast-hub") as pool:
                headers = list(pool.map(self._header, sorted(set(places.values()))))
        tensors = {name: tensor for header in headers for name, tensor in header.items()}
        if absent := [name for name in places if name not in tensors]:
            raise ModelError(f"{absent[0]} is not in the shard {places[absent[0]]}, though {_INDEX} lists it there")
        return tensors

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """The tensors, with those that make one packed weight taken together."""
        with explained(f"read the weights of {self.name}"):
            return find_weights(self.tensors, self.quantisation)

    @cached_property
    def adapter_vocabulary(self) -> int | None:
        """The size of a vocabulary that was resized for an adapter. peft then saves the embeddings whole."""
        if not self.adapter or (path := self.adapter_files[1]) is None:
            return None
        with explained(f"read the adapter {self.adapter[0]}"):
            tensors = (
                read_header(path) if path.suffix == ".safetensors" else torch.load(path, "meta", weights_only=True)
            )
        whole = r"\.(embed_tokens|wte|embed_in|word_embeddings|shared|lm_head|embed_out)(\.base_layer)?\.weight$"
        rows = {tensor.shape[0] for name, tensor in tensors.items() if re.search(whole, name)}
        return max(rows - {self.config.get_text_config(decoder=True).vocab_size}, default=None)

    def _cached(self, shard: str) -> bool:
        return isinstance(try_to_load_from_cache(self.name, shard, revision=self.commit), str)

    def _header(self, shard: str) -> dict[str, FileTensor]:
        if self.by_ranges and not self._cached(shard):
            return HubFile(self.name, str(self.commit), shard).tensors()
        if (path := self.file(shard)) is None:
            raise ModelError(f"the shard {shard} is missing from {self.name}, though {_INDEX} lists it")
        return read_header(path)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) > 1}

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model with its parameters on the meta device, and its buffers set up as loading would."""
        config = copy.deepcopy(self.config)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        with BUILDING, explained(f"build {self.name} from its config"), torch.random.fork_rng([]):
            with torch.device("meta"):
                model = self.auto_class().from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)
            for module in model.modules():
                internals.mark_uninitialised(module)
                for name, buffer in module.named_buffers(recurse=False):
                    fill = torch.nan if buffer.is_floating_point() else 0
                    module._buffers[name] = torch.full_like(buffer, fill, device="cpu")
            model.initialize_weights()
        return model.eval()

    def auto_class(self) -> Any:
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

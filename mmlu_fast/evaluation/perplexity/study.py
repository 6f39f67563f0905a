"""A study: some models on one text. All is checked first; then the reference runs, each model, and the noise floor."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mmlu_fast.analysis.perplexity import Perplexities, PerplexityResult
from mmlu_fast.data.text import Text
from mmlu_fast.engine import Engine, EngineOptions, ModelHandle, PassedChecks
from mmlu_fast.errors import BudgetError, ModelError, UsageError, check_count, said_of, warn
from mmlu_fast.evaluation.checkpoints import folder_name
from mmlu_fast.evaluation.perplexity.chunk_run import plan_run
from mmlu_fast.evaluation.perplexity.reference import TextReference
from mmlu_fast.evaluation.perplexity.variant import Variant
from mmlu_fast.evaluation.progress import ProgressBar
from mmlu_fast.evaluation.ranks import Ranks
from mmlu_fast.evaluation.reference import open_reference, release_weights, require_same_vocabulary
from mmlu_fast.evaluation.run import announce_hashing
from mmlu_fast.prompts.chunks import Chunks
from mmlu_fast.results.perplexity_record import PerplexityRecord
from mmlu_fast.scorers.local import model_info
from mmlu_fast.scorers.server.address import as_server
from mmlu_fast.terminal import printable

_LEAST_CONTEXT = 3  # with fewer tokens, none comes after the middle one


def perplexity(
    model: Any,
    text: str | os.PathLike[str],
    *,
    context: int = 512,
    chunks: int | None = None,
    reference: Any = None,
    noise_floor: bool = True,
    tokenizer: Any = None,
    name: str | Sequence[str] | None = None,
    device: str | int | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    trust_remote_code: bool = False,
    download: bool = True,
    auto_tokenizer: bool = False,
    max_memory: int | str | None = None,
    max_host_memory: int | str | None = None,
    path: str = "auto",
    pack_tokens: int | None = None,
    trust_hooks: bool = False,
    distributed: bool | None = None,
    output: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Any:
    """A model's perplexity on a text by llama.cpp's method, and its KL from a reference.

    The text is cut into chunks of `context` tokens, and the second half of each is scored. The arguments that are not
    listed here are as for `evaluate`.

    Args:
        model: a loaded model, a hub name, a folder or a GGUF file; or a list of them.
        text: a Path to a UTF-8 file, or the text itself as a str.
        chunks: score only the first so many.
        reference: another model, whose tokenizer cuts the text. It runs once, however many models there are.
        noise_floor: also measure what rounding alone gives, if the reference is given by name.
        name: what results call the model; for a list of models, a list.
        max_host_memory: also bounds the reference's hidden states, which otherwise go to a temporary file.
        output: a folder, in which each model gets one of its own. An unfinished run resumes from it.

    Returns:
        A PerplexityResult; for a list of models, a sequence of them that prints as one table.
    """
    is_list = isinstance(model, list | tuple)
    models, names = (list(model) if is_list else [model]), _names(name, count=len(model) if is_list else 1)
    if context is None:
        raise UsageError("context must be a number of tokens, such as 512")
    check_count("context", context, least=_LEAST_CONTEXT)
    check_count("chunks", chunks)
    if any(map(as_server, [*models, reference])):
        raise UsageError("perplexity needs the probability of every token, which a server does not give")
    options = EngineOptions(
        device=device,
        dtype=dtype,
        max_memory=max_memory,
        max_host_memory=max_host_memory,
        path=path,
        pack_tokens=pack_tokens,
        trust_hooks=trust_hooks,
    )
    loading = {"trust_remote_code": trust_remote_code, "download": download, "auto_tokenizer": auto_tokenizer}
    with Ranks(distributed) as ranks:
        source = Text(text)
        handles = [ModelHandle(each, tokenizer, revision=revision, **loading) for each in models]
        base = _reference_of(handles, reference, loading)
        for handle in [*handles, *([base] if base else [])]:
            _require_suitable(handle, context=int(context))

        def cut_by(handle: ModelHandle) -> Chunks:
            return Chunks(source, handle.tokenizer, context=int(context), most=chunks and int(chunks))

        if base or tokenizer is not None:
            texts = [cut_by(base if base and tokenizer is None else handles[0])] * len(handles)
        else:
            texts = list(map(cut_by, handles))
        study = _Study(
            options=options,
            ranks=ranks,
            output=None if output is None else Path(output).expanduser(),
            progress=progress and ranks.rank == 0,
            passed_checks=PassedChecks(),
        )
        records, floor = study.run(handles, texts, names=names, base=base, noise_floor=noise_floor)
    results = tuple(PerplexityResult.of(record, noise_floor=floor) for record in records)
    return Perplexities(results) if is_list else results[0]


def _names(name: Any, *, count: int) -> list[str | None]:
    if count == 0:
        raise UsageError("the list of models is empty")
    if name is None:
        return [None] * count
    names = list(name) if isinstance(name, list | tuple) else [name]
    if len(names) != count or not all(isinstance(each, str) and each.strip() for each in names):
        raise UsageError(f"name must be some text for each of the {count} models, not {name!r}")
    return names


def _reference_of(handles: Sequence[ModelHandle], reference: Any, loading: Mapping[str, Any]) -> ModelHandle | None:
    if reference is None:
        return None
    with said_of("the reference"):
        base = open_reference(reference, handles[0].tokenizer, loading)
    for handle in handles:
        require_same_vocabulary(handle, base)
    return base


def _require_suitable(handle: ModelHandle, *, context: int) -> None:
    if handle.encoder_decoder:
        raise ModelError(f"{handle.name} is an encoder-decoder, which does not continue a text and has no perplexity")
    if (limit := handle.stated_context_length()) and context > limit:
        raise UsageError(f"context is {context:,}, but {handle.name} takes at most {limit:,} tokens")


@dataclass(frozen=True, kw_only=True)
class _Study:
    """Only a Variant or the TextReference holds an engine, so a model's weights go when its turn is over."""

    options: EngineOptions
    ranks: Ranks
    output: Path | None
    progress: bool
    passed_checks: PassedChecks  # variants of one model have one structure, which is checked once

    def run(
        self,
        handles: Sequence[ModelHandle],
        texts: Sequence[Chunks],
        *,
        names: Sequence[str | None],
        base: ModelHandle | None,
        noise_floor: bool,
    ) -> tuple[list[PerplexityRecord], PerplexityRecord | None]:
        """Each model's record, and that of the noise floor."""
        folders = [self._folder(handle, name) for handle, name in zip(handles, names, strict=True)]
        if self.output and len(set(folders)) < len(folders):
            raise UsageError(
                "two of the models would share a folder: they have one name, or differ only in punctuation"
            )
        reference = self._reference(base, texts[0]) if base else None
        variants = []
        for handle, text, name, folder in zip(handles, texts, names, folders, strict=True):
            with said_of(name or handle.name) if len(handles) > 1 else nullcontext():
                variants.append(self._variant(handle, text, reference, name=name, folder=folder))
        if base and reference and noise_floor and not base.loaded:
            variants += self._noise_floor(base, texts[0], reference)

        with ExitStack() as stack:
            for shared in [variant.shared for variant in variants]:
                stack.enter_context(shared)
            if reference:
                needed = {number for variant in variants for number in variant.reference_chunks}
                stack.enter_context(reference).compute(needed, progress=self.progress)
            records = [self._measure(variants.pop(0), among_others=len(handles) > 1) for _ in handles]
            return records, self._measure_noise_floor(variants.pop()) if variants else None

    def _folder(self, handle: ModelHandle, name: str | None, suffix: str = "") -> Path | None:
        known_as = name if name and handle.loaded else handle.name
        return self.output and self.output / (folder_name(known_as)[-100:].lstrip("-.") + suffix)

    def _checked_engine(self, handle: ModelHandle, options: EngineOptions, text: Chunks) -> Engine:
        """Tokens that the model lacks, and a budget that is too small, are refused before any model runs."""
        for group in text.query_groups:
            handle.check_ids(group)
        engine = Engine(handle, options, None if handle.loaded else self.passed_checks)
        plan_run(engine, text, states=False)
        return engine

    def _fingerprint(self, engine: Engine) -> str | None:
        if self.output is None and self.ranks.size == 1:
            return None
        if self.progress:
            announce_hashing(model_info(engine))
        return engine.fingerprint

    def _reference(self, base: ModelHandle, text: Chunks) -> TextReference:
        with said_of("the reference"):
            engine = self._checked_engine(base, self.options.for_reference(base), text)
            fingerprint = self._fingerprint(engine)
            return TextReference(engine, text, fingerprint=fingerprint, output=self.output, rank=self.ranks.rank)

    def _variant(
        self,
        handle: ModelHandle,
        text: Chunks,
        reference: TextReference | None,
        *,
        name: str | None,
        folder: Path | None,
    ) -> Variant:
        engine = self._checked_engine(handle, self.options, text)
        return Variant(
            engine,
            text,
            self.ranks,
            numbers=text.numbers,
            reference=reference,
            name=name,
            fingerprint=self._fingerprint(engine),
            folder=folder,
        )

    def _noise_floor(self, base: ModelHandle, text: Chunks, reference: TextReference) -> list[Variant]:
        """The reference's own weights on a sample of the chunks: in 16 bits if it ran in float32, else in float32."""
        dtype = "bfloat16" if reference.info.dtype == "float32" else "float32"
        engine, obstacle = None, None
        try:
            engine = self._checked_engine(base, replace(self.options, dtype=dtype), text)
            if engine.loads_through_its_library:
                obstacle = "its quantiser's library decides the dtype"
        except BudgetError as error:
            obstacle = str(error)
        if obstacle := next(filter(None, self.ranks.gather("noise floor", obstacle)), None):
            warn(f"there is no noise floor, since the reference cannot run in {dtype}: {obstacle}")
            return []
        assert engine
        floor = Variant(
            engine,
            text,
            self.ranks,
            numbers=text.sample(text.numbers),
            reference=reference,
            name="noise floor",
            fingerprint=reference.info.fingerprint,
            folder=self._folder(base, None, suffix=f".noise-floor-{dtype}"),
        )
        return [floor]

    def _measure(self, variant: Variant, *, among_others: bool) -> PerplexityRecord:
        release_weights()
        if self.progress:
            ProgressBar().note(printable(f"Scoring {variant.info.name}"))
        with said_of(variant.info.name) if among_others else nullcontext():
            return variant.measure(progress=self.progress)

    def _measure_noise_floor(self, floor: Variant) -> PerplexityRecord | None:
        """Its failure must not cost the models' results."""
        try:
            return self._measure(floor, among_others=True)
        except (BudgetError, ModelError) as error:
            if self.ranks.size > 1:  # the other ranks wait for this one's chunks
                raise
            warn(f"left out the {error}")
            return None

"""A job as microbatches, gathered into waves.

A *wave* is the microbatches that pass each step together, and so share one load of its weights. A streamed wave is cut
into *checkpoint segments* of about a minute's work a step. A KV cache is passed from microbatch to microbatch only
within a segment, so between two segments the microbatches' own tensors are all that has to be saved.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.head import Head, HeadInput
from mmlu_fast.engine.layers.split import Step
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.experts import ExpertRequest
from mmlu_fast.engine.memory.plan import MemoryPlan
from mmlu_fast.engine.memory.saved_wave import SavedWave, WaveFile
from mmlu_fast.engine.memory.weights import Embeds, Weights
from mmlu_fast.engine.packing.packs import split_tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.runtime.usage import Usage
from mmlu_fast.errors import warn

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One attempt at some sequences of a stage."""

    requests: Requests
    sequences: np.ndarray
    pack_tokens: int
    usage: Usage
    audited: Sequence[int] = ()  # sequences to run first, since other scores are held back until theirs are checked
    isolate: bool = False  # keep a NaN within its own branch of the tree
    wave_tokens: int = 0
    file: WaveFile | None = None  # where a streamed wave is saved as it goes
    saved: SavedWave | None = None  # this job's wave, from an earlier attempt


class Microbatch(Protocol):
    """The tokens that go through a step together: a pack of the tree, or a padded batch of prompts."""

    @property
    def tokens(self) -> np.ndarray:
        """All of them, padding included."""

    def begin(self, skipped_steps: int = 0, notes: Any = None) -> None:
        """Run what comes before the blocks. When a wave is resumed, some steps are skipped and its tensors restored."""

    def run(self, step: Step) -> ExpertRequest | None:
        """Run a step. If that has streamed experts, stop there and ask for them."""

    def resume(self, step: Step, expert_sums: Tensor) -> ExpertRequest | None:
        """Go on with the step, given the answer to the last request."""

    def finish(self) -> Iterable[HeadInput]:
        """Run what comes after the blocks, up to the head."""

    def tensors(self) -> Mapping[str, Tensor]:
        """All that it holds between steps."""

    def notes(self) -> Any:
        """What `begin` needs to skip the steps so far, in plain values."""

    def close(self) -> None: ...


class ExecutionPath:
    """How prompts share tokens. A path that exists has passed its self-check, or makes it during its waves."""

    head: Head
    least_positions = 1  # that are worth a call of the head, which reads all its weights
    shares_tokens = True

    def __init__(self, weights: Weights) -> None:
        self.weights, self.model = weights, weights.model

    def microbatches(self, job: Job, sequences: np.ndarray) -> list[Microbatch]:
        raise NotImplementedError

    def tokens_held(self, microbatch: Microbatch) -> int:
        """The room that it takes in a streamed wave."""
        return microbatch.tokens.size

    def findings(self) -> Any:
        """What its self-check has learnt, for `PassedChecks` to keep."""
        raise NotImplementedError

    def trial(self, probe: np.ndarray) -> Microbatch | None:
        """A microbatch that checks the path as it goes through a wave, on the beginning of these tokens."""
        return None

    def rows_at(self, step: Step, microbatch: Microbatch) -> int:
        """How many of the microbatch's tokens go through that step."""
        return microbatch.tokens.size

    def steps(self, first: int = 0, *, several_chunks: bool = False) -> Generator[Step, None, None]:
        """Each step from the `first` on, while it is ready to be run."""
        return self.weights.steps(first, several_chunks=several_chunks)


class _Restored(NamedTuple):
    steps_passed: int
    notes: Any
    tensors: dict[str, Tensor]


class Wave:
    def __init__(self, segments: list[list[Microbatch]], *, trial: Microbatch | None = None, chunk_tokens: int = 0):
        self.tokens = sum(microbatch.tokens.size for microbatch in chain(*segments))
        self.segments, self.trial = [[trial], *segments] if trial else segments, trial
        self._chunk_tokens = chunk_tokens
        self.first_step = 0
        self._first_segment = 0  # of the first step
        self._file: WaveFile | None = None
        self._restored: dict[int, _Restored] = {}  # by the id of a microbatch

    @property
    def microbatches(self) -> list[Microbatch]:
        return list(chain(*self.segments))

    def keep_in(self, file: WaveFile, job: Job, path: ExecutionPath, sequences: np.ndarray) -> None:
        """Have it saved as it goes, and go on from the job's saved wave if that is this one."""
        # The dtype may not be the one that the run began in, if float16 has overflowed.
        shape = (type(path).__name__, path.model.dtype, path.weights.splits.steps, list(map(len, self.segments)))
        digest = hashlib.sha256(repr(shape).encode())
        for microbatch in self.microbatches:
            digest.update(b"%d " % microbatch.tokens.size + microbatch.tokens.tobytes())
        queries = np.unique(job.requests.query_of[sequences])
        self._file = file
        self._unstarted = SavedWave(
            run=file.run,
            queries=[job.requests.queries[query].number for query in queries],
            pack_tokens=job.pack_tokens,
            tokens=self.tokens,
            layout=digest.hexdigest(),
            step=0,
            segments=0,
            microbatches=[],
        )
        if (saved := job.saved) is None:
            return
        if saved.layout != self._unstarted.layout:
            warn("the wave that was saved had other tokens, another dtype or another path, so its work is done again")
            return
        self.first_step, self._first_segment, states = saved.step, saved.segments, iter(saved.microbatches)
        for number, segment in enumerate(self.segments):
            steps_passed = saved.step + 1 if number < saved.segments else saved.step
            self._restored |= {id(microbatch): _Restored(steps_passed, **next(states)) for microbatch in segment}

    def begin(self, microbatch: Microbatch) -> None:
        if (restored := self._restored.get(id(microbatch))) is None:
            microbatch.begin()
            return
        microbatch.begin(restored.steps_passed, restored.notes)
        tensors = microbatch.tensors()
        if unplaced := restored.tensors.keys() - tensors.keys():
            raise Failure(f"the wave that was saved has {min(unplaced)}, and no place for it")
        for name, saved in restored.tensors.items():
            tensors[name].data = saved.to(tensors[name].device, copy=True)

    def steps_restored(self, microbatch: Microbatch) -> int:
        """How many steps it passed in an earlier attempt."""
        restored = self._restored.get(id(microbatch))
        return restored.steps_passed if restored else 0

    def segments_left(self, step_number: int) -> list[tuple[int, list[Microbatch]]]:
        first = self._first_segment if step_number == self.first_step else 0
        return list(enumerate(self.segments))[first:]

    def chunks(self, segment: Sequence[Microbatch], rows_of: Callable[[Microbatch], int]) -> list[list[Microbatch]]:
        """A segment in runs that can wait for a step's experts together. Each run loads the experts again."""
        return in_chunks(segment, self._chunk_tokens, size=rows_of)

    @property
    def has_several_chunks(self) -> bool:
        segments = (segment for segment in self.segments if segment != [self.trial])
        return sum(len(self.chunks(segment, lambda each: each.tokens.size)) for segment in segments) > 1

    def save_if_due(self, *, step_number: int, segments_done: int, store: ActivationStore) -> None:
        def snapshot() -> SavedWave:
            states = [{"tensors": store.on_host(each), "notes": each.notes()} for each in self.microbatches]
            if segments_done == len(self.segments):
                return self._unstarted._replace(step=step_number + 1, segments=0, microbatches=states)
            return self._unstarted._replace(step=step_number, segments=segments_done, microbatches=states)

        if self._file:
            self._file.write_if_due(snapshot)


def waves(path: ExecutionPath, job: Job) -> Iterator[Wave]:
    """With resident weights a wave is one microbatch, or a few if they stay quantised. Otherwise, as many as fit."""
    if path.weights.streamed:
        planned = deque(_streamed_waves(path, job))
    else:
        microbatches, count = path.microbatches(job, job.sequences), path.weights.plan.packs_a_wave
        planned = deque(Wave([microbatches[first : first + count]]) for first in range(0, len(microbatches), count))
        del microbatches
    job.usage.expect(sum(wave.tokens for wave in planned))
    while planned:  # one that has run is not kept
        yield planned.popleft()


def _streamed_waves(path: ExecutionPath, job: Job) -> Iterator[Wave]:
    requests, plan = job.requests, path.weights.plan
    for sequences, segments in divide_into_waves(
        requests,
        job.sequences,
        plan=plan,
        most=job.wave_tokens,
        shares=path.shares_tokens,
        cut=partial(path.microbatches, job),
        held=path.tokens_held,
    ):
        longest = int(sequences[requests.input_lengths[sequences].argmax()])
        wave = Wave(
            segments,
            trial=path.trial(requests.source(longest)),
            chunk_tokens=plan.chunk_tokens * job.pack_tokens // plan.pack_tokens,  # it shrinks when the pack has had to
        )
        if job.file:
            wave.keep_in(job.file, job, path, sequences)
        yield wave


def divide_into_waves(
    requests: Requests,
    sequences: np.ndarray,
    *,
    plan: MemoryPlan,
    most: int,
    shares: bool,
    cut: Callable[[np.ndarray], list[Embeds]],
    held: Callable[[Embeds], int],
) -> Iterator[tuple[np.ndarray, list[list[Embeds]]]]:
    """Waves of at `most` so many tokens: each one's sequences, and its segments as `cut` makes them into microbatches.

    `held` gives the tokens that a microbatch counts for. A wave follows from its own queries alone, so that a later
    attempt can make it again.
    """
    sequences = np.sort(sequences)
    lengths, queries = requests.input_lengths[sequences], requests.query_of[sequences]

    def split(most_tokens: int) -> list[np.ndarray]:
        return split_tree(requests, sequences, max(most_tokens, 1), shares=shares)

    segments = [cut(part) for part in split(plan.segment_tokens_for(int(lengths.max())))]
    tokens = sum(map(held, chain(*segments)))
    if tokens <= most or queries.min() == queries.max():
        yield sequences, segments
        return

    # Too large: divide its queries, allowing for the padding and the repeated prefixes that this attempt had.
    tree_tokens = lengths.sum() - (requests.sorted(sequences)[1].sum() if shares else 0)
    part_of_query = np.zeros(len(requests.queries), int)
    for number, part in enumerate(split(int(most * tree_tokens / tokens))):
        part_of_query[requests.query_of[part]] = number
    parts = part_of_query[queries]
    if parts.min() == parts.max():
        parts = queries > np.median(np.unique(queries))
    for number in np.unique(parts):
        yield from divide_into_waves(
            requests, sequences[parts == number], plan=plan, most=most, shares=shares, cut=cut, held=held
        )


def in_chunks(items: Sequence[Item], most: int, *, size: Callable[[Item], int]) -> list[list[Item]]:
    """Runs of neighbours whose sizes add up to at `most` so much, or else of a single item."""
    chunks: list[list[Item]] = []
    room = 0
    for item in items:
        if not chunks or size(item) > room:
            chunks.append([])
            room = most
        chunks[-1].append(item)
        room -= size(item)
    return chunks

"""A job as units of work, gathered into waves.

A streamed wave is made of strands. A prefix cache is carried from unit to unit only within a strand, so between two
strands the units' own tensors are all that has to be saved.
"""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mmlu_fast.engine.layers.head import Head, HeadInput
from mmlu_fast.engine.memory.activations import ActivationStore
from mmlu_fast.engine.memory.saved_wave import SavedWave, WaveFile
from mmlu_fast.engine.memory.weights import Weights
from mmlu_fast.engine.packing.packs import split_tree
from mmlu_fast.engine.packing.requests import Requests
from mmlu_fast.engine.runtime.failures import Failure
from mmlu_fast.engine.runtime.usage import Usage
from mmlu_fast.errors import warn


@dataclass(frozen=True)
class Job:
    requests: Requests
    sequences: np.ndarray  # those to run
    pack_tokens: int
    usage: Usage
    audited: Sequence[int] = ()  # sequences to run first, since other scores are held back until theirs are checked
    isolate: bool = False  # keep a NaN within its own branch of the tree
    wave_tokens: int = 0
    file: WaveFile | None = None  # where a streamed wave is saved as it goes
    saved: SavedWave | None = None  # this job's own, from an earlier attempt


class Unit(Protocol):
    """A pack of the tree, or a padded batch with its forked cache."""

    @property
    def tokens(self) -> np.ndarray:
        """All that go through the layers, padding included."""

    def begin(self, layers: int = 0, notes: Any = None) -> None:
        """What comes before the layers. So many `layers` are passed over, for its tensors to be restored."""

    def run_layer(self, index: int) -> None: ...

    def finish(self) -> Iterable[HeadInput]:
        """What comes after the layers, up to the head."""

    def tensors(self) -> Mapping[str, Tensor]: ...

    def notes(self) -> Any:
        """What `begin` needs to pass over the layers so far, in plain values."""

    def close(self) -> None: ...


class ExecutionPath:
    """A path that has been constructed has passed its self-check, or will make it as its waves go."""

    head: Head
    least_positions = 1  # that are worth a call of the head, which reads all its weights
    shares_tokens = True

    def __init__(self, weights: Weights) -> None:
        self.weights, self.model = weights, weights.model

    def units(self, job: Job, sequences: np.ndarray) -> list[Unit]:
        raise NotImplementedError

    def findings(self) -> Any:
        raise NotImplementedError

    def trial(self, probe: np.ndarray) -> Unit | None:
        """A unit that checks the path as it goes through a streamed wave, on the beginning of these tokens."""
        return None

    def layers(self, first: int = 0, several_blocks: bool = False) -> Generator[int, None, None]:
        """Each layer that units take by itself, once it is ready for them."""
        return self.weights.layers(first, several_blocks=several_blocks)


class Wave:
    def __init__(self, strands: list[list[Unit]], trial: Unit | None = None, block_tokens: int = 0) -> None:
        self.block_tokens = block_tokens  # that wait for a layer's experts together
        self.strands, self.trial, self.first_layer = [[trial], *strands] if trial else strands, trial, 0
        self.tokens = sum(unit.tokens.size for unit in chain(*strands))
        self._file: WaveFile | None = None
        self._first_strand = 0
        self._saved: dict[int, tuple[int, dict[str, Any]]] = {}  # by unit: the layers that it has passed, and its state

    def keep_in(self, file: WaveFile, job: Job, path: ExecutionPath, sequences: np.ndarray) -> None:
        """Have it saved as it goes, and go on from the job's saved wave if that is this one."""
        digest = hashlib.sha256(repr((type(path).__name__, list(map(len, self.strands)))).encode())
        for unit in chain(*self.strands):
            digest.update(b"%d " % unit.tokens.size + unit.tokens.tobytes())
        numbers = [job.requests.queries[query].number for query in np.unique(job.requests.query_of[sequences])]
        self._file, saved = file, job.saved
        self._blank = SavedWave(file.run, numbers, job.pack_tokens, self.tokens, digest.hexdigest(), 0, 0, [])
        if saved and saved.layout != self._blank.layout:
            warn("the wave that was saved had other tokens or another path, so its work is done again")
        elif saved:
            self.first_layer, self._first_strand, states = saved.layer, saved.strands, iter(saved.units)
            for number, strand in enumerate(self.strands):
                self._saved |= {id(unit): (saved.layer + (number < saved.strands), next(states)) for unit in strand}

    def begin(self, unit: Unit) -> None:
        if id(unit) not in self._saved:
            return unit.begin()
        layers, state = self._saved[id(unit)]
        unit.begin(layers, state["notes"])
        if not (tensors := unit.tensors()).keys() >= state["tensors"].keys():
            raise Failure(
                f"the wave that was saved has {min(state['tensors'].keys() - tensors.keys())}, and no place for it"
            )
        for key, saved in state["tensors"].items():
            tensors[key].data = saved.to(tensors[key].device, copy=True)

    def restored_turns(self) -> Iterator[tuple[Unit, int]]:
        for unit in chain(*self.strands) if self._saved else ():
            yield unit, self._saved[id(unit)][0] - 1

    def restored(self, unit: Unit, layer: int | None) -> bool:
        """Whether it passed that layer in an earlier attempt."""
        return layer is not None and layer < self._saved.get(id(unit), (0,))[0]

    def strands_left(self, layer: int) -> list[tuple[int, list[Unit]]]:
        return list(enumerate(self.strands))[self._first_strand if layer == self.first_layer else 0 :]

    def save_if_due(self, layer: int, strands: int, store: ActivationStore) -> None:
        def saved() -> SavedWave:
            units = [{"tensors": store.on_host(unit), "notes": unit.notes()} for unit in chain(*self.strands)]
            whole_layer = strands == len(self.strands)
            return self._blank._replace(layer=layer + whole_layer, strands=0 if whole_layer else strands, units=units)

        if self._file:
            self._file.write_if_due(saved)


def waves(path: ExecutionPath, job: Job) -> Iterator[Wave]:
    if path.weights.streamed:
        planned = deque(_fitting(path, job, job.sequences))
    else:
        planned = deque(Wave([[unit]]) for unit in path.units(job, job.sequences))
    job.usage.expect(sum(wave.tokens for wave in planned))
    while planned:  # one that has run is not kept
        yield planned.popleft()


def _fitting(path: ExecutionPath, job: Job, sequences: np.ndarray) -> Iterator[Wave]:
    """A wave follows from its own queries alone, so that a later attempt can make it again."""
    requests, sequences, plan = job.requests, np.sort(sequences), path.weights.plan

    def split(most: int) -> list[np.ndarray]:
        return split_tree(requests, sequences, max(most, 1), shares=path.shares_tokens)

    lengths = requests.input_lengths[sequences]
    strand_tokens = max(plan.strand_tokens, 8 * int(lengths.max()))
    strands = [path.units(job, part) for part in split(strand_tokens)]
    block_tokens = plan.block_tokens * job.pack_tokens // plan.pack_tokens  # it shrinks when the pack has had to
    wave = Wave(strands, path.trial(requests.source(int(sequences[lengths.argmax()]))), block_tokens)
    queries = requests.query_of[sequences]
    if wave.tokens <= job.wave_tokens or queries.min() == queries.max():
        if job.file:
            wave.keep_in(job.file, job, path, sequences)
        yield wave
        return
    least = lengths.sum() - (requests.sorted(sequences)[1].sum() if path.shares_tokens else 0)
    part_of = np.zeros(len(requests.queries), int)
    for number, part in enumerate(split(int(job.wave_tokens * least / wave.tokens))):
        part_of[requests.query_of[part]] = number
    parts = part_of[queries] if np.ptp(part_of[queries]) else queries > np.median(np.unique(queries))
    for number in np.unique(parts):
        yield from _fitting(path, job, sequences[parts == number])

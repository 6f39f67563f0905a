"""What is asked of a model and what comes back: as text (Prompt), as tokens (Query), and as an Answer."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from mmlu_fast.errors import UsageError


class Prompt(NamedTuple):
    """A context, and the alternatives that may follow it. Prompts that begin alike hold the same `beginning`."""

    number: int
    label: str  # how an error names it
    beginning: str
    ending: str
    continuations: tuple[str, ...]  # none where the answer is generated
    shorter: Callable[[], "Prompt"] | None = None  # what to ask if this is too long, before any token is cut
    is_messages: bool = False  # its text is `apply_chat_template`'s arguments as JSON

    @property
    def text(self) -> str:
        return self.beginning + self.ending


class Query(NamedTuple):
    """A Prompt in tokens. Queries that begin alike hold the same int32 array as their `beginning`."""

    number: int
    label: str
    beginning: np.ndarray
    ending: np.ndarray
    continuations: tuple[tuple[int, ...], ...]
    shortened: bool = False  # it stands for a longer prompt
    spans_join: bool = False  # tokenised together, the context and a continuation share a token

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.beginning, self.ending])

    def fed_tokens(self, encoder_decoder: bool) -> int:
        """The longest input that scoring it gives to the model, before any cut."""
        beyond = 0 if encoder_decoder else max(map(len, self.continuations)) - 1
        return len(self.beginning) + len(self.ending) + beyond

    def input_tokens(self, encoder_decoder: bool, max_length: int) -> int:
        """What scoring it by itself takes: one input if its continuations share a sequence, or else one for each."""
        continuations = self.continuations[:1] if share_a_sequence(self.continuations) else self.continuations
        context = len(self.beginning) + len(self.ending)
        return sum(min(context + (0 if encoder_decoder else len(ids) - 1), max_length) for ids in continuations)

    def check_lengths(self, max_length: int) -> None:
        for number, ids in enumerate(self.continuations):
            if not 0 < len(ids) <= max_length:
                which = f"choice {number}" if len(self.continuations) > 1 else "the continuation"
                raise UsageError(
                    f"{self.label}: {which} has {len(ids)} tokens of its own; it needs 1 to {max_length} (max_length)"
                )


@lru_cache(64)
def share_a_sequence(continuations: tuple[tuple[int, ...], ...]) -> bool:
    """Whether they differ only in their last token, so that one input scores them all."""
    return all(ids[:-1] == continuations[0][:-1] for ids in continuations)


class States(NamedTuple):
    """The hidden states that a model's head was given at some scored positions; for a head not fused, its logits."""

    dtype: str
    is_logits: bool
    rows: np.ndarray  # uint8 [positions, bytes], since NumPy has no bfloat16


class LastState(NamedTuple):
    """The same for the one position where an answer is read."""

    dtype: str
    is_logits: bool
    data: str  # its bytes in base 64, so that a journal and other ranks can take it as JSON

    @property
    def nbytes(self) -> int:
        return len(self.data) * 3 // 4

    @classmethod
    def of(cls, states: States, row: int) -> Self:
        return cls(states.dtype, states.is_logits, b64encode(states.rows[row].tobytes()).decode())

    def decoded(self) -> States:
        return States(self.dtype, self.is_logits, np.frombuffer(b64decode(self.data), np.uint8)[None])


def floats_to_text(values: np.ndarray) -> str:
    """float32 in base 64. It takes a sixth of the memory of a list, and JSON can hold an infinity in it."""
    return b64encode(values.astype("<f4").tobytes()).decode()


def floats_from_text(text: str) -> np.ndarray:
    return np.frombuffer(b64decode(text, validate=True), "<f4")


class Answer(NamedTuple):
    """What a model made of one prompt, with an entry for each continuation. As a JSON list, it is a journal's."""

    number: int
    probs: Sequence[float] | None
    logprobs: Sequence[float] | None
    generation: str | None = None
    divergence: tuple[float, bool] | None = None  # KL from a reference, and whether their top tokens agree
    state: LastState | None = None  # kept of a reference model
    cut_off: bool = False  # the generation was stopped by its limit
    missing: Sequence[int] = ()  # continuations that a server left out of its top tokens
    tokens: Sequence[int] = ()  # of the prompt and of the generation, where they are counted one by one
    shortened: bool = False  # a server was asked a shorter prompt
    greedy: Sequence[bool] = ()  # where it is wanted: whether every token is the model's own first choice
    filtered: bool = False  # a server's content filter refused the prompt or withheld the reply
    # For a chunk of running text:
    chunk_states: States | None = None  # at every scored position; they are never journalled
    chunk_kl: str | None = None  # KL from a reference at those positions, by `floats_to_text`
    same_top: int | None = None  # at how many of them the two models' top tokens agree
    reference_logprob: float | None = None


NO_LIMIT = 2**31 - 1  # a `max_length` where only the server knows its own


@dataclass(frozen=True)
class Wanted:
    max_length: int  # a longer input loses its first tokens
    probs: bool = True  # among a prompt's continuations
    logprobs: bool = True  # over the vocabulary
    greedy: bool = False  # whether each token is the model's own first choice
    states: bool = False  # what the head is given where the answer is read
    new_tokens: int = 0  # the most that are generated
    running_text: bool = False  # the queries are chunks of a text, whose `states` are wanted at every scored position


@dataclass(frozen=True)
class PromptSet:
    groups: Callable[[], Iterator[list[Prompt]]]  # made as they are asked for, those with the longest first
    count: int
    wanted: Wanted
    first_token_only: bool = False  # of each continuation
    stop: Sequence[str] = ()  # texts that end a generation
    thinking_off: bool = False  # whatever applies the chat template is to keep the model from thinking first
    keeps_system_message: bool = False  # and to put that message in the first user turn, if the template drops it


class Stopping(NamedTuple):
    """How greedy generation departs from going on until an end token or the limit."""

    is_done: Callable[[list[int]], bool] | None = None  # given the new tokens so far
    own_penalties: bool = False  # keep those of the checkpoint's generation config
    end_tokens: tuple[int, ...] = ()  # beside the checkpoint's


class Generated(NamedTuple):
    number: int
    tokens: list[int]
    ended: bool  # by an end token, which is the last
    cut_off: bool


class Share(NamedTuple):
    """The prompts that one process is to answer: its part of those that are not `done`."""

    done: Container[int] = ()
    rank: int = 0
    ranks: int = 1
    output: tuple[Path, str] | None = None  # a folder for unfinished work, and the model's fingerprint


class ProgressSink(Protocol):
    def show(self, done: int, total: int, unit: str = "tokens") -> None: ...

    def note(self, line: str) -> None: ...

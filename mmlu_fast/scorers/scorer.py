"""What an evaluation needs of whatever answers its prompts."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

from mmlu_fast.queries import Answer, ProgressSink, PromptSet, Share
from mmlu_fast.results.record import ModelInfo, Stats

Answers = Generator[list[Answer], None, None]  # as they come, and often none, so that the caller has its turn


class PromptFacts(NamedTuple):
    tokens: int | None  # what running each by itself would take; None where only the answers tell
    shortened: int  # labels whose prompts lost shots or tokens
    fingerprint: str | None  # of the tokens, if it was asked for
    warnings: Sequence[str] = ()
    cut_questions: int = 0  # labels whose prompts lost part of the question itself


class Submission(Protocol):
    """Prompts that a scorer has been given. It may work on them in the background, and can answer them repeatedly."""

    @property
    def ready(self) -> bool:
        """Whether `facts` is known. A fault that has been found in the prompts is raised here."""

    def facts(self) -> PromptFacts:
        """Waits until they are known."""

    def close(self) -> None: ...


class PlannedRun(Protocol):
    def answers(self, share: Share, progress: ProgressSink | None) -> Answers:
        """The probabilities of each prompt's continuations, or the text generated after it. Iterate over it once."""

    def stats(self) -> Stats:
        """This process's part in that. The prompts' figures and the time are left at 0."""


class Scorer(Protocol):
    name: str
    encoder_decoder: bool
    tokenizer: Any  # for its chat template; None for a server

    @property
    def context_length(self) -> int | None: ...

    def identity(self) -> ModelInfo: ...

    def fingerprint(self) -> str:
        """The same for copies of the model on other machines."""

    def submit(self, prompts: PromptSet, *, fingerprint: bool = False) -> Submission: ...

    def plan(self, submission: Any) -> PlannedRun:
        """Decide how to answer a submission. What cannot work is refused here, before any weight is read."""

"""Scores coming back from the device. They become answers only once the audit has passed."""

from collections import deque
from collections.abc import Callable

from mmlu_fast.engine.packing.pending import PendingCopy
from mmlu_fast.engine.packing.scores import Scored, Stage
from mmlu_fast.engine.paths.audit import Audit
from mmlu_fast.queries import Answer


class ScoreInbox:
    def __init__(self, *, check_weights: Callable[[], None]) -> None:
        """`check_weights` raises if the weights have changed under the run. It is called before each release."""
        self._check_weights = check_weights
        self._audit: Audit | None = None
        self._copying: deque[PendingCopy] = deque()
        self._arrived: deque[PendingCopy] = deque()  # and held back for the audit
        self._answers: list[Answer] = []  # complete, and not yet handed over
        self.stage_being_received: Stage | None = None

    @property
    def is_auditing(self) -> bool:
        return self._audit is not None

    def hold_until(self, audit: Audit | None) -> None:
        self._audit = audit

    def expect(self, stage: Stage, scored: Scored) -> None:
        """Start copying scores to the host, without waiting for the device."""
        self._copying.append(PendingCopy(stage, scored))

    def receive(self, *, wait: bool) -> list[Answer]:
        """The answers that the scores so far complete. Raises if the audit fails or a score is not finite."""
        while self._copying and (wait or self._copying[0].ready()):
            copy = self._copying.popleft()
            self._arrived.append(copy)
            if self._audit and self._audit.passes(copy.positions, copy.scores()):
                self._audit = None
        if self._arrived and not self._audit:
            self._check_weights()
            while self._arrived:
                copy = self._arrived.popleft()
                self.stage_being_received = copy.stage
                self._answers += copy.stage.add(copy.positions, copy.scores(), copy.last_states())
        answers, self._answers = self._answers, []
        return answers

    def drop_unaudited(self) -> None:
        """Forget the scores of a path that is given up before its audit has passed. They are computed again."""
        if self._audit:
            self.drop_all()

    def drop_all(self) -> None:
        self._audit = None
        self._copying.clear()
        self._arrived.clear()

"""The scorer for a served model: which model that is, and the order in which its prompts are sent."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from mmlu_fast.errors import ServerError, UsageError, warn
from mmlu_fast.queries import Answer, ProgressSink, Prompt, PromptSet, Share
from mmlu_fast.results.record import ModelInfo, Stats, grouped
from mmlu_fast.scorers.scorer import Answers, PromptFacts
from mmlu_fast.scorers.server.address import Server
from mmlu_fast.scorers.server.asking import Asker
from mmlu_fast.scorers.server.connection import Connection, Refusal, connected

_SHORT_BEGINNING = 300  # characters: a header, with no shots
_PATIENCE = 32  # first answers with no letter, after which the run is given up


class TextPrompts:
    ready = True

    def __init__(self, prompts: PromptSet, fingerprint: bool) -> None:
        self.asked, self.prompts = prompts, [prompt for group in prompts.groups() for prompt in group]
        digest = hashlib.sha256()
        for prompt in sorted(self.prompts, key=lambda prompt: prompt.number) if fingerprint else ():
            digest.update(json.dumps([prompt.text, prompt.continuations]).encode())
        self._fingerprint = digest.hexdigest() if fingerprint else None

    def facts(self) -> PromptFacts:
        return PromptFacts(None, 0, self._fingerprint)

    def close(self) -> None:
        pass


class ServerScorer:
    context_length = None
    encoder_decoder = False
    tokenizer = None

    def __init__(self, server: Server) -> None:
        self._server, listed = server, _listed_models(server)
        names = ", ".join(list(listed)[:20])
        if server.model is None and len(listed) != 1:
            has = f"{len(listed)} models ({names})" if listed else "no model"
            raise UsageError(f"{server.url} lists {has}. Name one with Server(url, model), or --served-model")
        self.name: str = server.model or next(iter(listed))
        self._unlisted = f"{server.url} lists {names}, not {self.name}" if listed and self.name not in listed else None
        self._other_model = next(iter(listed)) if self._unlisted and len(listed) == 1 else None
        self._entry = listed.get(self.name, {})
        self._meta = self._entry["meta"] if isinstance(self._entry.get("meta"), dict) else {}  # llama.cpp's

    def identity(self) -> ModelInfo:
        parameters, size = (
            x if type(x := self._meta.get(key)) is int and x > 0 else None for key in ("n_params", "size")
        )
        return ModelInfo(self.name, parameters, "", weight_bytes=size, server=self._server.url)

    def fingerprint(self) -> str:
        """All that the server tells of the model. Its address may change between attempts."""
        facts = [self.name, self._entry.get("root"), self._meta.get("n_params"), self._meta.get("size")]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def submit(self, prompts: PromptSet, *, fingerprint: bool = False) -> TextPrompts:
        return TextPrompts(prompts, fingerprint)

    def plan(self, submission: TextPrompts) -> "ServerRun":
        if self._unlisted:
            warn(f"{self._unlisted}. A server that ignores the name answers with the model that it has")
        return ServerRun(
            self._server,
            submission,
            model=self.name,
            other_model=self._other_model,
            is_llama_cpp=self._entry.get("owned_by") == "llamacpp",
        )


class ServerRun:
    def __init__(
        self, server: Server, submission: TextPrompts, *, model: str, other_model: str | None, is_llama_cpp: bool
    ) -> None:
        self._server, self._submission, self._model, self._is_llama_cpp = server, submission, model, is_llama_cpp
        self._other_model = other_model

    def answers(self, share: Share, progress: ProgressSink | None) -> Answers:
        prompts = [prompt for prompt in self._submission.prompts if prompt.number not in share.done]
        prompts = prompts[len(prompts) * share.rank // share.ranks : len(prompts) * (share.rank + 1) // share.ranks]
        with connected(self._server) as connection:
            self._asker = Asker(connection, self._model, self._submission.asked, other_model=self._other_model)
            done = 0
            batches = self._exchange(connection, prompts)
            for answers in batches if share.done else _once_a_letter_is_read(batches):
                done += len(answers)
                if progress:
                    progress.show(done, len(prompts), "prompts")
                yield answers
        if not self._asker.greedy:
            warn("the server refuses a temperature of 0, so its answers are sampled and will differ between runs")

    def stats(self) -> Stats:
        return Stats(0, self._asker.computed_tokens, 0.0, 0, "server")

    def _exchange(self, connection: Connection, prompts: Sequence[Prompt]) -> Iterator[list[Answer]]:
        """Prompts that begin alike go together, once the first of them has filled the server's cache.

        Each of llama.cpp's slots has a cache of its own, and would compute that beginning again. So where reading the
        prompts is all the work, they go to it one after another, beside those of other subjects.
        """
        in_turn = self._is_llama_cpp and not self._submission.asked.wanted.new_tokens
        groups = deque(map(_in_order, grouped(prompts, lambda prompt: prompt.beginning).values()))
        waiting: deque[list[Prompt]] = deque()  # of each, only the first may be sent
        running: dict[Future[Answer], list[Prompt]] = {}  # with the prompts that wait for each
        max_running = 1  # until the first answer has shown what the server accepts
        while groups or waiting or running:
            while len(running) < max_running and (waiting or (groups and (in_turn or not any(running.values())))):
                first, *others = (waiting or groups).popleft()
                running[connection.start(self._asker.ask, first)] = others
            finished = wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done
            yield [future.result() for future in finished if not future.exception()]
            for future in finished:
                future.result()  # an error is raised once the answers that came with it are saved
                others, max_running = running.pop(future), self._server.concurrency
                in_one_lane = in_turn and others and len(others[0].beginning) > _SHORT_BEGINNING
                waiting += [others] if in_one_lane else [[prompt] for prompt in others]


def _in_order(prompts: list[Prompt]) -> list[Prompt]:
    """The longest first, so that one that is too long shows early; then those that go on alike together."""
    longest = max(prompts, key=lambda prompt: len(prompt.ending))
    return sorted(prompts, key=lambda prompt: (prompt is not longest, prompt.ending))


def _once_a_letter_is_read(batches: Iterator[list[Answer]]) -> Iterator[list[Answer]]:
    """The same answers, but those with no letter are held back until another shows that letters can be read."""
    held: list[Answer] = []
    for answers in batches:
        if any(map(_has_a_letter, answers)):
            yield held + answers
            yield from batches
            return
        yield [answer for answer in answers if answer.filtered]
        held += [answer for answer in answers if not answer.filtered]
        if len(held) >= _PATIENCE:
            break
    if held:
        raise ServerError(
            f"no letter is among the server's top tokens for any of the first {len(held)} questions. The "
            'model may think first, or a label may be several tokens. Try protocol="cot" with chat=True'
        )


def _has_a_letter(answer: Answer) -> bool:
    return answer.probs is None or len(answer.missing) < len(answer.probs)


def _listed_models(server: Server) -> dict[str, Any]:
    def by_name(document: Any) -> dict[str, Any]:
        return {str(entry["id"]): entry for entry in document["data"] or ()}

    with connected(server) as connection:
        try:
            return connection.start(connection.request, "/models", None, by_name).result()
        except Refusal as refusal:
            if server.model and refusal.status in (401, 403, 404, 405, 501):  # it need not list them
                return {}
            hint = ". Check that the URL ends in /v1, or name the model" if refusal.status == 404 else ""
            raise ServerError(f"{refusal}{hint}") from None

"""The scorer for a model in this process: text to tokens on a thread of its own, and tokens to the engine."""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter

from mmlu_fast.engine import Engine, LastState, Projection, QueryStream, ReferenceStates
from mmlu_fast.errors import ModelError
from mmlu_fast.prompts.encoder import QueryEncoder, spanning_warnings
from mmlu_fast.prompts.stopping import has_ended
from mmlu_fast.queries import Answer, Generated, ProgressSink, Prompt, PromptSet, Query, Share, Stopping
from mmlu_fast.results.record import ModelInfo, Stats
from mmlu_fast.scorers.scorer import Answers, PromptFacts

_MOST_LOGIT_BYTES = 2**30  # that are kept of a reference


def tokenised(encoder: QueryEncoder, group: Sequence[Prompt], prompts: PromptSet) -> list[tuple[Prompt, Query]]:
    """Some of a set's prompts, each in the form that is asked and with its tokens."""
    found = encoder.fitted(group, prompts.wanted.max_length)
    if prompts.first_token_only:
        return [(p, q._replace(continuations=tuple(ids[:1] for ids in q.continuations))) for p, q in found]
    return found


class TokenisedPrompts:
    def __init__(self, engine: Engine, encoder: QueryEncoder, prompts: PromptSet, fingerprint: bool) -> None:
        self._engine, self.encoder, self.prompts = engine, encoder, prompts
        self.queries = QueryStream(self._groups(fingerprint), prompts.count, prompts.wanted)

    @property
    def ready(self) -> bool:
        return self.queries.ready

    def facts(self) -> PromptFacts:
        deque(self.queries, maxlen=0)
        return self._facts

    def close(self) -> None:
        self.queries.close()

    def _groups(self, fingerprint: bool) -> Iterator[list[Query]]:
        wanted, encoder_decoder = self.prompts.wanted, self.encoder.encoder_decoder
        everything: list[Query] = []
        for prompts in self.prompts.groups():
            queries = [query for _, query in tokenised(self.encoder, prompts, self.prompts)]
            for query in {query.continuations: query for query in reversed(queries)}.values():
                query.check_lengths(wanted.max_length)
            self._engine.handle.check_ids(queries)
            everything += queries
            yield queries
        tokens = sum(query.input_tokens(encoder_decoder, wanted.max_length) for query in everything)
        shortened = {q.label for q in everything if q.shortened or q.fed_tokens(encoder_decoder) > wanted.max_length}
        in_order = sorted(everything, key=attrgetter("number"))
        digest = self._engine.tokens_fingerprint(in_order, wanted) if fingerprint else None
        self._facts = PromptFacts(tokens, len(shortened), digest, spanning_warnings(in_order))


class LocalScorer:
    def __init__(self, engine: Engine) -> None:
        self.engine, handle = engine, engine.handle
        self.name, self.tokenizer = handle.name, handle.tokenizer
        self.context_length, self.encoder_decoder = handle.context_length(), handle.encoder_decoder
        self.encoder = QueryEncoder(self.tokenizer, encoder_decoder=self.encoder_decoder)
        self.reference: ReferenceStates | None = None  # for the prompts that are admitted

    def identity(self) -> ModelInfo:
        engine = self.engine
        weights = engine.quantisation, engine.weight_bytes
        return ModelInfo(self.name, engine.parameters, engine.dtype_name, engine.handle.revision, None, *weights)

    def fingerprint(self, *, portable: bool = False) -> str:
        return self.engine.fingerprint(portable=portable)

    def submit(self, prompts: PromptSet, *, fingerprint: bool = False) -> TokenisedPrompts:
        return TokenisedPrompts(self.engine, self.encoder, prompts, fingerprint)

    def admit(self, submission: TokenisedPrompts) -> None:
        self.encoder.announce()
        self._session = self.engine.session(submission.queries)
        self._count, self._stop = submission.queries.count, submission.prompts.stop

    def score(self, share: Share, progress: ProgressSink | None) -> Answers:
        session, reference = self._session, self.reference
        steps = session.score_against(reference, share, progress) if reference else session.score(share, progress)
        with closing(steps):
            for found in steps:
                yield [Answer(o.number, o.probs, o.logprobs, None, o.divergence, self._as_text(o.state)) for o in found]

    def as_reference(
        self, answers: Mapping[int, Answer], submission: TokenisedPrompts, head: Projection | None
    ) -> ReferenceStates:
        """From its answers with their states. `head` is its own, if that is at hand already."""
        states = {n: LastState(*a.state[:2], b64decode(a.state[2])) for n, a in answers.items() if a.state}
        if head is None and not all(state.is_logits for state in states.values()):
            if self._session.projection is None:  # they came from a journal or other ranks; a head is learnt by use
                self.admit(submission)
                deque(self._session.score(Share(range(1, self._count)), None), maxlen=0)
            head = self._session.projection
            head = head.on_host() if head and not self.engine.handle.loaded else head
        return ReferenceStates(states, head)

    def _as_text(self, state: LastState | None) -> tuple[str, bool, str] | None:
        if state and state.is_logits and (size := len(state.data) * self._count) > _MOST_LOGIT_BYTES:
            raise ModelError(
                f"its head is quantised, adapted or hooked, so its logits would have to be kept whole: "
                f"{size / 2**30:.1f} GiB, where 1 is allowed. Give it by folder, or ask fewer questions"
            )
        return state and (state.dtype, state.is_logits, b64encode(state.data).decode())

    def generate(self, share: Share, progress: ProgressSink | None) -> Answers:
        end = self.tokenizer.eos_token_id  # a chat model's config often names another
        is_done = partial(has_ended, self.tokenizer, self._stop) if self._stop else None
        stopping = Stopping(is_done, end_tokens=() if end is None else (end,))
        with closing(self._session.generate(stopping, share, progress)) as steps:
            for batch in steps:
                yield list(map(self._written, batch))

    def _written(self, generated: Generated) -> Answer:
        """A decoder's special tokens stay, since they may mark its thinking."""
        tokens = generated.tokens[: -1 if generated.ended else None]
        text = self.tokenizer.decode(tokens, skip_special_tokens=self.encoder_decoder)
        for stop in self._stop:
            text = text.partition(stop)[0]
        return Answer(generated.number, None, None, text, cut_off=generated.cut_off, tokens=(0, len(generated.tokens)))

    def stats(self) -> Stats:
        usage, ladder, streamed = self._session.usage, self._session.ladder, self._session.plan.streamed
        peak = usage.peak_memory(streamed=streamed)
        return Stats(0, usage.tokens, 0.0, peak, ladder.name, ladder.reason, self.engine.device_name, streamed)

"""The scorer for a model in this process: text to tokens on a thread of its own, and tokens to the engine."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from operator import attrgetter

from mmlu_fast.engine import Engine, QueryStream
from mmlu_fast.prompts.encoder import QueryEncoder
from mmlu_fast.queries import Answer, ProgressSink, Prompt, PromptSet, Query, Share
from mmlu_fast.results.record import ModelInfo, Stats
from mmlu_fast.scorers.scorer import Answers, PromptFacts


def tokenised(encoder: QueryEncoder, group: Sequence[Prompt], prompts: PromptSet) -> list[tuple[Prompt, Query]]:
    """Some of a set's prompts, each in the form that is asked and with its tokens."""
    found = encoder.fitted(group, prompts.wanted.max_length)
    if prompts.first_token_only:
        return [(p, q._replace(continuations=tuple(ids[:1] for ids in q.continuations))) for p, q in found]
    return found


class TokenisedPrompts:
    def __init__(self, engine: Engine, encoder: QueryEncoder, prompts: PromptSet, fingerprint: bool) -> None:
        self._engine, self.encoder, self._prompts = engine, encoder, prompts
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
        wanted, encoder_decoder = self._prompts.wanted, self.encoder.encoder_decoder
        everything: list[Query] = []
        for prompts in self._prompts.groups():
            queries = [query for _, query in tokenised(self.encoder, prompts, self._prompts)]
            for query in {query.continuations: query for query in reversed(queries)}.values():
                query.check_lengths(wanted.max_length)
            self._engine.handle.check_ids(queries)
            everything += queries
            yield queries
        tokens = sum(query.input_tokens(encoder_decoder, wanted.max_length) for query in everything)
        shortened = {q.label for q in everything if q.shortened or q.fed_tokens(encoder_decoder) > wanted.max_length}
        in_order = sorted(everything, key=attrgetter("number"))
        digest = self._engine.tokens_fingerprint(in_order, wanted) if fingerprint else None
        self._facts = PromptFacts(tokens, len(shortened), digest)


class LocalScorer:
    def __init__(self, engine: Engine) -> None:
        self.engine, handle = engine, engine.handle
        self.name, self.tokenizer = handle.name, handle.tokenizer
        self.context_length, self.encoder_decoder = handle.context_length(), handle.encoder_decoder
        self.encoder = QueryEncoder(self.tokenizer, encoder_decoder=self.encoder_decoder)

    def identity(self) -> ModelInfo:
        engine = self.engine
        return ModelInfo(
            self.name, engine.parameters, engine.dtype_name, engine.handle.revision, None, engine.quantisation
        )

    def fingerprint(self, *, portable: bool = False) -> str:
        return self.engine.fingerprint(portable=portable)

    def submit(self, prompts: PromptSet, *, fingerprint: bool = False) -> TokenisedPrompts:
        return TokenisedPrompts(self.engine, self.encoder, prompts, fingerprint)

    def admit(self, submission: TokenisedPrompts) -> None:
        self.encoder.announce()
        self._session = self.engine.session(submission.queries)

    def score(self, share: Share, progress: ProgressSink | None) -> Answers:
        with closing(self._session.score(share, progress)) as steps:
            for outcomes in steps:
                yield [Answer(outcome.number, outcome.probs, outcome.logprobs) for outcome in outcomes]

    def generate(self, share: Share, progress: ProgressSink | None) -> Answers:
        with closing(self._session.generate(share, progress)) as steps:
            for batch in steps:
                yield [Answer(n, None, None, self.tokenizer.decode(ids, skip_special_tokens=True)) for n, ids in batch]

    def stats(self) -> Stats:
        usage, ladder, streamed = self._session.usage, self._session.ladder, self._session.plan.streamed
        peak = usage.peak_memory(streamed=streamed)
        return Stats(0, usage.tokens, 0.0, peak, ladder.name, ladder.reason, self.engine.device_name, streamed)

"""The scorer for a model in this process: text to tokens on a thread of its own, and tokens to the engine."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter

from mmlu_fast.engine import Engine, Projection, QueryStream, ReferenceStates, Run, tokens_fingerprint, with_divergence
from mmlu_fast.errors import ModelError
from mmlu_fast.prompts.encoder import QueryEncoder, spanning_warnings
from mmlu_fast.prompts.stopping import has_ended
from mmlu_fast.queries import Answer, Generated, LastState, ProgressSink, Prompt, PromptSet, Query, Share, Stopping
from mmlu_fast.results.record import ModelInfo, Stats
from mmlu_fast.scorers.scorer import Answers, PromptFacts

_MOST_LOGIT_BYTES = 2**30  # that are kept of a reference


def model_info(engine: Engine) -> ModelInfo:
    return ModelInfo(
        name=engine.handle.name,
        parameters=engine.parameters,
        dtype=engine.dtype_name,
        revision=engine.handle.revision,
        quantisation=engine.quantisation,
        weight_bytes=engine.weight_bytes,
    )


def run_stats(engine: Engine, run: Run) -> Stats:
    """Of a run that has ended. The prompts' figures and the time are left at 0."""
    return Stats(
        prompt_tokens=0,
        computed_tokens=run.usage.tokens,
        seconds=0.0,
        peak_memory=run.usage.peak_memory(streamed=run.plan.streamed),
        path=run.fallback.name,
        path_reason=run.fallback.reason,
        device=engine.device_name,
        streamed=run.plan.streamed,
    )


def require_logits_to_fit(size: int, remedy: str) -> None:
    """For a reference whose head is not fused, so that its logits are kept in place of hidden states."""
    if size > _MOST_LOGIT_BYTES:
        raise ModelError(
            f"its head is quantised, adapted or hooked, so its logits would have to be kept whole: "
            f"{size / 2**30:.1f} GiB, where 1 is allowed. Give it by folder, or {remedy}"
        )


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
        cut_questions: set[str] = set()
        for prompts in self.prompts.groups():
            pairs = tokenised(self.encoder, prompts, self.prompts)
            queries = [query for _, query in pairs]
            cut_questions |= {p.label for p, q in pairs if self.encoder.cuts_question(p, q, wanted.max_length)}
            for query in {query.continuations: query for query in reversed(queries)}.values():
                query.check_lengths(wanted.max_length)
            self._engine.handle.check_ids(queries)
            everything += queries
            yield queries
        tokens = sum(query.input_tokens(encoder_decoder, wanted.max_length) for query in everything)
        shortened = {q.label for q in everything if q.shortened or q.fed_tokens(encoder_decoder) > wanted.max_length}
        in_order = sorted(everything, key=attrgetter("number"))
        decoder_start = self._engine.handle.decoder_start
        digest = tokens_fingerprint(in_order, wanted, decoder_start=decoder_start) if fingerprint else None
        self._facts = PromptFacts(
            tokens=tokens,
            shortened=len(shortened),
            fingerprint=digest,
            warnings=spanning_warnings(in_order),
            cut_questions=len(cut_questions),
        )


class LocalScorer:
    def __init__(self, engine: Engine) -> None:
        self.engine, handle = engine, engine.handle
        self.name, self.tokenizer = handle.name, handle.tokenizer
        self.context_length, self.encoder_decoder = handle.context_length(), handle.encoder_decoder
        self.encoder = QueryEncoder(self.tokenizer, encoder_decoder=self.encoder_decoder)

    def identity(self) -> ModelInfo:
        return model_info(self.engine)

    def fingerprint(self) -> str:
        return self.engine.fingerprint

    def submit(self, prompts: PromptSet, *, fingerprint: bool = False) -> TokenisedPrompts:
        return TokenisedPrompts(self.engine, self.encoder, prompts, fingerprint)

    def plan(self, submission: TokenisedPrompts) -> "LocalRun":
        self.encoder.announce()
        return LocalRun(self, submission)


class LocalRun:
    """The engine's run, with generated tokens as text and with each answer's divergence from a `reference`."""

    def __init__(self, scorer: LocalScorer, submission: TokenisedPrompts) -> None:
        self._scorer, self._submission = scorer, submission
        self._run = Run(scorer.engine, submission.queries)
        self.reference: ReferenceStates | None = None

    def answers(self, share: Share, progress: ProgressSink | None) -> Answers:
        wanted = self._submission.prompts.wanted
        if wanted.new_tokens:
            return self._generated(share, progress)
        answers = self._run.score(share, progress)
        if self.reference:
            engine = self._scorer.engine
            return with_divergence(
                answers,
                self.reference,
                model_head=lambda: self._run.projection,
                token_count=engine.handle.token_count,
                device=engine.device,
            )
        return self._with_states_that_fit(answers) if wanted.states else answers

    def stats(self) -> Stats:
        return run_stats(self._scorer.engine, self._run)

    def as_reference(self, answers: Mapping[int, Answer], head: Projection | None) -> ReferenceStates:
        """What other models are compared with: the answers' last states, and this model's `head` if it is at hand."""
        engine, queries = self._scorer.engine, self._submission.queries
        states = {number: LastState(*answer.state) for number, answer in answers.items() if answer.state}
        if head is None and not all(state.is_logits for state in states.values()):
            run = self._run
            if run.projection is None:  # every answer came from a journal or another rank; a head is learnt by use
                run = Run(engine, queries)
                deque(run.score(Share(done=range(1, queries.count)), None), maxlen=0)
            head = run.projection
            if head and not engine.handle.loaded:
                head = head.on_host()
        return ReferenceStates(states_of=lambda number: states[number].decoded(), head=head)

    def _with_states_that_fit(self, batches: Answers) -> Answers:
        with closing(batches):
            for batch in batches:
                if batch and (state := batch[0].state) and state.is_logits:
                    require_logits_to_fit(state.nbytes * self._submission.queries.count, "ask fewer questions")
                yield batch

    def _generated(self, share: Share, progress: ProgressSink | None) -> Answers:
        tokenizer, stop = self._scorer.tokenizer, self._submission.prompts.stop
        stopping = Stopping(
            is_done=partial(has_ended, tokenizer, stop) if stop else None,
            # A chat model's config often names another end token than its tokenizer does.
            end_tokens=() if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,),
        )
        with closing(self._run.generate(stopping, share, progress)) as batches:
            for batch in batches:
                yield [self._as_text(generated) for generated in batch]

    def _as_text(self, generated: Generated) -> Answer:
        """A decoder's special tokens stay, since they may mark its thinking."""
        tokens = generated.tokens[:-1] if generated.ended else generated.tokens
        text = self._scorer.tokenizer.decode(tokens, skip_special_tokens=self._scorer.encoder_decoder)
        for stop in self._submission.prompts.stop:
            text = text.partition(stop)[0]
        return Answer(
            number=generated.number,
            probs=None,
            logprobs=None,
            generation=text,
            cut_off=generated.cut_off,
            tokens=(0, len(generated.tokens)),
        )

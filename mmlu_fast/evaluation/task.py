"""What is to be asked of a model: the questions under a protocol, as numbered prompts, and back as results."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Literal, Self

from mmlu_fast.data import Question, QuestionSet, load_questions
from mmlu_fast.data.positions import refers_to_positions
from mmlu_fast.errors import ModelError, UsageError, check_count, recorded_warnings, warn
from mmlu_fast.prompts.chat import Chat, ChatUse, chat_for
from mmlu_fast.prompts.prompter import Prompter, examples_for, settle_shots, shots_for
from mmlu_fast.prompts.protocols import PROTOCOLS, PromptProtocol, ProtocolSource, find_protocol
from mmlu_fast.queries import NO_LIMIT, Answer, Prompt, PromptSet, Wanted
from mmlu_fast.results.record import DataInfo, QuestionResult, Settings
from mmlu_fast.scorers.scorer import Scorer

_GROUP_ITEMS = 512  # tokenised in about a tenth of a second
_NEW_TOKENS = 2048  # or half of the context, if that is less


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    data: Any = "cais/mmlu"
    split: str = "test"
    subjects: str | Sequence[str] | None = None
    shots: int | None = None
    limit: int | None = None
    protocol: ProtocolSource = "lm-eval"
    chat: bool | Literal["as-is"] = False
    chat_template_args: Mapping[str, Any] | None = None
    max_length: int | None = None
    logprobs: bool = True
    permute: bool = False
    system_prompt: str | None = None
    max_new_tokens: int | None = None
    subset: float | None = None
    seed: int = 0
    data_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """From `evaluate`'s keywords, among which are the data's options."""
        fields = {name: arguments.pop(name) for name in cls.__dataclass_fields__ if name in arguments}
        return cls(**fields, data_options=arguments)

    @cached_property
    def prompt_protocol(self) -> PromptProtocol:
        return find_protocol(self.protocol)

    def load(self) -> QuestionSet:
        """Check all that needs no model, and read the questions."""
        protocol = self.prompt_protocol
        check_count("max_length", self.max_length, least=2)
        check_count("max_new_tokens", self.max_new_tokens)
        if self.max_new_tokens and not protocol.reader.generates:
            raise UsageError(f"max_new_tokens is for a protocol that generates, such as cot; {protocol.name} does not")
        if not isinstance(self.system_prompt, str | None):
            raise UsageError(f"system_prompt must be text, not {self.system_prompt!r:.60}")
        if isinstance(self.chat, str) and self.chat != "as-is":
            raise UsageError(f'chat must be True, False or "as-is", not {self.chat!r:.60}')
        if self.chat_template_args and not self.chat:
            raise UsageError("chat_template_args needs chat=True (--chat)")
        if self.chat and protocol.definition.answer == "overlap":
            raise UsageError(f"the {protocol.name} protocol has no chat form")
        if self.permute and not protocol.reader.permutes:
            raise UsageError(f"permute moves choices among letters, and the {protocol.name} protocol scores none")
        selection: dict[str, Any] = {"split": self.split, "subjects": self.subjects, "limit": self.limit}
        selection |= {"subset": self.subset, "seed": self.seed}
        with recorded_warnings() as warned:
            data = load_questions(self.data, scheme=protocol.definition.categories, **selection, **self.data_options)
        prompter = Prompter(data, protocol, settle_shots(self.shots, protocol, data), None, self.system_prompt)
        for question in {len(q.choices): q for q in data.questions}.values():  # a broken template shows at once
            prompter.prompt(0, question)
        return replace(data, warnings=tuple(warned))


class Task:
    """An item is a question under one rotation of its choices."""

    def __init__(self, options: TaskOptions, data: QuestionSet, scorer: Scorer, *, has_reference: bool = False) -> None:
        self.data, self.protocol = data, options.prompt_protocol
        definition, reader, encoder_decoder = self.protocol.definition, self.protocol.reader, scorer.encoder_decoder
        overlaps = definition.answer == "overlap"
        if scorer.tokenizer is None and (reader.scores_choices or overlaps):
            needs = "an encoder-decoder such as T5" if overlaps else "the log-probabilities of whole choices"
            raise UsageError(
                f"the {self.protocol.name} protocol needs {needs}, and a server gives only one token's top "
                "log-probabilities, or text. Use lm-eval, original or cot, or run the model locally"
            )
        if overlaps and not encoder_decoder:
            raise UsageError(
                f"the {self.protocol.name} protocol is for encoder-decoders such as T5, and {scorer.name} is a decoder"
            )
        (limit, new_tokens), shots = _limits(options, scorer), settle_shots(options.shots, self.protocol, data)
        chat = _chat(options, data, scorer) if options.chat else None
        first_step = definition.first_decoder_step and encoder_decoder
        self.prompter = Prompter(data, self.protocol, shots, chat, options.system_prompt, bare=first_step)
        self.settings = Settings(
            protocol=self.protocol.name,
            shots=shots,
            limit=options.limit and int(options.limit),
            max_length=limit and int(limit),
            chat=bool(options.chat),
            chat_template_args=dict(chat.arguments) if chat else {},
            chat_date=chat.date if chat else None,
            logprobs=bool(options.logprobs) and not reader.generates,
            permute=bool(options.permute),
            subset=len(data.questions) if options.subset else None,
            seed=int(options.seed) if options.subset else None,
            system_prompt=options.system_prompt,
            max_new_tokens=new_tokens or None,
            definition=json.loads(json.dumps(asdict(definition))),
        )
        self.items = [(q, turn) for q in data.questions for turn in range(len(q.choices) if self._rotates(q) else 1)]
        room = int(limit) - new_tokens * (not encoder_decoder) if limit else NO_LIMIT
        logprobs = self.settings.logprobs or reader.scores_choices
        wanted = Wanted(room, logprobs=logprobs, states=has_reference, new_tokens=new_tokens)
        stop = () if chat else tuple(definition.stop or ())  # in a chat the turn ends by itself
        self.prompts = PromptSet(
            partial(self._groups, dict(enumerate(self.items))),
            len(self.items),
            wanted,
            first_token_only=first_step,
            stop=stop,
            thinking_off=bool(chat and chat.thinking_off),
            keeps_system_message=bool(chat and chat.keeps_system_message),
        )

    def prompts_for(self, items: Mapping[int, tuple[Question, int]]) -> PromptSet:
        """Like `prompts`, for other items: a few of its own, say. They are given by number, subject after subject."""
        return replace(self.prompts, groups=partial(self._groups, items), count=len(items))

    def announce(self) -> None:
        if self.settings.permute and (fixed := sum(refers_to_positions(q.choices) for q in self.data.questions)):
            warn(f'{fixed:,} questions have a choice such as "all of the above", and are left out of the rotations')
        if chat := self.prompter.chat:
            heading = self.protocol.heading(self.data.questions[0].subject, self.settings.system_prompt)
            chat.announce(has_header=bool(heading))

    @cached_property
    def data_info(self) -> DataInfo:
        data = self.data
        shots = {
            subject: examples[: self.settings.shots + (data.split == "dev")]
            for subject, examples in data.examples.items()
        }
        shown = [
            *data.questions,
            *(shot for examples in shots.values() for shot in examples if self.settings.shots),
        ]
        for question in data.withheld_shots:
            its_shots = list(shots_for(question, data, self.settings.shots))
            if its_shots != list(examples_for(question, data)[: self.settings.shots]):
                shown += [question, *its_shots]
        digest = hashlib.sha256()  # of one JSON list, which is never held whole
        for position, q in enumerate(shown):
            digest.update(
                f"{', ' if position else '['}{json.dumps((q.subject, q.index, q.text, q.choices, q.answer))}".encode()
            )
        digest.update(b"]")
        return DataInfo(
            name=data.name,
            source=data.source,
            split=data.split,
            fingerprint=digest.hexdigest(),
            is_mmlu=data.is_mmlu,
            is_whole_test=data.is_whole_test,
            categories=dict(data.categories),
            subcategories=dict(data.subcategories),
            sizes=dict(data.sizes),
            reading=data.reading or None,
            skipped_rows=data.skipped_rows or None,
        )

    def results(self, answers: Mapping[int, Answer]) -> tuple[QuestionResult, ...]:
        results = []
        for question, numbers in groupby(range(len(self.items)), key=lambda number: self.items[number][0]):
            turns = [answers[number] for number in numbers]
            read = [self.protocol.read(question, answer) for answer in turns]
            probs, logprobs = turns[0].probs, turns[0].logprobs
            read[0]["filtered"] = turns[0].filtered or None
            if turns[0].divergence:
                read[0]["kl"], read[0]["top_agrees"] = turns[0].divergence
                if math.isnan(read[0]["kl"]):
                    raise ModelError(f"row {question.index} of {question.subject} has NaN logits in one of the models")
            if self._rotates(question):
                picks = enumerate(reading["prediction"] for reading in read)
                read[0]["rotations"] = tuple(None if x is None else (x + turn) % len(read) for turn, x in picks)
            kept = tuple(logprobs) if logprobs and self.settings.logprobs else None
            results.append(
                QuestionResult(**vars(question), **read[0], probs=tuple(probs) if probs else None, logprobs=kept)
            )
        return tuple(results)

    def _rotates(self, question: Question) -> bool:
        return self.settings.permute and not refers_to_positions(question.choices)

    def _groups(self, items: Mapping[int, tuple[Question, int]]) -> Iterator[list[Prompt]]:
        """Parts of subjects, in which questions that begin alike stay together.

        Those with the longest prompts come first, so that one plan and one self-check serve all that follow.
        """
        questions, groups = {number: question for number, (question, _) in items.items()}, []
        for subject, numbers in groupby(questions, key=lambda number: questions[number].subject):
            ordered = sorted(numbers, key=lambda number: questions[number].text)
            shots = sum(map(_characters, self.data.examples.get(subject, ())[: self.settings.shots]))
            for start in range(0, len(ordered), _GROUP_ITEMS):
                group = ordered[start : start + _GROUP_ITEMS]
                groups.append((shots + max(_characters(questions[number]) for number in group), group))
        for _, group in sorted(groups, key=lambda entry: -entry[0]):
            yield [self.prompter.prompt(number, *items[number]) for number in group]


def _chat(options: TaskOptions, data: QuestionSet, scorer: Scorer) -> Chat:
    protocol, subject = options.prompt_protocol, data.questions[0].subject
    built_in_headers = [built_in.heading(subject) for built_in in PROTOCOLS.values()]
    use = ChatUse(
        answers_at_once=not protocol.reader.generates,
        needs_system_message=protocol.heading(subject, options.system_prompt) not in ("", *built_in_headers),
        has_start=bool(protocol.start(subject)),
        as_is=options.chat == "as-is",
    )
    return chat_for(scorer.tokenizer, options.chat_template_args or {}, use)


def _limits(options: TaskOptions, scorer: Scorer) -> tuple[int | None, int]:
    """The most tokens in all, where that is known, and the most that are generated."""
    definition, context = options.prompt_protocol.definition, scorer.context_length
    if context is None and options.max_length:
        raise UsageError("max_length needs a tokenizer to cut with; a server has its own limit")
    stated = definition.max_length
    if context and stated and not scorer.encoder_decoder:
        stated = min(context, stated)
    limit = options.max_length or stated or context
    if not options.prompt_protocol.reader.generates:
        return limit, 0
    shared = limit and not scorer.encoder_decoder  # between the prompt and what follows it
    new = options.max_new_tokens or definition.max_new_tokens or min(_NEW_TOKENS, (limit or NO_LIMIT) // 2)
    if limit and shared and new >= limit:
        raise UsageError(f"max_new_tokens is {new:,}, which leaves no room for a prompt in {limit:,} tokens")
    return limit, int(new)


def _characters(question: Question) -> int:
    return len(question.text) + sum(map(len, question.choices))

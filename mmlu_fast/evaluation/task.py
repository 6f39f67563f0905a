"""What is to be asked of a model: the questions under a protocol, as numbered items and as requests."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

from mmlu_fast.data import QuestionSet, load_questions
from mmlu_fast.engine.handle import ModelHandle
from mmlu_fast.engine.requests import Requests, Wanted
from mmlu_fast.errors import UsageError, check_count, recorded_warnings
from mmlu_fast.prompts.prompter import Prompter, settle_shots
from mmlu_fast.prompts.protocols import find_protocol
from mmlu_fast.prompts.queries import QueryEncoder
from mmlu_fast.results.record import DataInfo, Settings

_STAGE_ITEMS = 1500  # tokenised in less time than a GPU takes over the packs in its queue


@dataclass(frozen=True)
class TaskOptions:
    data: Any = "cais/mmlu"
    split: str = "test"
    subjects: str | Sequence[str] | None = None
    shots: int | None = None
    limit: int | None = None
    protocol: str = "lm-eval"
    chat: bool = False
    chat_template_args: Mapping[str, Any] | None = None
    max_length: int | None = None
    logprobs: bool = True
    permute: bool = False
    data_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        """From `evaluate`'s keywords, among which are the data's options."""
        own = {name: arguments.pop(name) for name in cls.__dataclass_fields__ if name in arguments}
        return cls(**own, data_options=arguments)

    def load(self) -> QuestionSet:
        """Check all that needs no model, and read the questions."""
        protocol = find_protocol(self.protocol)
        check_count("max_length", self.max_length, least=2)
        if self.chat_template_args and not self.chat:
            raise UsageError("chat_template_args needs chat=True (--chat)")
        if self.chat and protocol.answers == "generated":
            raise UsageError(f"the {protocol.name} protocol has no chat form")
        if self.permute and protocol.answers != "letters":
            raise UsageError(f"permute moves choices among letters, and the {protocol.name} protocol scores none")
        selection: dict[str, Any] = {"split": self.split, "subjects": self.subjects, "limit": self.limit}
        with recorded_warnings() as warned:
            data = load_questions(self.data, scheme=protocol.scheme, **selection, **self.data_options)
        settle_shots(self.shots, protocol, data)
        return replace(data, warnings=tuple(warned))


class Task:
    """An item is a question under one rotation of its choices."""

    def __init__(self, options: TaskOptions, data: QuestionSet, handle: ModelHandle) -> None:
        self.data, self.protocol, self._handle = data, find_protocol(options.protocol), handle
        generates = self.protocol.answers == "generated"
        if generates and not handle.encoder_decoder:
            raise UsageError(
                f"the {options.protocol} protocol is for encoder-decoders such as T5, and {handle.name} is a decoder"
            )
        own, stated = handle.context_length(), self.protocol.max_length
        limit = options.max_length or (
            own if stated is None else stated if handle.encoder_decoder else min(own, stated)
        )
        shots = settle_shots(options.shots, self.protocol, data)
        chat_arguments = dict(options.chat_template_args or {})
        encoder = QueryEncoder(handle.tokenizer, encoder_decoder=handle.encoder_decoder)
        self.prompter = Prompter(data, self.protocol, shots, encoder, limit, chat_arguments if options.chat else None)
        self.settings = Settings(
            protocol=self.protocol.name,
            shots=shots,
            limit=options.limit and int(options.limit),
            max_length=int(limit),
            chat=bool(options.chat),
            chat_template_args=chat_arguments,
            chat_date=self.prompter.chat.date if self.prompter.chat else None,
            logprobs=bool(options.logprobs) and not generates,
            permute=bool(options.permute),
        )
        self.items = [(q, turn) for q in data.questions for turn in range(len(q.choices) if options.permute else 1)]
        self._stages: list[Requests] = []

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
        content = json.dumps([(q.subject, q.index, q.text, q.choices, q.answer) for q in shown])
        return DataInfo(
            name=data.name,
            source=data.source,
            split=data.split,
            fingerprint=hashlib.sha256(content.encode()).hexdigest(),
            is_mmlu=data.is_mmlu,
            is_whole_test=data.is_whole_test,
            categories=dict(data.categories),
            subcategories=dict(data.subcategories),
        )

    def stages(self, *, several: bool) -> Iterator[Requests]:
        """Every item's requests, each tokenised only once: in one stage, or in several as they are asked for."""
        if sum(len(stage.queries) for stage in self._stages) == len(self.items) and (several or len(self._stages) == 1):
            yield from self._stages
            return
        self._stages = []
        for numbers in self._stage_numbers() if several else [list(range(len(self.items)))]:
            queries = self.prompter.queries([self.items[number] for number in numbers])
            wanted = Wanted(logprobs=self.settings.logprobs or self.protocol.answers == "texts")
            requests = Requests.build(queries, numbers, wanted, self.prompter.max_length, self._handle.decoder_start)
            self._handle.check_ids(requests)
            self._stages.append(requests)
            yield requests

    def whole(self) -> Requests:
        (requests,) = self.stages(several=False)
        return requests

    def prompt_tokens(self) -> int:
        return sum(int(stage.input_lengths.sum()) for stage in self._stages)

    def shortened(self) -> int:
        """How many questions' prompts lost shots or tokens."""
        queries = (query for stage in self._stages for query in stage.queries)
        return len({query.label for query in queries if query.lost_shots or self.prompter.is_cut(query)})

    def _stage_numbers(self) -> Iterator[list[int]]:
        """Whole subjects, those with the longest prompts first, so that one self-check serves every stage."""
        numbered = groupby(range(len(self.items)), key=lambda number: self.items[number][0].subject)
        subjects = [list(numbers) for _, numbers in numbered]

        def longest(numbers: list[int]) -> int:
            questions = (self.items[number][0] for number in numbers)
            return len(self.prompter.text(max(questions, key=lambda q: len(q.text) + sum(map(len, q.choices)))))

        stage: list[int] = []
        most = _STAGE_ITEMS // 5  # the GPU waits for the first
        for numbers in sorted(subjects, key=longest, reverse=True):
            stage += numbers
            if len(stage) >= most:
                yield stage
                stage, most = [], _STAGE_ITEMS
        if stage:
            yield stage

"""Questions and a tokenizer that need no download: random words, in MMLU's numbers and lengths."""

import csv
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from mmlu_fast.data import QuestionSet
from mmlu_fast.prompts.protocols import PROTOCOLS

_FRAME_TOKENS = 15  # an item's tokens that are not words: letters, stops, new lines and "Answer:"


def synthetic_data(copies: int = 1) -> dict[str, Any]:
    """`evaluate`'s data arguments. lengths.csv has each subject's count, and its items' tokens under SmolLM2."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 7))) for _ in range(3000)])

    def row(subject: str, tokens: float) -> dict[str, Any]:
        item_words = words[rng.integers(len(words), size=max(5, round(tokens) - _FRAME_TOKENS))].tolist()
        size = max(1, len(item_words) // 10)
        choices = [" ".join(item_words[i * size : (i + 1) * size]) for i in range(4)]
        answer = "ABCD"[rng.integers(4)]
        return {
            "subject": subject,
            "question": " ".join(item_words[4 * size :]),
            "choices": choices,
            "answer": answer,
        }

    questions, shots = [], []
    for facts in csv.DictReader(resources.files(__package__).joinpath("lengths.csv").read_text().splitlines()):
        mean, spread = float(facts["mean"]), float(facts["spread"])
        lengths = rng.gamma((mean / spread) ** 2, spread**2 / mean, int(facts["questions"]) * copies)
        questions += [row(facts["subject"], length) for length in lengths]
        shots += [row(facts["subject"], float(facts["shot"])) for _ in range(5)]
    return {"data": questions, "shots_data": shots}


def trained_tokenizer(data: QuestionSet, size: int = 49152) -> Any:
    """A byte-level BPE, trained on the questions themselves."""
    protocol = PROTOCOLS["lm-eval"]
    shots: Sequence[Any] = [shot for examples in data.examples.values() for shot in examples]
    texts = [
        protocol.prompt(question, []) + f" {'ABCD'[i % 4]}" for i, question in enumerate([*data.questions, *shots])
    ]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>")

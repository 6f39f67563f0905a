"""What must be the same for two attempts to be one run."""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from mmlu_fast.queries import Answer
from mmlu_fast.results.perplexity_record import PerplexityRecord, TextSettings
from mmlu_fast.results.record import ModelInfo, Record, Settings

DATA = "data (questions or shots)"
TOKENS = "tokens (tokenizer or chat template)"
_TEXT = "text (or the tokens that it is cut into)"


@dataclass(frozen=True)
class RunIdentity:
    """A fingerprint that is None is not known, and is not compared."""

    settings: Settings | TextSettings
    data_fingerprint: str
    model: ModelInfo
    reference: ModelInfo | None = None
    tokens_fingerprint: str | None = None

    @classmethod
    def of(cls, result: Record | PerplexityRecord) -> Self:
        if isinstance(result, PerplexityRecord):
            return cls(
                settings=result.settings,
                data_fingerprint=result.text.fingerprint,
                model=result.model,
                reference=result.reference,
            )
        return cls(
            settings=result.settings,
            data_fingerprint=result.data.fingerprint,
            model=result.model,
            reference=result.reference,
            tokens_fingerprint=result.data.tokens_fingerprint,
        )

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        settings = document["settings"]
        return cls(
            settings=Settings(**settings) if "protocol" in settings else TextSettings(**settings),
            data_fingerprint=document["data_fingerprint"],
            model=ModelInfo(**document["model"]),
            reference=document["reference"] and ModelInfo(**document["reference"]),
            tokens_fingerprint=document["tokens_fingerprint"],
        )

    def difference_from(self, other: "RunIdentity") -> str | None:
        """The first thing in which the two differ, in the words of an error. The other's value comes first."""
        ours, theirs = self._facts(), other._facts()
        for name, value in ours.items():
            if name in theirs and theirs[name] != value:
                return name if "(" in name else f"{name} ({theirs[name]!r}, not {value!r})"
        return None

    def _facts(self) -> dict[str, Any]:
        """All that is known, by the name that an error gives it. A name with brackets is given without the values."""
        is_text = isinstance(self.settings, TextSettings)
        facts = {"kind": "perplexity" if is_text else "evaluation", **asdict(self.settings)}
        for key, value in (facts.pop("definition", None) or {}).items():
            facts[f"protocol (its {key})"] = value
        facts[_TEXT if is_text else DATA] = self.data_fingerprint
        facts["dtype"] = _first_dtype(self.model)
        facts["reference (its presence or dtype)"] = self.reference and _first_dtype(self.reference)
        where_known = {
            "model (weights or config)": self.model.weights_fingerprint,
            "generation_config": self.model.generation_config,
            "reference (its weights or config)": self.reference and self.reference.weights_fingerprint,
            TOKENS: self.tokens_fingerprint,
        }
        facts |= {name: value for name, value in where_known.items() if value is not None}
        return json.loads(json.dumps(facts))  # so that a tuple equals the list that it was stored as


def _first_dtype(model: ModelInfo) -> str:
    """A run that overflowed went on in "float16 then float32", and another attempt would begin as it did."""
    return model.dtype.partition(" then ")[0]


class SavedRun(NamedTuple):
    """What an output folder holds: a finished result, or the answers so far."""

    identity: RunIdentity
    answers: list[Answer]
    finished: Any = None  # a Record or a PerplexityRecord

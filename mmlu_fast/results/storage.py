"""A Record as one versioned, strict JSON file. docs/results.md describes the format."""

import json
import math
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from mmlu_fast.errors import ResultError
from mmlu_fast.results.record import Divergence, QuestionResult, Record, Score

RESULT_FILE = "result.json"
PERPLEXITY_FILE = "perplexity.json"
JOURNAL_FILE = "journal.jsonl"
FORMAT = "mmlu-fast result"
FORMAT_VERSION = 2  # version 1 with room for nulls among the predictions and rotations; written only for those

_INFINITIES = ("-inf", "inf")  # strict JSON has no numbers for them
_ROUNDING = 1e-3  # far above float32's error in a softmax, and far below any real mistake
_LOGIT_ROUNDING = 0.125  # half a bfloat16 step at logits below 64, by which a log-probability may pass 0
# Written only where set. A release that does not know them passes over them.
_ADDED = (
    *("quantisation", "weight_bytes", "given_as", "server", "reference", "kl", "top_agrees", "cut_off", "missing"),
    *("system_prompt", "max_new_tokens", "definition", "generated_tokens", "series", "step", "subset", "seed"),
    *("sizes", "reading", "skipped_rows", "filtered", "cut_questions", "generation_config", "probe_logprobs"),
)
_OPTIONAL_OUTPUTS = ("probs", "logprobs", "prediction_norm", "kl", "top_agrees", "cut_off")


class Flaw(Exception):
    """Something that no sound result holds, and the keys that lead to it."""

    def __init__(self, problem: str, *place: str | int) -> None:
        self.problem, self.place = problem, place

    def __str__(self) -> str:
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.place)
        return f"{where.lstrip('.') or 'the file'} {self.problem}"


def write_atomically(path: Path, text: str | bytes) -> None:
    """Replace `path` in one step: a reader, or a crash, finds the old file or the new one."""
    content = text.encode("utf-8", "backslashreplace") if isinstance(text, str) else text
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device is written to; renaming over it would destroy it
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


class ResultFormat(NamedTuple):
    """How one kind of finished run is stored in its folder."""

    file: str
    to_json: Callable[[Any], str]
    from_json: Callable[[str | bytes, Path], Any]

    def save(self, result: Any, folder: Path) -> Path:
        path, text = folder / self.file, self.to_json(result)
        try:
            write_atomically(path, text + "\n")
        except OSError as error:
            raise ResultError(f"cannot save the result as {path}: {error}") from error
        return path

    def load(self, path: Path) -> Any:
        try:
            return self.from_json(path.read_bytes(), path)
        except OSError as error:
            raise ResultError(f"cannot read {path}: {error}") from error


def save_record(result: Record, folder: str | os.PathLike[str]) -> Path:
    """Write `result.json` in `folder`, which is made if need be, and return its path."""
    return EVALUATION.save(result, Path(folder).expanduser())


def load_record(folder_or_file: str | os.PathLike[str]) -> Record:
    """Open a saved run, given its folder or its `result.json`."""
    path = Path(folder_or_file).expanduser()
    if path.is_dir():
        path /= RESULT_FILE
    if not path.exists():
        if path.name == RESULT_FILE and path.with_name(JOURNAL_FILE).exists():
            raise ResultError(f"the run in {path.parent} is unfinished. Run the same command again to finish it")
        if path.name == RESULT_FILE and any(any(path.parent.glob(f"{at}{PERPLEXITY_FILE}")) for at in ("", "*/")):
            raise ResultError(
                f"{path.parent} holds perplexities, not answers to questions. To see them, run the same "
                "`mmlu-fast perplexity` command again, which reads them back"
            )
        raise ResultError(f"no result at {path}. Give the folder that a run was saved in with --output")
    return EVALUATION.load(path)


def record_from_json(text: str | bytes, path: Path) -> Record:
    """`path` is how errors name it."""
    with reported_as_damage(path):
        return _decode(json.loads(text), path)


@contextmanager
def reported_as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ResultError:
        raise
    except (Flaw, ValueError, OverflowError, RecursionError) as error:
        raise ResultError(f"{path} is damaged: {error}. Restore it, or run the evaluation again") from error


def record_to_json(result: Record) -> str:
    """The stored form: ASCII, with the headline first and then one question a line."""
    try:
        _check(result)
        nulls = any(None in (q.prediction, *(q.rotations or ())) for q in result.questions)
        version = 2 if nulls or len({q.rotations is None for q in result.questions}) > 1 else 1
        head = {"format": FORMAT, "format_version": version, "summary": _summary(result)}
        head |= {name: value for name, value in _members(result).items() if name != "questions"}
        rows = ",\n".join(f"    {strict_json(question_record(question))}" for question in result.questions)
        return strict_json(head, indent=2).removesuffix("\n}") + f',\n  "questions": [\n{rows}\n  ]\n}}'
    except (Flaw, TypeError, ValueError) as error:
        raise ResultError(f"this result cannot be saved: {error}") from error


EVALUATION = ResultFormat(file=RESULT_FILE, to_json=record_to_json, from_json=record_from_json)


def question_record(question: QuestionResult) -> dict[str, Any]:
    """A question's fields as strict JSON can hold them."""
    record = _members(question)
    if question.logprobs is not None:
        record["logprobs"] = list(map(strict_number, question.logprobs))
    if question.kl is not None:
        record["kl"] = strict_number(question.kl)
    return record


def strict_number(value: float) -> float | str:
    return str(float(value)) if math.isinf(value) else value


def divergence_record(divergence: Divergence | None) -> dict[str, Any] | None:
    return {name: strict_number(value) for name, value in vars(divergence).items()} if divergence else None


def _members(instance: Any) -> dict[str, Any]:
    members = {field.name: getattr(instance, field.name) for field in fields(instance)}
    return {name: value for name, value in members.items() if value is not None or name not in _ADDED}


def strict_json(value: object, indent: int | None = None) -> str:
    def plain(item: Any) -> object:
        if is_dataclass(item):
            return _members(item)
        if hasattr(item, "tolist"):  # NumPy's scalars and arrays
            return item.tolist()
        raise TypeError(f"JSON cannot hold a {type(item).__name__}")

    return json.dumps(value, indent=indent, allow_nan=False, default=plain)


def _summary(result: Record) -> dict[str, Any]:
    def entry(score: Score) -> dict[str, Any]:
        return _members(score) | {"stderr": None if math.isnan(score.stderr) else score.stderr}

    added: dict[str, Any] = {"divergence": divergence_record(result.divergence)} if result.divergence else {}
    if estimate := result.estimate:
        low, high = estimate.interval
        added["estimate"] = {"accuracy": estimate.accuracy, "stderr": estimate.stderr, "low": low, "high": high}
    return (
        entry(result.total)
        | added
        | {
            "macro_accuracy": result.macro_accuracy,
            "accuracy_norm": result.accuracy_norm,
            "categories": {name: entry(score) for name, score in result.categories.items()},
            "subjects": {name: entry(score) for name, score in result.subjects.items()},
        }
    )


def require_format(document: Any, path: Path, *, name: str, newest: int) -> None:
    if not isinstance(document, dict) or document.get("format") != name:
        raise ResultError(f'{path} is damaged, or is not an mmlu-fast result: it lacks "format": "{name}"')
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise Flaw("is missing, below 1 or not a whole number", "format_version")
    if version > newest:
        raise ResultError(
            f"{path} has format version {version}, newer than the {newest} that this release reads. "
            "Upgrade mmlu-fast to open it"
        )


def _decode(document: Any, path: Path) -> Record:
    require_format(document, path, name=FORMAT, newest=FORMAT_VERSION)
    result = validated(document, Record)
    _check(result)
    check_agreement(document, {"summary": _summary(result)})
    if surplus := document["summary"]["categories"].keys() - result.categories.keys():
        raise Flaw(f"gives no subject to {min(surplus)}, which the summary has", "data", "categories")
    return result


def validated(document: Any, record_class: type) -> Any:
    """The record that a JSON document holds."""
    import pydantic  # only reading needs it

    try:
        return _schema(record_class).validate_python(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = (
            "is missing" if first["type"] == "missing" else f"is {json.dumps(first['input'])[:40]}: {first['msg']}"
        )
        raise Flaw(problem, *first["loc"]) from None


@cache
def _schema(record_class: type) -> Any:
    """The record's own annotations, with every field required and no type converted."""
    import pydantic

    scalars = {
        bool: pydantic.StrictBool,
        int: Annotated[pydantic.StrictInt, pydantic.Field(ge=0)],  # each is a count, a size or a position
        float: Annotated[pydantic.StrictFloat, pydantic.BeforeValidator(lambda x: float(x) if x in _INFINITIES else x)],
    }

    def stored(kind: Any) -> Any:
        if isinstance(kind, type) and is_dataclass(kind):
            members: Any = {
                name: (stored(hint), None if name in _ADDED else ...) for name, hint in get_type_hints(kind).items()
            }
            model = pydantic.create_model(kind.__name__, **members)
            return Annotated[model, pydantic.AfterValidator(lambda found: kind(**vars(found)))]
        if (origin := get_origin(kind)) is None:
            return scalars.get(kind, kind)
        arguments = tuple(map(stored, get_args(kind)))
        return arguments[0] | None if origin is UnionType else origin[arguments]

    return pydantic.TypeAdapter(stored(record_class))


def _check(result: Record) -> None:
    """What types cannot say. It runs on saving too, so that no unreadable file is ever written."""
    if not result.questions:
        raise Flaw("is empty", "questions")
    if not 0 <= result.stats.seconds < math.inf:
        raise Flaw("is not a duration", "stats", "seconds")
    if len({value is None for value in (result.reference, result.questions[0].kl, result.questions[0].top_agrees)}) > 1:
        raise Flaw("and the questions' kl and top_agrees must be given together", "reference")
    seen = set()
    for position, question in enumerate(result.questions):
        try:
            _check_question(question)
        except Flaw as flaw:
            raise Flaw(flaw.problem, "questions", position, *flaw.place) from None
        if (question.subject, question.index) in seen:
            raise Flaw(f"repeats row {question.index} of {question.subject}", "questions", position)
        seen.add((question.subject, question.index))
        for name in _OPTIONAL_OUTPUTS:
            if (getattr(question, name) is None) != (getattr(result.questions[0], name) is None):
                raise Flaw("is given for some questions only", "questions", position, name)


def _check_question(question: QuestionResult) -> None:
    count = len(question.choices)
    if not 2 <= count <= 26:
        raise Flaw(f"has {count} entries, not 2 to 26", "choices")
    for name in ("answer", "prediction", "prediction_norm"):
        if (choice := getattr(question, name)) is not None and not 0 <= choice < count:
            raise Flaw(f"is {choice}, but the choices are 0 to {count - 1}", name)
    for name, low, high in (
        ("probs", 0, 1 + _ROUNDING),
        ("logprobs", -math.inf, _LOGIT_ROUNDING),
        ("rotations", 0, count - 1),
    ):
        if (values := getattr(question, name)) is None:
            continue
        if len(values) != count:
            raise Flaw(f"has {len(values)} entries for {count} choices", name)
        if not all(value is None or low <= value <= high for value in values):
            raise Flaw(f"is out of range: {list(values)}", name)
    if not {*(question.missing or ())} <= {*range(count)}:
        raise Flaw(f"is out of range: {question.missing}", "missing")
    if question.cut_off and question.prediction is not None:
        raise Flaw("is given, though the answer was cut off", "prediction")
    if question.kl is not None and not question.kl >= 0:
        raise Flaw(f"is {question.kl}, not 0 or more", "kl")
    if question.probs is not None:
        if abs(sum(question.probs) - 1) > _ROUNDING:
            raise Flaw(f"adds up to {sum(question.probs):.4f}, not 1", "probs")
        picked = 0 if question.prediction is None else question.probs[question.prediction]
        if picked < max(question.probs) - _ROUNDING and len(question.missing or ()) < count:
            raise Flaw("is not the most probable choice", "prediction")
    if question.rotations is not None and question.rotations[0] != question.prediction:
        raise Flaw("does not begin with the prediction", "rotations")


def check_agreement(stored: Any, computed: Any, *place: str, source: str = "questions") -> None:
    """The stored headline must follow from its stored `source`, or one of the two has been changed."""
    if isinstance(computed, dict):
        for key, value in computed.items():
            if not isinstance(stored, dict) or key not in stored:
                raise Flaw("is missing", *place, key)
            check_agreement(stored[key], value, *place, key, source=source)
    elif not (stored is computed or stored == computed == "inf") and not (
        type(stored) in (int, float)
        and isinstance(computed, int | float)
        and math.isclose(stored, computed, abs_tol=1e-9)
    ):
        raise Flaw(f"is {stored}, but the {source} give {computed}", *place)

"""One run's analysis as tables, shared by the terminal, the notebook and the report."""

import json
from dataclasses import asdict
from typing import Any

from mmlu_fast.analysis.accuracy import Estimate, breakdown_of
from mmlu_fast.analysis.calibration import calibration_of
from mmlu_fast.analysis.letters import letter_bias_of, robustness_of
from mmlu_fast.analysis.tables import Table, bytes_text, nats, p_value_text, parameters_text, percent, points
from mmlu_fast.results.record import ModelInfo, Record, Score, shots_text
from mmlu_fast.results.storage import divergence_record


def other_scores(result: Record) -> list[tuple[str, float]]:
    """The figures that are printed under the accuracy, with their labels."""
    scores = [("mean over subjects", result.macro_accuracy)]
    if result.accuracy_norm is not None:
        scores.append(("all, length-normalised", result.accuracy_norm))
    if (robustness := robustness_of(result)) is not None:
        scores.append(("mean over rotations", robustness.accuracy))
        scores.append(("right under every rotation", robustness.always_correct))
    return scores


def score_table(result: Record, *, subjects: bool = True) -> Table:
    """The scores with lm-eval's standard errors. It needs no SciPy."""

    def row(name: str, score: Score) -> list[str]:
        return [name, f"{score.count:,}", percent(score.accuracy, 2), percent(score.stderr, 2)]

    rows = [row("all", result.total), *([name, "", percent(x, 2), ""] for name, x in other_scores(result))]
    rows += [row(name, score) for name, score in result.categories.items()]
    if subjects:
        rows += [row(name, score) for name, score in result.subjects.items()]
    return Table(result.title, ["", "Questions", "Accuracy %", "Std. error"], rows)


def accuracy_table(title: str, estimates: dict[str, Estimate], note: str = "") -> Table:
    header = ["", "Questions", "Accuracy %", "95% interval", "Chance %", "p", "Against chance"]
    rows = [
        [
            name,
            f"{estimate.count:,}",
            percent(estimate.accuracy),
            interval_text(estimate),
            percent(estimate.chance),
            p_value_text(estimate.p_value),
            estimate.versus_chance,
        ]
        for name, estimate in sorted(estimates.items(), key=lambda entry: -entry[1].accuracy)
    ]
    return Table(title, header, rows, note)


def interval_text(estimate: Estimate) -> str:
    return " to ".join(map(percent, estimate.interval))


def accuracy_tables(result: Record) -> list[Table]:
    breakdown = breakdown_of(result)
    near = (
        f"{len(breakdown.near_chance)} of {len(breakdown.subjects)} subjects cannot be told from chance "
        '("near": exact two-sided test at 5%, each subject by itself).'
    )
    tables = [
        accuracy_table("Accuracy", {"all": breakdown.total}),
        accuracy_table("Accuracy by category", breakdown.categories),
        accuracy_table("Accuracy by subcategory", breakdown.subcategories),
        accuracy_table("Accuracy by subject", breakdown.subjects, near),
    ]
    return [table for table in tables if table.rows]


def calibration_tables(result: Record) -> list[Table]:
    """The total, then the subjects; nothing where there are no probabilities."""
    total = calibration_of(result)
    if total is None:
        return []
    facts = [
        ["Mean confidence %", percent(total.confidence)],
        ["Accuracy %", percent(total.accuracy)],
        ["Expected calibration error (ECE), points", percent(total.ece)],
        ["RMS calibration error, points", percent(total.rms)],
        ["Brier score", f"{total.brier:.3f}"],
    ]
    if total.correlation is not None:
        facts.append(["Correlation of confidence and accuracy over subjects", f"{total.correlation:z.2f}"])
    if total.largest_gap is not None:
        facts.append([f"Largest gap, points ({total.largest_gap[0]})", points(total.largest_gap[1])])
    header = ["", "Confidence %", "Accuracy %", "Gap", "ECE", "RMS", "Brier"]
    rows = [
        [
            name,
            percent(c.confidence),
            percent(c.accuracy),
            points(c.gap),
            percent(c.ece),
            percent(c.rms),
            f"{c.brier:.3f}",
        ]
        for name, c in sorted(total.subjects.items(), key=lambda entry: -abs(entry[1].gap))
    ]
    note = "A gap is confidence minus accuracy: positive means overconfident."
    return [Table("Calibration", [], facts, note), Table("Calibration by subject", header, rows)]


def letter_table(result: Record) -> Table:
    bias = letter_bias_of(result)
    header = ["", "Picked %", "Right %", "Bias", "Accuracy %", "Probability %"]
    rows = [
        [
            name,
            percent(x.picked),
            percent(x.expected),
            points(x.bias),
            percent(x.accuracy),
            percent(x.probability),
        ]
        for name, x in bias.letters.items()
    ]
    note = "Bias is how much more often a letter is picked than it is right, in points."
    if unanswered := sum(question.prediction is None for question in result.questions):
        note += f" {unanswered:,} of {len(result.questions):,} answers name no choice."
    if bias.outside is not None:
        note += f" On average, {percent(bias.outside)}% of the probability falls outside the letters."
    return Table("Letter bias", header, rows, note)


def rotation_tables(result: Record) -> list[Table]:
    robustness = robustness_of(result)
    if robustness is None:
        return []
    rows = [
        ["Answer survives a rotation %", percent(robustness.survival)],
        ["Answer survives every rotation %", percent(robustness.consistent)],
        ["Accuracy, mean over rotations %", percent(robustness.accuracy)],
        ["Right under every rotation %", percent(robustness.always_correct)],
        ["Left out, since a choice refers to others' positions", f"{robustness.left_out:,}"],
    ]
    picked = ", ".join(f"{letter} {percent(share)}%" for letter, share in robustness.picked.items())
    return [Table("Rotating the choices", [], rows, f"Letters picked over all rotations: {picked}.")]


def divergence_tables(result: Record) -> list[Table]:
    if result.divergence is None or result.reference is None:
        return []
    found = result.divergence
    rows = [["Mean", nats(found.mean)], ["Median", nats(found.median)], ["99th percentile", nats(found.p99)]]
    rows.append(["Same top token %", percent(found.top_agreement)])
    return [Table(f"KL from {result.reference.name} over the whole vocabulary, nats", [], rows)]


def estimate_text(result: Record) -> str | None:
    if (estimate := result.estimate) is None:
        return None
    interval = " to ".join(percent(bound) for bound in estimate.interval)
    return f"On all {estimate.population:,} questions, about {percent(estimate.accuracy)}% (95% interval {interval})"


def model_text(model: ModelInfo) -> str:
    name = f"{model.name} ({model.given_as})" if model.given_as else model.name
    size = model.weight_bytes and f"{bytes_text(model.weight_bytes)} of weights"
    parameters = model.parameters and f"{parameters_text(model.parameters)} parameters"
    parts = [name, parameters, model.dtype, model.quantisation, size, model.server and f"served at {model.server}"]
    return ", ".join(str(part) for part in parts if part)


def method_facts(result: Record) -> dict[str, str]:
    """How the score was obtained."""
    model, data, settings, stats = result.model, result.data, result.settings, result.stats
    scope = "the whole MMLU test" if data.is_whole_test else "part of MMLU" if data.is_mmlu else "not MMLU"
    if stats.path == "lm-eval" and not data.is_mmlu:  # a limit there leaves no whole subject to recognise
        scope = "as lm-eval logged them"
    subjects = "one subject" if len(result.subjects) == 1 else f"{len(result.subjects)} subjects"
    chat = [json.dumps(settings.chat_template_args)] if settings.chat_template_args else []
    chat += [f"dated {settings.chat_date}"] if settings.chat_date else []
    facts = {
        "Model": model_text(model),
        "Revision": model.revision,
        "Reference": result.reference and model_text(result.reference),
        "Data": f"{data.name}, {data.split} split, from {data.source}",
        "Questions": f"{result.total.count:,} in {subjects}: {scope}",
        "Read as": data.reading,
        "Rows skipped": "; ".join(data.skipped_rows or ()),
        "Subset": settings.subset and f"{settings.subset:,} by seed {settings.seed}. {estimate_text(result)}",
        "Step": model.series and f"{model.step} of {model.series}",
        "Limit": settings.limit and f"the first {settings.limit:,} of each subject",
        "Protocol": f"{settings.protocol}, {shots_text(settings.shots)}",
        "System prompt": settings.system_prompt,
        "New tokens": settings.max_new_tokens and f"at most {settings.max_new_tokens:,}",
        "Answers": result.gaps,
        "Chat template": settings.chat and ", ".join(["applied", *chat]),
        "Length limit": settings.max_length
        and f"{settings.max_length:,} tokens; {stats.shortened_prompts:,} prompts shortened",
        "Work": result.work,
        "Why this path": stats.path_reason,
        "Device": stats.device,
        "Versions": ", ".join(f"{name} {version}" for name, version in result.versions.items()),
        "Fingerprint": data.fingerprint[:16],
        "Finished": result.created,
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def all_tables(result: Record) -> list[Table]:
    return [
        *accuracy_tables(result),
        *calibration_tables(result),
        letter_table(result),
        *rotation_tables(result),
        *divergence_tables(result),
    ]


def findings_record(result: Record) -> dict[str, Any]:
    """The same findings as JSON can hold them."""
    calibration, robustness = calibration_of(result), robustness_of(result)
    return {
        "accuracy": asdict(breakdown_of(result)) | {"near_chance": breakdown_of(result).near_chance},
        "calibration": calibration
        and asdict(calibration) | {"correlation": calibration.correlation, "largest_gap": calibration.largest_gap},
        "letter_bias": asdict(letter_bias_of(result)),
        "robustness": robustness and asdict(robustness),
        "divergence": divergence_record(result.divergence),
        "estimate": result.estimate and asdict(result.estimate),
        **{name: getattr(result, name) for name in ("unanswered", "cut_off", "missing_letters", "filtered")},
        "cut_questions": result.stats.cut_questions or 0,
    }

"""The commands that read saved runs: `show`, `compare`, `report` and `export`."""

import argparse
import json
import sys
from pathlib import Path

from mmlu_fast.cli.gate import add_format_flags, add_gate_flags, exit_status, limits_of
from mmlu_fast.errors import UsageError
from mmlu_fast.terminal import printable

_FORMATS = ("csv", "jsonl", "markdown", "json", "lm-eval")
_FORMAT_OF_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".md": "markdown", ".json": "json"}
_GATES = {
    "worse": ("percentage points", "a B's accuracy is more than POINTS percentage points below A's"),
    "may_be_worse": ("percentage points", "the 95%% interval of that difference reaches more than POINTS below"),
    "changed": ("percent", "more than PERCENT of a B's answers differ from A's"),
    "kl": ("nats", "a B's mean KL is over NATS; it must have been run with A's model as --reference"),
}


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    show = commands.add_parser("show", help="print a saved run's intervals, calibration and letter bias")
    show.add_argument("run", metavar="RUN", help="a result folder, a folder of them, or lm-eval's with --log_samples")
    show.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    show.set_defaults(handler=_show)

    compare = commands.add_parser("compare", help="test whether runs differ from run A")
    compare.add_argument("a", metavar="A", help="the baseline: a result folder, or lm-eval's with --log_samples")
    compare.add_argument("b", nargs="+", metavar="B", help="a changed run of either kind, or a folder of runs")
    add_gate_flags(compare, _GATES)
    compare.add_argument("--overlap", action="store_true", help="compare only the questions that all the runs have")
    compare.add_argument("--flips", action="store_true", help="also list the questions gained and lost")
    add_format_flags(compare)
    compare.set_defaults(handler=_compare)

    report = commands.add_parser("report", help="write an HTML report on saved runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a result folder of either tool, or a folder of ours")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    report.add_argument(
        "--mistakes",
        type=int,
        default=500,
        metavar="N",
        help="list the N most confident mistakes; 0 leaves out all question text (default: %(default)s)",
    )
    report.add_argument("--plots", metavar="FOLDER", help="also save each plot as a file in FOLDER")
    report.add_argument("--plot-format", choices=("png", "svg"), help="for --plots (default: png)")
    report.set_defaults(handler=_report)

    export = commands.add_parser("export", help="write a saved run as CSV, JSON Lines, Markdown or lm-eval's JSON")
    export.add_argument("run", metavar="RUN", help="a result folder, or a folder of them")
    export.add_argument("--format", choices=_FORMATS, help="default: by the suffix of FILE, or markdown")
    export.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    export.set_defaults(handler=_export)


def _show(args: argparse.Namespace) -> None:
    from mmlu_fast.analysis.findings import all_tables, findings_record, method_facts
    from mmlu_fast.analysis.runs import load_runs
    from mmlu_fast.analysis.sweep import sweep_table
    from mmlu_fast.analysis.tables import tables_as_text

    result, *others = results = load_runs(args.run)
    if args.json:
        runs = (
            {"model": r.model.name, "step": r.model.step, "shots": r.settings.shots} | findings_record(r)
            for r in results
        )
        print(json.dumps(list(runs) if others else findings_record(result), indent=2, allow_nan=False))
        return
    if others:
        print(sweep_table(results))
        return
    facts = [*method_facts(result).items(), *(("Warning", warning) for warning in result.warnings)]
    head = "\n".join(printable(f"{name + ':':15}{fact}") for name, fact in facts)
    print(head, tables_as_text(all_tables(result)), sep="\n\n")


def _compare(args: argparse.Namespace) -> int:
    from mmlu_fast.analysis.variants import Variants, compare

    found = compare(args.a, *args.b, overlap=args.overlap)
    failures = found.failures(**limits_of(args, _GATES))
    each = zip(found.labels, found, strict=True) if isinstance(found, Variants) else [("", found)]
    flips = [comparison.flip_table(label) for label, comparison in each] if args.flips else []
    if args.json:
        print(json.dumps(found.to_dict(), indent=2, allow_nan=False))
    elif args.markdown:
        print(found.to_markdown(), *(table.markdown() for table in flips), sep="\n", end="")
    else:
        print(*(table.text() for table in flips), found, sep="\n\n")
    return exit_status(failures)


def _report(args: argparse.Namespace) -> None:
    from mmlu_fast.analysis.report import save_plots, write_report
    from mmlu_fast.analysis.runs import load_runs

    if args.plot_format and not args.plots:
        raise UsageError("--plot-format needs --plots FOLDER, to say where the plots go")
    output = _output_file(args.output)
    results = load_runs(args.runs)
    paths = [write_report(results, output, mistakes=args.mistakes)]
    if args.plots:
        paths += save_plots(results, args.plots, args.plot_format or "png")
    print("\n".join(printable(str(path)) for path in paths))


def _export(args: argparse.Namespace) -> None:
    from mmlu_fast.analysis.exports import EXPORTS, export_runs
    from mmlu_fast.analysis.runs import load_runs
    from mmlu_fast.results.storage import write_atomically

    output = _output_file(args.output) if args.output else None
    kind = args.format or (_FORMAT_OF_SUFFIX.get(output.suffix.lower()) if output else "markdown")
    if kind is None:
        raise UsageError(f"cannot tell a format from the name {output}. Add --format, one of {', '.join(_FORMATS)}")
    results = load_runs(args.run)
    if kind in ("json", "lm-eval") and results[0].stats.path == "lm-eval":
        raise UsageError(f"{args.run} is lm-eval's own output, which exports as csv, jsonl or markdown")
    text = EXPORTS[kind](results[0]) if len(results) == 1 else export_runs(results, kind)
    if output:
        write_atomically(output, text)
        return
    # A pipe often ends in a terminal too.
    text = "\r\n".join(printable(part, keep="\n\t") for part in text.split("\r\n"))
    if sys.stdout.isatty():
        sys.stdout.write(text.replace("\r\n", "\n"))
    else:  # in UTF-8, whatever the locale
        sys.stdout.buffer.write(text.encode())


def _output_file(name: str) -> Path:
    from mmlu_fast.results.storage import RESULT_FILE

    path = Path(name).expanduser()
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give --output the name of a file")
    if path.name == RESULT_FILE and path.exists():
        raise UsageError(f"writing {path} would replace a saved run. Give --output another name")
    return path

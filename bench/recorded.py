"""Reading bench/results, and writing its figures as Markdown."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]


def cases(*functions):
    """The recorded cases of these benchmarks, each with the device that it ran on and its facts."""
    for path in sorted((ROOT / "bench" / "results").glob("*.json")):
        run = json.loads(path.read_text())
        device = run["machine_info"].get("gpu", "CPU")
        for case in run["benchmarks"]:
            if case["name"].partition("[")[0].removeprefix("test_") in functions:
                yield device, case, case["extra_info"]


def facts_of(function, param=None):
    """The facts of one case that ran on a CPU."""
    (facts,) = (facts for device, case, facts in cases(function) if device == "CPU" and param in (None, case["param"]))
    return facts


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def mib(size):
    return f"{size / 2**20:,.0f} MiB"

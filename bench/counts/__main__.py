"""Count what a GPU would do, and fail if a count is above its record: python -m bench.counts [MODEL ...]"""

import argparse
import json
import os
import sys
from importlib import import_module

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported

from bench.counts.cases import CASES
from bench.counts.count import count
from bench.counts.record import RECORD, read_record, rises
from bench.tables import PAGE, counts, fill, table


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.counts", description=__doc__)
    parser.add_argument("models", nargs="*", help="count only the cases whose names hold one of these")
    parser.add_argument("--write", action="store_true", help="make these counts the record, and update the docs")
    parser.add_argument("--operations", action="store_true", help="show each operation's launches and traffic")
    arguments = parser.parse_args()
    cases = [case for case in CASES if any(part.lower() in case.name.lower() for part in arguments.models or [""])]
    if not cases:
        parser.error(f"no case has such a name; there are {', '.join(case.name for case in CASES)}")

    record, found, faults = read_record(), {}, []
    for case in cases:
        found[case.name], operations = count(case)
        print(f"{case.name}: {found[case.name]}", flush=True)
        if arguments.operations:
            rows = [[name, f"{launches:g}", f"{size / 1e3:,.1f}"] for name, (launches, size) in operations.items()]
            print(table(["Operation", "Launches", "KB a token and layer"], rows))
        faults += [f"{case.name}: {rise}" for rise in rises(found[case.name], record["cases"].get(case.name))]

    if arguments.write:
        merged = record["cases"] | found
        record = {
            "versions": {name: import_module(name).__version__ for name in ("torch", "transformers")},
            "cases": {case.name: merged[case.name] for case in CASES if case.name in merged},
        }
        RECORD.write_text(json.dumps(record, indent=2) + "\n")
        fill(PAGE, counts)
    elif faults:
        versions = " and ".join(f"{name} {version}" for name, version in record["versions"].items())
        advice = f"The record is from {versions}. --operations shows the causes, and --write accepts the new counts."
        sys.exit("\n".join([*faults, advice]))
    elif any(own != record["cases"][name] for name, own in found.items()):
        print("Some counts are below the record. Keep them with --write.")


if __name__ == "__main__":
    main()

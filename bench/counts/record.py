"""The committed counts: reading them, and comparing new ones with them."""

import json
from pathlib import Path

RECORD = Path(__file__).with_name("record.json")
PATHS = ("fused", "tree", "cached", "plain")  # fastest first
LIMITED = ("launches", "host_waits", "traffic_bytes", "bus_bytes", "streamed_to_device_bytes", "streamed_to_host_bytes")
# For `traffic_bytes`. A new record must stay within them.
TRAFFIC_AIMS = {
    "Qwen3-30B-A3B on H100": 200_000,
    "gpt-oss-20b on H100": 250_000,
    "Qwen3.5-9B on H100": 300_000,
    "Gemma 4 31B on H100": 450_000,
}


def read_record():
    return json.loads(RECORD.read_text())


def rises(counts, recorded):
    """What is worse in one case's counts than in its record, as sentences."""
    if recorded is None:
        return ["it has no record"]
    found = [
        f"{name} rose from {recorded.get(name, 0):,} to {counts[name]:,}"
        for name in LIMITED
        if name in counts and counts[name] > recorded.get(name, 0)
    ]
    if PATHS.index(counts["path"]) > PATHS.index(recorded["path"]):
        found.append(f"its path fell from {recorded['path']} to {counts['path']}")
    return found

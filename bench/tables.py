"""Writes the docs' measured tables, and the README's picture, from bench/results: python -m bench.tables"""

import re

from bench.counts.record import TRAFFIC_AIMS, read_record
from bench.headline import draw_headline, headline
from bench.recorded import ROOT, cases, facts_of, mib, table

PAGE = ROOT / "docs" / "performance.md"


def comparisons():
    return [
        (f"{device}, {case['param'] or facts['model']}", facts)
        for device, case, facts in cases("peers_on_a_sample", "whole_subjects")
    ]


def evaluation():
    rows = [
        [
            name,
            t["name"],
            f"{t['seconds']:,.1f} s",
            f"{t['seconds'] / facts['timings'][0]['seconds']:.2f}",
            mib(t["memory"]),
        ]
        for name, facts in comparisons()
        for t in facts["timings"]
    ]
    limits = [
        [
            name,
            f"{facts['questions']:,}",
            f"{facts['prompt_tokens'] / facts['computed_tokens']:.2f}",
            f"{facts['matmul_rate'] / 1e9:,.0f} GFLOP/s",
            f"{facts['timings'][0]['seconds'] / facts['floor']:.2f}",
            f"{facts['share_of_limit']:.0%}",
        ]
        for name, facts in comparisons()
    ]
    header = ["Work", "Questions", "Tokens saved, times", "Matmul rate", "Times the floor", "Share of the rate"]
    return (
        table(["Work", "Way", "Time", "Times ours", "Memory beside the weights"], rows) + "\n" + table(header, limits)
    )


def whole_test():
    """A run that was cut short has only its first figures. With no run on a GPU there is no table."""
    rows = [
        [
            f"{device}, {facts['model']}, {facts['questions']:,} questions of {facts['data']}",
            f"`{facts['path']}`",
            f"{facts['first_call_seconds']:.1f} s",
            f"{facts['seconds']:.1f} s" if "seconds" in facts else "Not measured",
            f"{facts['seconds'] / facts['floor']:.2f}" if "floor" in facts else "Not measured",
            mib(facts["memory"]) if "memory" in facts else "Not measured",
        ]
        for device, _, facts in cases("whole_test")
    ]
    header = ["Work", "Path", "First call", "Second call", "Times the floor", "Memory beside the weights"]
    return table(header, rows) if rows else ""


def limit():
    rows, rates = [], []
    for _, case, facts in cases("beside_llama_cpp"):
        ways, work = facts["ways"], f"{case['param']}, {facts['questions']} questions"
        peers = {name: own["seconds"] for name, own in ways.items() if name not in facts["rates"]}
        rows += [
            [work, name, f"{own['seconds']:.1f} s", f"{own['mean_difference']:.4f}", own["changed_answers"]]
            for name, own in ways.items()
        ]
        for dtype, own in facts["rates"].items():
            seconds, rival = (
                ways[dtype]["seconds"],
                peers.get("llama.cpp, F32") if dtype == "float32" else min(peers.values(), default=0),
            )
            libraries, rate = (
                "; ".join(f"{name} {x / 1e9:.0f}" for name, x in own.items()),
                facts["operations"] / seconds,
            )
            times = f"{rival / seconds:.2f}" if rival else "Not measured"
            rates.append(
                [case["param"], dtype, libraries, f"{rate / 1e9:.0f}", f"{rate / max(own.values()):.1%}", times]
            )
    header = ["Work", "Ours in", "Matmuls alone, GFLOP/s", "Whole run", "Share of the best", "Times llama.cpp's speed"]
    return table(["Work", "Way", "Time", "Mean difference", "Changed answers"], rows) + "\n" + table(header, rates)


def profile():
    found = {case["param"]: facts for _, case, facts in cases("profile")}

    def share_and_rate(facts, part):
        seconds, operations = facts["parts"][part], facts["operations"].get(part)
        return f"{seconds / facts['seconds']:.1%}" + (
            f", at {operations / seconds / 1e9:.0f} GFLOP/s" if operations else ""
        )

    parts = next(iter(found.values()))["parts"]
    rows = [[part, *(share_and_rate(facts, part) for facts in found.values())] for part in parts]
    rest = (1 - sum(facts["parts"].values()) / facts["seconds"] for facts in found.values())
    return table(["Part", *found], [*rows, ["the head, tokenising and Python", *(f"{share:.1%}" for share in rest)]])


def hybrid():
    rows = []
    for _, case, facts in cases("a_hybrid_beside_a_dense_model"):
        dense, with_recurrence = (facts["seconds"][name] / weights for name, weights in facts["weights"].items())
        rows.append([case["param"], f"{with_recurrence / dense:.2f}"])
    return table(["dtype", "Qwen3.5's time for each weight, over Qwen3's"], rows)


def first_call():
    first, second = (facts_of("a_first_call")["calls"][name] for name in ("first", "second"))
    rows = [[part, f"{seconds:.2f} s", f"{second['parts'][part]:.2f} s"] for part, seconds in first["parts"].items()]
    times = first["seconds"] / second["seconds"]
    rows.append(
        ["the whole call", f"{first['seconds']:.1f} s, {times:.2f} times the second", f"{second['seconds']:.1f} s"]
    )
    fixed = facts_of("the_fixed_cost")
    others = [
        ["From starting a command to its first line", f"{facts_of('the_first_line')['seconds']:.2f} s"],
        [f"A call on one question of {fixed['tokens']} tokens, with its checks", f"{fixed['first']:.2f} s"],
        ["The same call again", f"{fixed['later']:.2f} s"],
    ]
    for device, _, facts in cases("the_audit_of_the_whole_test"):
        tokens = " + ".join(f"{count:,}" for count in facts["tokens"])
        others.append([f"The whole test's audit of {tokens} tokens, {device}", f"{facts['seconds']:.1f} s"])
    return table(["100 questions", "First call", "Second call"], rows) + "\n" + table(["Work", "Time"], others)


def timed_ways(*names):
    """By device and group, and then by way: the median in milliseconds, and the facts."""
    groups = {}
    for device, case, facts in cases(*names):
        way = re.sub(r"-\d+$", "", case["param"])
        groups.setdefault(f"{device}, {case['group']}", {})[way] = case["stats"]["median"] * 1e3, facts
    return groups


def scans():
    rows = []
    for device, _, facts in cases("head", "tree_attention"):
        (ours, *peers), bare = facts["timings"], facts["bare_matmul_seconds"]
        others = (f"{t['name']} {t['seconds'] / ours['seconds']:,.2f}, {mib(t['memory'])}" for t in peers)
        rows.append(
            [
                f"{device}, `{facts['kernel']}`{' with backward' if facts['backward'] else ''}",
                f"{facts['rows']:,}",
                f"{ours['seconds'] * 1e3:,.2f} ms, {mib(ours['memory'])}",
                f"{ours['seconds'] / bare:.2f}" if bare else "",
                f"{facts['share_of_limit']:.0%}",
                "; ".join(others),
            ]
        )
    header = ["Kernel", "Rows", "Ours", "Times its bare matmuls", "Share of the limit", "Peers: times ours, memory"]
    return table(header, rows)


def kernels():
    groups = timed_ways("rms_norm", "rotary", "gated_activation")
    rows = []
    for group, ways in groups.items():
        ours, facts = ways.pop("ours")
        peers = "; ".join(f"{way} {time:,.2f} ms, {mib(theirs['memory'])}" for way, (time, theirs) in ways.items())
        rows.append([group, f"{ours:,.2f} ms, {mib(facts['memory'])}", f"{facts['share_of_limit']:.0%}", peers])
    return table(["Kernel", "Ours", "Share of the limit", "Peers"], rows)


def host():
    names = ("reading_the_questions", "tokenising", "building_and_packing_the_tree")
    rows = [
        [
            device,
            ", ".join(filter(None, [case["group"].removeprefix("host: "), case["param"]])),
            f"{case['stats']['median']:.2f} s",
        ]
        for device, case, _ in cases(*names)
    ]
    for device, _, facts in cases("ten_times_the_questions"):
        (small, large), memory = facts["seconds"], " and ".join(map(mib, facts["memory"]))
        rows.append(
            [
                device,
                "one and ten times the questions",
                f"{small:.1f} s and {large:.1f} s ({large / small:.1f} times); {memory}",
            ]
        )
    for device, case, facts in cases("the_first_pack"):
        rows.append([device, f"from the call to the first pack, {case['param']}", f"{facts['seconds']:.2f} s"])
    for device, _, f in cases("many_continuations_of_one_context"):
        work = f"`score`: {f['continuations']:,} continuations of one {f['tokens']:,}-token context"
        rows.append([device, work, f"{f['seconds']:.1f} s; {mib(f['memory'])}"])
    for device, _, facts in cases("first_call_with_an_empty_triton_cache"):
        rows.append([device, "a first call, beyond a warm one", f"{facts['extra_seconds']:.1f} s"])
    return table(["Device", "Work", "Time"], rows)


def streaming():
    rows = []
    for device, _, facts in cases("streaming"):
        depth = f", {facts['layers']} of {facts['full_depth']} layers" if "layers" in facts else ""
        work = f"{device}, {facts['shape']}, {facts['checkpoint'] / 1e9:.1f} GB{depth}, {facts['cap']}"
        for way, own in facts["ways"].items():
            speed = facts["ways"]["resident"]["seconds"] / own["seconds"]
            share = f"{speed:.0%}"
            if way == "streamed" and (audit_share := facts["ways"]["resident"].get("audit_share")):
                share += f" ({speed * (1 - audit_share):.0%} without the audit)"
            rows.append([work, way, f"{own['seconds']:,.0f} s", share, mib(own["peak"])])
        rows += [[work, way, "Fails on it", "", ""] for way in facts.get("failed", ())]
    return table(["Work", "Way", "Time", "Of resident speed", "Peak memory"], rows)


def whole_model():
    ((_, _, facts),) = cases("whole_model")
    rows = [
        [name, attempt["layers"], f"{attempt['read'] / 1e9:.0f} GB", mib(attempt["peak"])]
        for name, attempt in zip(("Killed", "Resumed"), facts["attempts"], strict=True)
    ]
    checked = f"The two questions' log-probabilities are within {facts['difference']:.0e} of that `forward`'s.\n"
    return table(["Attempt", "Layers finished", "Read", "Peak memory"], rows) + "\n" + checked


def plans():
    rows = [
        [
            case["param"],
            f"{facts['budget'] / 2**30:.0f} GiB",
            f"`{facts['expected_path']}`",
            facts["waves"],
            f"{facts['host_memory_bytes'] / 2**30:.0f} GiB",
            f"{facts['read_bytes'] / 1e9:,.0f} GB",
            f"{facts['sent_to_device_bytes'] / 1e12:.1f} TB",
            f"{facts['flop'] / 1e15:,.0f}",
        ]
        for _, case, facts in cases("plan")
        if facts["waves"]
    ]
    header = ["Shape", "`max_memory`", "Path", "Waves", "Host memory", "Read", "Sent to the device", "PFLOP"]
    return table(header, rows)


def shapes():
    rows = [
        [
            case["param"],
            f["layers"],
            f"{f['checkpoint'] / 1e9:.1f} GB",
            f"`{f['path']}`",
            f"{f['tokens']:,}",
            mib(f["budget"]),
            mib(f["peak"]),
            device,
        ]
        for device, case, f in cases("published_shape")
    ]
    return table(["Shape", "Layers", "Checkpoint", "Path", "Tokens", "`max_memory`", "Peak reserved", "On"], rows)


def counts():
    recorded = read_record()["cases"]
    resident = [
        [
            name,
            f"`{own['path']}`",
            f"{own['launches']:g}",
            f"{own['host_waits']:g}",
            f"{own['traffic_bytes'] / 1e3:,.0f} KB",
            f"{TRAFFIC_AIMS[name] / 1e3:,.0f} KB" if name in TRAFFIC_AIMS else "",
            f"{own['bus_bytes']:,} B",
        ]
        for name, own in recorded.items()
    ]
    streamed = [
        [
            name,
            f"{own['streamed_weight_bytes'] / 1e6:,.0f} MB",
            f"{own['streamed_to_device_bytes'] / 1e6:,.0f} MB",
            f"{own['streamed_to_host_bytes'] / 1e3:,.1f} KB",
        ]
        for name, own in recorded.items()
        if "streamed_weight_bytes" in own
    ]
    per_layer = ["Launches a layer", "Host waits a layer", "Traffic outside matmuls, a token and layer", "Its aim"]
    return (
        table(["Resident", "Path", *per_layer, "Over the bus, a token"], resident)
        + "\n"
        + table(["Streamed", "Its layers' weights", "Sent to the device", "Sent back, a token and layer"], streamed)
    )


def backend():
    rows = [
        [
            f"{device}, {case['param'] or '5-shot generation'}",
            f["requests"],
            f"{f['ours']:.1f} s",
            f"{f['hf']:.1f} s",
            f"{f['hf'] / f['ours']:.1f}",
        ]
        for device, case, f in cases("fastlm", "fastlm_generating")
    ]
    return table(["Work", "Requests", "FastLM", "hf", "Times"], rows)


def server():
    ((_, _, facts),) = cases("server")
    ours = facts["seconds"]["mmlu_fast, 8 at once"]
    rows = [[way, f"{seconds:.1f} s", f"{seconds / ours:.2f}"] for way, seconds in facts["seconds"].items()]
    return table([f"{facts['questions']} questions", "Time", "Times the first"], rows)


def study():
    header, *rows = facts_of("study_beside_llama_cpp")["table"]
    return table(header, rows)


def study_figures():
    facts, rounded = facts_of("study_beside_llama_cpp"), facts_of("study_in_bfloat16")["ours"]
    ours, theirs = facts["ours"], facts["llama_cpp"]
    rows = [
        [
            kind,
            *(f"{way[kind]['perplexity']:.4f}" for way in (ours, theirs)),
            *(f"{way[kind]['kl']:.4f}" if "kl" in way[kind] else "" for way in (ours, rounded, theirs)),
        ]
        for kind in ours
    ]
    return table(["", "Our perplexity", "llama.cpp's", "Our KL", "Ours in bfloat16", "llama.cpp's"], rows)


def study_cost():
    ours = facts_of("study_beside_llama_cpp")
    runs = ours["llama_cpp"].values()
    theirs = {"seconds": sum(run["seconds"] for run in runs), "disk_bytes": max(run["disk_bytes"] for run in runs)}
    ways = {
        "`llama-perplexity`, four runs": theirs,
        "Ours as above: float32, with the noise floor": ours,
        "Ours with `--dtype bfloat16 --no-noise-floor`": facts_of("study_in_bfloat16"),
    }
    rows = [
        [name, f"{way['seconds']:.0f} s", f"{theirs['seconds'] / way['seconds']:.2f}", mib(way["disk_bytes"])]
        for name, way in ways.items()
    ]
    return table(["The whole study", "Time", "Times llama.cpp's speed", "Disk, at its peak"], rows)


def study_check():
    facts = facts_of("kl_against_plain_pytorch")
    worst = max(abs(errors["kl"]) for errors in facts["errors"].values())
    return f"On the first {facts['chunks']} chunks, each variant's mean KL is within {worst:.3%} of plain PyTorch's.\n"


def study_letter():
    on_text = facts_of("study_beside_llama_cpp")["ours"]
    rows = [
        [kind, f"{on_text[kind]['kl']:.4f}", f"{letter['mean']:.4f}", f"{100 * letter['top_agreement']:.0f}"]
        for kind, letter in facts_of("kl_at_the_answer_letter")["divergence"].items()
    ]
    return table(["", "KL on the text", "KL at the letter", "Same top token at the letter %"], rows)


def text_memory():
    facts = facts_of("memory_at_ten_times_the_text")
    rows = [[f"{tokens:,}", mib(peak)] for tokens, peak in zip(facts["tokens"], facts["peak_bytes"], strict=True)]
    return table(["Tokens of text", "Peak memory"], rows)


def fill(path, *sections):
    page = path.read_text()
    for section in sections:
        start, end = f"<!-- {section.__name__} -->\n", f"<!-- /{section.__name__} -->"
        page = page[: page.index(start) + len(start)] + section() + page[page.index(end) :]
    path.write_text(page)


if __name__ == "__main__":
    fill(PAGE, evaluation, whole_test, limit, profile, hybrid, first_call, kernels, scans, host)
    fill(PAGE, streaming, whole_model, shapes, counts, backend, server)
    fill(PAGE.with_name("quantisation.md"), study, study_check, study_figures, study_cost, study_letter)
    fill(PAGE.with_name("perplexity.md"), text_memory)
    fill(PAGE.with_name("large-models.md"), plans)
    fill(ROOT / "README.md", headline)
    draw_headline(PAGE.with_suffix(".png"))

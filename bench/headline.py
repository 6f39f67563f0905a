"""The README's table and picture: what the library saves in each of its three uses."""

from matplotlib.figure import Figure

from bench.recorded import facts_of, mib, table

OURS, PEERS = "#1f6fb2", "#aab2ba"


def _evaluation():
    """Ours, the KV cache by hand, and lm-eval."""
    return facts_of("whole_subjects", "mixed lengths")["timings"]


def _cross_entropy():
    return {timing["name"]: timing for timing in facts_of("head", "label_logprobs-2048-backward")["timings"]}


def _streaming():
    return facts_of("streaming", "1.5b")["ways"]


def headline():
    (ours, by_hand, lm_eval), heads, ways = _evaluation(), _cross_entropy(), _streaming()

    def row(work, our_way, peer, peers_way, digits=0):
        cells = (
            f"{way['seconds']:,.{digits}f} s, {mib(way.get('memory', way.get('peak')))}" for way in (our_way, peers_way)
        )
        return [work, next(cells), peer, next(cells)]

    rows = [
        row("448 MMLU questions, SmolLM2-135M", ours, "lm-eval, timed on a sample", lm_eval),
        row("", ours, "A KV cache written by hand", by_hand),
        row(
            "Cross-entropy with its gradients, 2,048 tokens",
            heads["mmlu_fast"],
            "PyTorch's full logits",
            heads["full logits"],
            1,
        ),
        row("100 questions, a 3 GB model streamed from disk", ways["streamed"], "All weights in RAM", ways["resident"]),
        row("", ways["streamed"], "accelerate's offloading, timed on a sample", ways["offloaded"]),
    ]
    for cells in rows:
        cells[1] = cells[1] if cells[0] else ""
    return table(["Work", "mmlu_fast", "Beside", "Which takes"], rows)


def draw_headline(path):
    (ours, by_hand, lm_eval), heads, ways = _evaluation(), _cross_entropy(), _streaming()
    seconds = {"mmlu_fast": ours, "KV cache by hand": by_hand, "lm-eval": lm_eval}
    peaks = {
        "mmlu_fast": ways["streamed"],
        "accelerate's offloading": ways["offloaded"],
        "all in RAM": ways["resident"],
    }
    panels = [
        ("Time for 448 MMLU questions", "s", {name: way["seconds"] for name, way in seconds.items()}),
        (
            "Memory for a cross-entropy and its gradients",
            "MiB",
            {name: heads[name]["memory"] / 2**20 for name in ("mmlu_fast", "torch.compile", "full logits")},
        ),
        ("Memory to score a 3 GB checkpoint", "MiB", {name: way["peak"] / 2**20 for name, way in peaks.items()}),
    ]
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    for axes, (title, unit, values) in zip(figure.subplots(len(panels)), panels, strict=True):
        bars = axes.barh(list(values), list(values.values()), color=[OURS, PEERS, PEERS])
        axes.bar_label(bars, fmt=f"{{:,.0f}} {unit}", padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.18 * max(values.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)

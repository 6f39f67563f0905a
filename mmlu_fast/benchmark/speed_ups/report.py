"""The kernels' times beside their peers', as text, as JSON and as a plot."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from mmlu_fast.benchmark.speed_ups.case import Sizes
from mmlu_fast.engine.runtime.sizes import MIB
from mmlu_fast.errors import import_extra
from mmlu_fast.terminal import printable, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    memory: int  # the peak, beside the inputs, results and gradients
    difference: float  # from our results and gradients, as a share of their norm


@dataclass(frozen=True)
class CaseTimes:
    kernel: str
    rows: int
    backward: bool
    timings: list[Timing]  # ours first
    left_out: dict[str, str]  # the peers that were not timed, each with the reason
    limit_seconds: float  # for the least arithmetic at the best matmul rate, or the least traffic at the best bandwidth
    bare_matmul_seconds: float | None

    @property
    def title(self) -> str:
        passes = "forward and backward" if self.backward else "forward"
        return f"{self.kernel}, {passes}, {self.rows:,} row{'' if self.rows == 1 else 's'}"

    @property
    def ours(self) -> Timing:
        return self.timings[0]

    @property
    def fastest_peer(self) -> Timing | None:
        return min(self.timings[1:], key=lambda timing: timing.seconds, default=None)

    @property
    def speed_up(self) -> float | None:
        """Over the fastest peer."""
        return self.fastest_peer.seconds / self.ours.seconds if self.fastest_peer else None

    @property
    def share_of_limit(self) -> float:
        return self.limit_seconds / self.ours.seconds

    def facts(self) -> dict[str, Any]:
        return asdict(self) | {
            "fastest_peer": self.fastest_peer.name if self.fastest_peer else None,
            "speed_up": self.speed_up,
            "share_of_limit": self.share_of_limit,
        }

    def __str__(self) -> str:
        def times(seconds: float) -> list[str]:
            return [f"{seconds * 1e3:,.3f}", f"{seconds / self.ours.seconds:,.2f}"]

        rows = [["", "ms", "Times ours", "Memory", "Difference"]]
        for timing in self.timings:
            difference = "" if timing is self.ours else f"{timing.difference:.0e}"
            rows.append([timing.name, *times(timing.seconds), _mib(timing.memory), difference])
        if self.bare_matmul_seconds:
            rows.append(["(our matmuls alone)", *times(self.bare_matmul_seconds)])
        notes = [printable(f"{name} is left out: {reason}") for name, reason in self.left_out.items()]
        return "\n".join([self.title, table(rows), *notes])


@dataclass(frozen=True)
class SpeedUps:
    name: str  # of the model or shape whose sizes these are
    sizes: Sizes
    dtype: str
    hardware: dict[str, Any]
    cases: list[CaseTimes]

    @property
    def heading(self) -> str:
        sizes = self.sizes
        parts = [f"hidden size {sizes.hidden_size:,}", f"vocabulary {sizes.vocabulary:,}"]
        if sizes.heads:
            parts.append(f"{sizes.heads} heads of {sizes.head_size} over {sizes.kv_heads} KV heads")
        return f"{', '.join(parts)}, {self.dtype}"

    def facts(self) -> dict[str, Any]:
        return asdict(self) | {"sizes": self.sizes._asdict(), "cases": [case.facts() for case in self.cases]}

    def __str__(self) -> str:
        """A line for each case."""
        rows = [["", "ms", "Memory", "Share of the limit", "Fastest peer", "Its memory", "Speed-up"]]
        for case in self.cases:
            ours = [f"{case.ours.seconds * 1e3:,.3f}", _mib(case.ours.memory), f"{case.share_of_limit:.0%}"]
            peer = case.fastest_peer
            theirs = [peer.name, _mib(peer.memory), f"{case.speed_up:.2f}"] if peer else ["none ran"]
            rows.append([case.title, *ours, *theirs])
        machine = ", ".join(f"{name} {value}" for name, value in self.hardware.items())
        return "\n".join([printable(f"{self.name}: {self.heading}"), printable(machine), "", table(rows)])

    def plot(self) -> "Figure":
        """Each peer's time as a multiple of ours, a line for each case."""
        height = 1.6 + 0.26 * len(self.cases)
        figure = import_extra("matplotlib.figure", "analysis").Figure(figsize=(9, height), layout="constrained")
        axes = figure.add_subplot()
        points: dict[str, list[tuple[float, int]]] = {}
        for line, case in enumerate(self.cases):
            for peer in case.timings[1:]:
                points.setdefault(peer.name, []).append((peer.seconds / case.ours.seconds, line))
        markers = "osD^vP*X<>"
        for number, (name, peer_points) in enumerate(points.items()):
            axes.scatter(*zip(*peer_points, strict=True), label=name, marker=markers[number % len(markers)], zorder=3)
        axes.axvline(1, color="black", linewidth=1, label="mmlu_fast")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.set_xlabel("Time, as a multiple of ours")
        axes.set_yticks(range(len(self.cases)), [case.title for case in self.cases])
        axes.set_ylim(len(self.cases) - 0.5, -0.5)
        axes.grid(color="#e8ebef")
        figure.suptitle(f"{self.hardware.get('gpu') or self.hardware['cpu']}\n{self.heading}", fontsize=10)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        return figure


def _mib(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"

"""The all_sum suite as a picture: time against size, with a panel per number of ranks."""

from pathlib import Path

from matplotlib.figure import Figure

from nuvec.cli.arguments import format_size
from scripts.bench.rounds import Result

# A label, a colour that the colour-blind can tell apart, and a line style.
_STYLES = {
    "native": ("nuvec, native engine", "#0072B2", "o-"),
    "stream": ("nuvec, stream engine", "#56B4E9", "o-"),
    "mlx": ("MLX ring", "#D55E00", "s-"),
    "gloo": ("gloo", "#E69F00", "^-"),
    "mpich": ("MPICH over TCP", "#009E73", "v-"),
    "floor": ("floor: bare C", "#555555", ".--"),
}


def draw(results: list[Result], directory: Path) -> None:
    rank_counts = sorted({result.ranks for result in results})
    sizes = sorted({result.case.size for result in results if result.case})
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(rank_counts), sharey=True, squeeze=False)[0]
    for ranks, panel in zip(rank_counts, panels, strict=True):
        for name, (label, colour, style) in _STYLES.items():
            if rows := [r for r in results if (r.contender, r.ranks) == (name, ranks)]:
                x = [row.case.size for row in rows if row.case]
                panel.loglog(x, [r.min_us for r in rows], style, color=colour, label=label)
                spread = [r.min_us for r in rows], [r.median_us for r in rows]
                panel.fill_between(x, *spread, color=colour, alpha=0.15, linewidth=0)
        panel.set_xticks(sizes, [format_size(size) for size in sizes])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.set_title(f"float32 all_sum, {ranks} ranks over loopback TCP")
    panels[0].set_ylabel("µs of the fastest call, shaded up to the median")
    panels[0].legend(frameon=False)
    for suffix in ("svg", "png"):
        figure.savefig(directory / f"all_sum.{suffix}", dpi=130)

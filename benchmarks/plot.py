"""Each ratio against its target, as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Results
from benchmarks.suites import Suite


def draw(suite: Suite, results: Results, file: Path) -> None:
    ratios = [ratio for ratio in reversed(suite.ratios) if results.met(ratio) is not None]
    figure = Figure(figsize=(8, 1 + 0.4 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, ratio in enumerate(ratios):
        value = results.ratio(ratio)
        reached = value / ratio.at_least if ratio.at_least else ratio.at_most / value
        bar = axes.barh(place, reached, color="tab:blue" if results.met(ratio) else "tab:orange")
        axes.bar_label(bar, [f"{value:.3g} for {ratio.at_least or ratio.at_most:g}"], padding=4)
    axes.set_yticks(range(len(ratios)), [ratio.title for ratio in ratios])
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.2)
    axes.set_xlabel("Measured ratio as a share of its target (1 is met)")
    figure.savefig(file, dpi=100, metadata={"Software": None} if file.suffix == ".png" else None)

"""Plots of tokens per second, saved beside the JSON."""

from matplotlib.figure import Figure

from benchmarks.report import Table, result_path


def plot_bars(benchmark: str, title: str, table: Table) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (name, column) in zip(figure.subplots(1, len(table)), table.items(), strict=True):
        axes.bar_label(axes.barh(list(column), list(column.values())), fmt="%.0f", padding=2)
        axes.set(title=name, xlabel="tokens/s")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    _save(figure, benchmark, title)


def plot_lines(benchmark: str, title: str, sweeps: dict[str, list[int]], table: Table) -> None:
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    panels = figure.subplots(2, len(sweeps) // 2).flat
    for axes, (name, sizes) in zip(panels, sweeps.items(), strict=True):
        for label, column in table.items():
            axes.plot(sizes, [column[f"{name} {size}"] for size in sizes], "o-", label=label)
        axes.set(xlabel=name, ylabel="tokens/s", xticks=sizes, ylim=(0, None))
    figure.axes[0].legend()
    _save(figure, benchmark, title)


def _save(figure: Figure, benchmark: str, title: str) -> None:
    figure.suptitle(title, fontsize=10)
    path = result_path(benchmark, ".png")
    figure.savefig(path, dpi=90)
    print(f"Plotted as {path}")

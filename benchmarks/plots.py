"""A plot of tokens per second, saved beside the JSON."""

from matplotlib.figure import Figure

from benchmarks.report import Table, result_path


def plot_bars(benchmark: str, title: str, table: Table) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (name, column) in zip(figure.subplots(1, len(table)), table.items(), strict=True):
        axes.bar_label(axes.barh(list(column), list(column.values())), fmt="%.0f", padding=2)
        axes.set(title=name, xlabel="tokens/s")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.suptitle(title, fontsize=10)
    path = result_path(benchmark, ".png")
    figure.savefig(path, dpi=90)
    print(f"Plotted as {path}")

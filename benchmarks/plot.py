"""The manual's plots."""

_STAGE_COLOURS = {
    "all stages": "#b8b8b8",
    "imports": "#4c78a8",
    "config": "#9ecae9",
    "device": "#79706e",
    "weights": "#54a24b",
    "caches": "#88d27a",
    "compilation": "#e45756",
    "warm_up": "#f58518",
    "server": "#b279a2",
    "request": "#d6a5c9",
}


def _pyplot():
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rfork"})
    return pyplot


def _save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"plot: {path}\n")


def plot_first_token(starts, model, path):
    """Each start maps its stages to their seconds."""
    figure, axes = _pyplot().subplots(figsize=(9, 3.8), layout="constrained")
    ends = [0] * len(starts)
    for stage, colour in _STAGE_COLOURS.items():
        seconds = [stages.get(stage, 0) for stages in starts.values()]
        bars = axes.barh(list(starts), seconds, left=ends, color=colour, label=stage.replace("_", "-"))
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    axes.bar_label(bars, [f"{end:.{int(end < 10)}f} s" for end in ends], padding=4)
    axes.set(
        title=model,
        xlabel="seconds to the first token, on two CPU cores",
        xlim=(0, max(ends) * 1.1),
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    _save(figure, path)


def plot_swarm(measured, simulated, path):
    """Each curve maps a number of replicas to its time, as a multiple of one replica's."""
    from matplotlib import ticker

    figure, (left, right) = _pyplot().subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for label, curve in measured.items():
        left.plot(curve.keys(), curve.values(), marker="o", label=label)
    left.set(title="Measured", ylabel="time, as a multiple of one replica's", xticks=[1, 2, 4, 8, 16])
    left.legend()
    right.plot(simulated.keys(), simulated.values(), marker="o")
    right.set_xscale("log", base=2)
    right.set(title="The real scheduler on a simulated network", xticks=list(simulated))
    right.xaxis.set_major_formatter(ticker.ScalarFormatter())
    for axes in (left, right):
        axes.set(xlabel="replicas of one seed", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.3)
    _save(figure, path)

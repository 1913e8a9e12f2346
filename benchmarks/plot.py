"""The swarm's plot."""


def plot_swarm(measured, simulated, path):
    """Each curve maps a number of replicas to its time, as a multiple of one replica's."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rfork"})
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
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
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"plot: {path}\n")

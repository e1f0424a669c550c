"""Where 1,000 sampled heads become cheaper than the exact kernel, as the keys grow in number."""

KEYS = (2, 4, 8, 16, 32, 64, 128, 256)
SHAPES = ((512, 16), (2048, 16), (512, 64))  # (n, d)
_MOST_KEYS_IN_ALL = 2**17


def measure(bench):
    """For each shape, the exact kernel's time over that of the heads, by the number of keys."""
    ratios = {shape: {} for shape in SHAPES}
    for (n, d), by_keys in ratios.items():
        for n_keys in KEYS[: 2 if bench.shrink > 1 else None]:
            if n * n_keys <= _MOST_KEYS_IN_ALL:
                exact, sampled = bench.against_heads(bench.tokens(n, n_keys, d))
                by_keys[n_keys] = exact / sampled
    return ratios


def table(ratios):
    yield f"| Exact over sampled, by keys | {' | '.join(map(str, KEYS))} |"
    yield "| --- " * (1 + len(KEYS)) + "|"
    for (n, d), by_keys in ratios.items():
        cells = [f"{by_keys[n_keys]:.2g}" if n_keys in by_keys else "" for n_keys in KEYS]
        yield f"| n = {n:,}, d = {d} | {' | '.join(cells)} |"


def plot(ratios, path):
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
    for ((n, d), by_keys), marker in zip(ratios.items(), "os^", strict=True):
        ax.loglog([*by_keys], [*by_keys.values()], marker=marker, label=f"n = {n:,}, d = {d}")
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set(xlabel="Keys in a sequence", ylabel="Time of exact over that of 1,000 heads")
    ax.set_xticks(KEYS, map(str, KEYS))
    ax.minorticks_off()
    ax.legend(frameon=False)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)

"""A picture of the blend over the steps."""

import itertools
from pathlib import Path

from jaxlm_data.config.run import Pipeline
from jaxlm_data.errors import optional
from jaxlm_data.inspect.report import ramps_of
from jaxlm_data.io.atomic import atomic
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.terminal import inert

_NAMED = 12  # sources in the legend
_PARTS = 100


def _between(start: int, stop: int, parts: int) -> set[int]:
    return {start + (stop - start) * i // parts for i in range(parts + 1)}


def plot(train: Pipeline, path: str) -> None:
    figure = optional("matplotlib.figure", "plot", "--plot").Figure((8, 3.6), layout="constrained")
    schedule, ramps = train.schedule, ramps_of(train.schedule)
    last = max(1000, 2 * max(ramps.values())) if len(schedule) == ENDLESS else max(len(schedule), 1)
    ramps = {start: end for start, end in ramps.items() if start < last}
    steps = {*ramps, *_between(0, last, _PARTS)}
    for start, end in ramps.items():
        steps |= _between(start, end, _PARTS // 2)
    edges = sorted(steps)
    counts = [
        schedule.leaf_rows(start, stop, exact=False, leaves=train.leaves)
        for start, stop in itertools.pairwise(edges)
    ]
    shares = [[c[name] / sum(c.values()) for c in [*counts, counts[-1]]] for name in counts[0]]
    axes = figure.subplots()
    areas = axes.stackplot(edges, shares, step="post")
    for start, end in ramps.items():
        if end > start:
            axes.vlines([start, end], 0, 1, colors="black", linestyles="dotted", linewidths=0.8)
            axes.text((start + end) / 2, 1.01, "ramp", ha="center", va="bottom", size="small")
    axes.set(xlabel="step", ylabel="share of rows", xlim=(0, last), ylim=(0, 1))
    labels = [inert(name).replace("$", r"\$") for name in counts[0]]
    figure.legend(areas[:_NAMED], labels[:_NAMED], loc="outside right upper", frameon=False)
    with atomic(Path(path)) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120)

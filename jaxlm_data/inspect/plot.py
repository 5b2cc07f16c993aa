"""A picture of the blend over the steps."""

import itertools
from pathlib import Path
from typing import Any

from jaxlm_data.config import Config
from jaxlm_data.errors import optional
from jaxlm_data.inspect.report import delivered
from jaxlm_data.io.atomic import atomic
from jaxlm_data.terminal import inert

_NAMED = 12  # sources in the legend


def plot(config: Config, report: dict[str, Any], path: str) -> None:
    figure = optional("matplotlib.figure", "plot", "--plot").Figure((8, 3.6), layout="constrained")
    starts = [stage["start"] for stage in report["stages"]]
    last = report["steps"] or max(1000, 2 * starts[-1])
    edges = sorted({*starts, *(last * i // 100 for i in range(101))})
    counts = [delivered(config.train_pipeline, a, b) for a, b in itertools.pairwise(edges)]
    shares = [[c[name] / sum(c.values()) for c in [*counts, counts[-1]]] for name in counts[0]]
    axes = figure.subplots()
    areas = axes.stackplot(edges, shares, step="post")
    axes.set(xlabel="step", ylabel="share of rows", xlim=(0, last), ylim=(0, 1))
    labels = [inert(name).replace("$", r"\$") for name in counts[0]]
    figure.legend(areas[:_NAMED], labels[:_NAMED], loc="outside right upper", frameon=False)
    with atomic(Path(path)) as temporary:
        figure.savefig(temporary, format=Path(path).suffix[1:] or "png", dpi=120)

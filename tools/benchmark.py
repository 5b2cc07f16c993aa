"""Measures jaxlm_data beside its peers, in one run, and prints a Markdown table.

python tools/benchmark.py [CASE ...] [--chart docs/reference/speed.png]

Run it on an idle machine, with TMPDIR on a real disk with 8 GB free.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # for the tests' peers and web server

from benchmarks import (  # noqa: F401  (they list their cases)
    documents,
    objectives,
    other_formats,
    planning,
    reading,
    scale,
    starting,
    steering,
    takeover,
    views,
    writing,
)
from benchmarks.common import CASES, RESULTS


def chart(path):
    from matplotlib.figure import Figure

    rates = dict(sorted(RESULTS["chart"].items(), key=lambda item: item[1]))
    figure = Figure((7.5, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if name.startswith("jaxlm") else "#9aa4af" for name in rates]
    bars = axes.barh(list(rates), [rate / 1e6 for rate in rates.values()], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlabel="million tokens a second, in batches of 256 x 2048")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def run(name, chart_path):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXLM_DATA_CACHE"] = f"{scratch}/cache"
        CASES[name](Path(scratch))
    if chart_path and RESULTS:
        chart(chart_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--chart", help="draws the warm case into this file")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    print("| Case | jaxlm_data | Peer | Result |\n|---|---|---|---|")
    sys.stdout.flush()
    for name in args.cases or CASES:  # each in a process of its own, so that none slows another
        process = multiprocessing.get_context("spawn").Process(target=run, args=(name, args.chart))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The case {name} failed.")


if __name__ == "__main__":
    main()

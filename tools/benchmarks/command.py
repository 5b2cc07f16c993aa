"""Measures jaxlm_data beside its peers, and prints the table of docs/reference/performance.md.

A case is a function that takes a `Bench`, and yields `Figure`s. Each has a process of its own.
"""

import argparse
import importlib.util
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import jaxlm_data as jd

from . import buckets, formats, loading, rows, starting, text, tuning
from .harness import LENGTH, Bench

HEADER = "| Case | What is measured | jaxlm_data | Beside | Ratio |\n|---|---|---|---|---|"
CHARTED = "loaders"
CASES = {
    case.__name__: case
    for case in (
        *(loading.loaders, loading.pod, loading.devices, loading.one_thread, loading.mixtures),
        *(loading.windows, loading.checksums, loading.many_files),
        *(starting.start_up, starting.opening, starting.growth),
        *(rows.stages, rows.packing, rows.other_rows, rows.documents, rows.phases),
        *(formats.gzip_hdf5, formats.array_record, formats.tables),
        *(buckets.remote, buckets.request_cost, buckets.remote_opening),
        *(text.prepare, tuning.length_buckets),
    )
}


def lacking(name):
    """Returns why a case cannot run here, or an empty string."""
    if name == "loaders" and not importlib.util.find_spec("litdata"):
        return "The case 'loaders' needs litdata, which `make benchmark` installs."
    return ""


def draw_chart(figures, path):
    """Draws a panel for each name among the figures, with a bar for us and one for each peer."""
    import matplotlib.figure

    panels = {}
    for figure in figures:
        panels.setdefault(figure.name, {"jaxlm_data": figure.value})[figure.peer] = (
            figure.peer_value
        )
    chart = matplotlib.figure.Figure((9, 3), layout="constrained")
    for axes, (title, rates) in zip(
        chart.subplots(1, len(panels), sharex=True, sharey=True), panels.items(), strict=True
    ):
        colours = ["#1f6feb"] + ["#9aa4af"] * (len(rates) - 1)
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(title)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    chart.supxlabel(f"million tokens a second, in shuffled rows of {LENGTH:,}", size="medium")
    chart.savefig(path, dpi=130)


def run_case(name, scale, chart):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXLM_DATA_CACHE"] = f"{folder}/cache"
        figures = list(CASES[name](Bench(Path(folder), scale)))
    print(*(figure.format(name) for figure in figures), sep="\n", flush=True)
    if chart and name == CHARTED:
        draw_chart(figures, chart)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the cases, for a quick try")
    parser.add_argument("--chart", metavar="FILE", help=f"draws the case `{CHARTED}` there")
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if options.chart and (CHARTED not in names or lacking(CHARTED)):
        parser.error(f"--chart needs the case {CHARTED!r}. {lacking(CHARTED)}")
    print(f"Measuring {Path(jd.__file__).parent}", file=sys.stderr)
    print(HEADER, flush=True)
    for name in names:
        if reason := lacking(name):
            print(f"Skipped: {reason}", file=sys.stderr)
            continue
        process = multiprocessing.get_context("spawn").Process(
            target=run_case, args=(name, options.scale, options.chart)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The case {name} failed.")

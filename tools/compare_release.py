"""Runs the same random pipelines under a release and under this interpreter, and compares them.

python tools/compare_release.py REVISION [--pipelines 3000] [--seed 0] [--python PATH] [--only N]

Run it in the development environment. It exits with 1 if anything differs.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # for the tests' writers and web server

from comparison import corpora, samples, texts
from comparison.report import Report
from comparison.sides import Side, install

from tests.servers import serve


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("revision", help="the release, as git names it")
    parser.add_argument("--pipelines", type=int, default=3000, help="how many to compare")
    parser.add_argument("--seed", type=int, default=0, help="decides the files and the pipelines")
    parser.add_argument("--python", help="an interpreter that has the release installed already")
    parser.add_argument("--only", type=int, metavar="N", help="compares only pipeline N")
    args = parser.parse_args()
    if args.pipelines < 1:
        parser.error("--pipelines must be at least 1")
    if args.python and not Path(args.python).is_file():
        parser.error(f"there is no interpreter at {args.python}")
    return args


def print_origins(revision, release, tree):
    origins = release.origin(), tree.origin()
    print(f"Release {revision}: {origins[0]}")
    print(f"Working tree: {origins[1]}")
    if origins[0] == origins[1]:
        print("Both sides import the same files, so this run checks only the tool itself.")
    sys.stdout.flush()


def write_inputs(folder, url, seed, release):
    """Writes every input once, and returns the path of their catalog."""
    catalog = {
        "seed": seed,
        "folder": str(folder),
        "url": url,
        "corpora": corpora.write_all(folder / "corpora", seed),
        "samples": samples.write_all(folder / "samples", seed),
        "texts": texts.write_all(folder / "texts", seed),
    }
    # The release writes our own formats, since its files are the ones that users hold.
    catalog = release.require("add_own_formats", catalog=catalog)
    path = folder / "catalog.json"
    path.write_text(json.dumps(catalog))
    return str(path)


def compare(release, tree, catalog, numbers):
    """The release runs ahead, so that its states are at hand for the tree to check."""
    report = Report()

    def run_release(number):
        return release.ask("run", catalog=catalog, number=number, states=None)

    pool = ThreadPoolExecutor(1)
    try:
        for number, old in zip(numbers, pool.map(run_release, numbers), strict=True):
            new = tree.ask("run", catalog=catalog, number=number, states=old.get("states", {}))
            report.add(number, old, new)
    finally:
        pool.shutdown(cancel_futures=True)
    return report


def main():
    args = arguments()
    numbers = range(args.pipelines) if args.only is None else [args.only]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        python = args.python or install(args.revision, scratch / "install")
        release = stack.enter_context(contextlib.closing(Side(python, scratch / "release")))
        tree = stack.enter_context(contextlib.closing(Side(sys.executable, scratch / "tree")))
        print_origins(args.revision, release, tree)
        server = stack.enter_context(serve(scratch / "inputs"))
        catalog = write_inputs(scratch / "inputs", server.url, args.seed, release)
        report = compare(release, tree, catalog, numbers)
    report.print_summary()
    return 0 if report.passed() else 1


if __name__ == "__main__":
    sys.exit(main())

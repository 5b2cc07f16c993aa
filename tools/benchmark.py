"""Runs the benchmarks, which are in the folder beside this file.

    python tools/benchmark.py [CASE ...] [--scale 0.1] [--chart docs/reference/speed.png]

Each case backs a claim in the manual, or guards a fast path. The cases use only documented names,
so they can measure any version: put that version's checkout on PYTHONPATH. Two runs print the same
lines in the same units. Use an idle machine, with TMPDIR on a real disk.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # the peers' workers import this file, and need none of the cases
    # For the tests' file writers and servers. It goes last, so that PYTHONPATH picks the package.
    sys.path.append(str(Path(__file__).resolve().parent.parent))

    from benchmarks.command import main

    main()

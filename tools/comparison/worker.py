"""Runs under one side's interpreter. It answers each line of JSON with another."""

import faulthandler
import functools
import json
import os
import platform
import random
import shutil
import sys
import traceback
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))  # `tools`, which holds no jaxlm_data

import jaxlm_data as jd
from comparison import configs, jobs, pipelines, reading, schedules
from comparison.own_formats import add_own_formats
from comparison.record import Record
from comparison.sources import Sources

PATIENCE = 600  # seconds for one answer, after which the worker counts as hung
JOBS = [
    (0.05, jobs.write_corpus),
    (0.05, jobs.write_rows),
    (0.07, jobs.prepare),
    (0.06, jobs.inspect),
    (0.08, configs.review),
]


def origin():
    return {"package": str(Path(jd.__file__).parent), "python": platform.python_version()}


@functools.cache
def load(path):
    return json.loads(Path(path).read_text())


def run(catalog, number, states):
    """Returns a pipeline's record. `states` are the release's, or None if this is the release."""
    catalog, record = load(catalog), Record()

    def sources_for(part):
        """Each part has its own generator, so that a difference in one spreads to no other."""
        return Sources(random.Random(f"{catalog['seed']} {number} {part}"), catalog, record)

    sources = sources_for("pipeline")
    rows = record.attempt("fact: rows", pipelines.random_rows, sources)
    if rows is not None:
        record.description = repr(rows)
        reading.read_rows(sources.rng, record, rows)
        batches = record.attempt("fact: batches", schedules.random_batches, sources.rng, rows)
        if batches is not None:
            record.description = repr(batches)
            reading.read_batches(sources.rng, record, batches, states)
    for share, job in JOBS:
        sources = sources_for(job.__name__)
        if sources.rng.random() < share:
            folder = Path.cwd() / "out" / f"{number}-{job.__name__}"
            record.attempt(f"fact: {job.__name__}", job, sources, folder)
            shutil.rmtree(folder, ignore_errors=True)
    return record.finished()


def answer(line):
    task, arguments = json.loads(line)
    tasks = {"origin": origin, "add_own_formats": add_own_formats, "run": run}
    try:
        return tasks[task](**arguments)
    except Exception:
        return {"failure": traceback.format_exc()}


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not get among the answers
    warnings.simplefilter("ignore")
    faulthandler.enable()
    for line in sys.stdin:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        print(json.dumps(answer(line)), file=answers, flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()

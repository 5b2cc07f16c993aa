"""Runs the programs of a release's record, and says what each of them gave.

A program is a few lines of Python that end by naming its `batches`, and perhaps its `reweights`.
The record holds the program's text, so the tool that drew it may change freely. But the data and
the names here are part of every record: add to them, and never change one.
"""

import gzip
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxlm_data as jd
from tests.helpers import h5, megatron

HOME = Path(__file__).parent
STEPS = 10  # of each run, the first and the last so many are read


def made_up(seed, count, longest):
    """Returns documents of ids from 3 to 255, by arithmetic that no library can change."""
    lengths = [2 + (seed + 7 * i * i + 3 * i) % 101 % (longest - 1) for i in range(count)]
    return [
        [3 + (seed * 31 + i * 17 + j * j) % 253 for j in range(n)] for i, n in enumerate(lengths)
    ]


def lay_out(release, folder):
    """Puts the folders that a release wrote, and some files of other tools, in a folder."""
    shutil.copytree(HOME / release / "folders", folder, dirs_exist_ok=True)
    lay_out_others(folder)


def lay_out_others(folder):
    ended = np.array([i for document in made_up(1, 150, 40) for i in (*document, 0)], "<u2")
    np.save(folder / "ended.npy", ended)
    places = np.arange(150_000)  # more than a fingerprint samples
    np.save(folder / "long.npy", (places * places % 9973 % 61).astype("u1"))
    h5(folder / "chunked.h5", ended[::-1].astype(">i4"), chunks=(500,), compression="gzip")
    np.array([i for each in made_up(2, 90, 30) for i in (1, *each)], "<u2").tofile(
        folder / "begun.bin"
    )
    for seed, name in enumerate(["books", "wiki"], 3):
        megatron(folder / name, [[each[:3], each[3:] or [2]] for each in made_up(seed, 80, 50)])
    pq.write_table(pa.table({"input_ids": made_up(5, 70, 25)}), folder / "table.parquet")
    (folder / "numbers.txt").write_text("3\n17\n18\n40\n5\n")


class Heads(jd.SpanRows):
    def __len__(self):
        return self.corpus.num_documents

    def spans(self, indices, epochs):
        start, stop = self.corpus.document_bounds(indices)
        return jd.Spans(start, np.minimum(stop, start + self.length + self.shift))


class Rotated(jd.IndexRows):
    def to_parent(self, indices, epochs):
        return (indices + 3 * epochs + 1) % len(self), epochs


class Thinned(jd.Transform):
    """Leaves a random half of each mask."""

    def apply(self, rows, keys):
        for name in [name for name in rows if name.endswith("mask")]:
            draws = jd.random_floats(keys[:, None], np.arange(rows[name].shape[1]))
            rows[name] = rows[name] * (draws < 0.5)
        return rows


def noised(rows, keys):
    return rows | {"tokens": rows["tokens"] + jd.random_integers(keys, 5)[:, None]}


def load(text):
    Path("run.yaml").write_text(text)
    return jd.load_config("run.yaml")


def run(program):
    """Runs a program in a folder that is laid out. Returns its batches and its reweights."""
    names = {each.__name__: each for each in (made_up, Heads, Rotated, Thinned, noised, load)}
    names |= {"jd": jd, "reweights": {}}
    exec(program, names)
    return names["batches"], names["reweights"]


def reweighted(batches, reweights):
    for step, weights in reweights.items():
        with iter(jd.Loader(batches, start=step, prefetch=0)) as iterator:
            iterator.reweight(weights)
            batches = iterator.batches
    return batches


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def steps_of(batches):
    return range(batches.schedule.start, len(batches))


def batches_digest(batches):
    steps = sorted({*steps_of(batches)[:STEPS], *steps_of(batches)[-STEPS:]})
    columns = [sorted(batches[step].items()) for step in steps]
    return digest([[(name, v.dtype.name, v.tolist()) for name, v in each] for each in columns])


def observed(batches):
    """Returns digests of what a run reads, and of what it says of that."""
    every = steps_of(batches)
    steps = every[0], every[len(every) // 2], every[-1]
    traces = [batches.trace(step, row) for step in steps for row in (0, -1)]
    told = [
        [t.source, t.epoch, t.padding, t.documents, [(Path(p).name, a, b) for p, a, b in t.spans]]
        for t in traces
    ]
    located = [
        batches.locate(t.source, document=t.documents[0], steps=range(max(step - 99, 0), step + 99))
        for step, t in zip(steps, traces[::2], strict=True)
        if t.documents
    ]
    return {
        "steps": len(batches),
        "batches": batches_digest(batches),
        "traces": digest(told),
        "located": digest(located),
    }


def read_record(release):
    with gzip.open(HOME / release / "record.jsonl.gz", "rt") as lines:
        return list(map(json.loads, lines))

"""Runs whose rows a release got wrong: each is refused, and its remedy gives the old rows back.

`corrected.json` holds what the release gave. To add a case, run this file as a script with that
release first on PYTHONPATH. It keeps the cases that are stored already.
"""

import contextlib
import gzip
import json
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.releases import programs

RELEASE = "25369c0"
STORED = programs.HOME / RELEASE / "corrected.json"


def lay_out(folder):
    programs.lay_out(RELEASE, folder)
    ids = programs.made_up(1, 40, 12)
    tables = {
        "labelled": {"input_ids": ids, "labels": [[-100, *each[1:]] for each in ids]},
        "padded": {
            "input_ids": [[*each, 0, 0] for each in ids],
            "attention_mask": [[1] * len(each) + [0, 0] for each in ids],
        },
        "packs": {
            "input_ids": [each * 2 for each in ids],
            "seq_lengths": [[len(each)] * 2 for each in ids],
        },
    }
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    (folder / "olmo").mkdir()
    np.array([[7, 8, 0, 9, 10, 0]] * 40, "<u2").tofile(folder / "olmo/part-0.npy")
    with gzip.open(folder / "olmo/part-0.csv.gz", "wt") as file:
        file.writelines(f"{6 * i},{6 * i + 6}\n" for i in range(40))
    np.save(folder / "wrapped.npy", [i for each in ids for i in (1, *each, 1)])
    (folder / "lines.txt").write_text("".join(f"Line {i}.\n" for i in range(40)))


def packed(corpus):
    return f"batches = jd.Batches(jd.Packed({corpus}, 24, long='fold').shuffle(0), 2)"


def config(source, top=""):
    text = f"length: 8\nbatch_size: 2\nsteps: 30\nsources: {{{source}}}\n{top}"
    return f"batches = load({text!r}).train"


TWO = "a: {path: pages, weight: 1}, b: {path: books, weight: 1}"
IGNORE = r"(ignore=\[.*?\])", "", r", \1"
# Each program has a %s. With it go the words of the refusal, what stood there in the release, and
# what they say to write, in which \1 is the first group of those words.
CASES = {
    "labels": (packed("jd.Corpus('labelled.parquet'%s)"), *IGNORE),
    "padding": (packed("jd.Corpus('padded.parquet'%s)"), *IGNORE),
    "packs": (packed("jd.Corpus('packs.parquet'%s)"), *IGNORE),
    "olmo": (packed("jd.Corpus('olmo', dtype='uint16', eos_id=0%s)"), *IGNORE),
    "one id at both ends": (
        packed("jd.Corpus('wrapped.npy', eos_id=1%s)"),
        "leave out bos_id",
        ", bos_id=1",
        "",
    ),
    "a text file": (
        "jd.prepare('lines.txt', 'lines', 'bytes', overwrite=True%s)\n"
        + packed("jd.Corpus('lines')"),
        '(documents="line")',
        "",
        r", \1",
    ),
    "an empty record": (
        "texts = [text for text in ['ab', '', 'cd', 'ef'] * 9%s]\n"
        "batches = jd.Batches(jd.Examples(jd.tokenize(texts, 'bytes'), 4), 2)",
        "leave out empty and bad records",
        "",
        " if text",
    ),
    "a stage in a skip": (
        config(TWO, "skip: [[3, 8]]\n%s: {b: 1}}"),
        r"`(stages_by_row: {\d+): …}`",
        "stages: {5",
        r"\1",
    ),
    "windows of chats": (config("a: {path: chats%s}"), "(rows: windows)", "", r", \1"),
    "a seed without effect": (
        config("a: {sources: {b: {path: pages}}%s}"),
        "leave it out",
        ", seed: 5",
        "",
    ),
    "too little for UniMax": (
        config("a: {path: pages, subset: 0-0.03}, b: {path: books, subset: 0-0.1}", "weights: %s"),
        "temperature 1",
        "{unimax: 1}",
        "{temperature: 1}",
    ),
    "a cut example": (
        "part = jd.Corpus('chats').subset('0-0.5')\n%s\n"
        "batches = jd.Batches(jd.Examples(part, 24), 2)",
        r"jd.write\(part, folder\)",
        "",
        "jd.write(part, 'part')\npart = jd.Corpus('part')",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    lay_out(folder := tmp_path_factory.mktemp("corrected"))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_refused_and_the_remedy_gives_its_rows_back(name, folder):
    program, words, then, remedy = CASES[name]
    stored = json.loads(STORED.read_text())[name]
    with contextlib.chdir(folder):
        with pytest.raises(ValueError, match=words) as refusal:
            programs.run(program % then)[0].check(stored["state"])
        batches, _ = programs.run(program % re.search(words, str(refusal.value)).expand(remedy))
    assert batches.check(stored["state"]) == stored["state"]["step"]
    assert programs.batches_digest(batches) == stored["batches"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        lay_out(Path(home))
        for name in [name for name in CASES if name not in stored]:
            batches, _ = programs.run(CASES[name][0] % CASES[name][2])
            state = batches.state(len(batches) // 2)
            stored[name] = {"batches": programs.batches_digest(batches), "state": state}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in stored.items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

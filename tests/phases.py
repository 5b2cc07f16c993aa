"""A lab's folders and configs, for the tests of phases from end to end. Each id is a place."""

import json
import random
import shutil
from pathlib import Path

import numpy as np

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import documents

IDS = 10_000  # that each folder has to itself


def made_up(number, count, longest=30):
    rng = random.Random(number)
    lengths = [rng.randint(1, longest) for _ in range(count)]
    return [each.tolist() for each in documents(lengths, number * IDS + 1)]


DOCUMENTS = {
    "web": made_up(0, 60),
    "web-2": made_up(1, 20),
    "code": made_up(2, 40),
    "old_news": made_up(3, 30),
    "chats": made_up(4, 30, longest=45),
    "held": made_up(5, 10),
}


def write_folders(root):
    """Writes DOCUMENTS to data/, in shards of 250 tokens. A chat's first half is its prompt."""
    for name, docs in DOCUMENTS.items():
        masks = [np.arange(len(each)) >= len(each) // 2 for each in docs]
        corpus = jd.Corpus.from_documents(docs, loss_mask=masks if name == "chats" else None)
        jd.write(corpus, root / "data" / name, "hdf5", shard_size=500 / 2**20)


def targets_in(docs):
    """What one epoch scores, in rows that have segments."""
    return [token for each in docs for token in each[1:]]


def scored(batches, steps=None, of=None):
    """In the order of the rows. `of` keeps only the ids of those folders."""
    batches = batches if steps is None else [batches[step] for step in steps]
    found = [token for batch in batches for token in batch["targets"][batch["mask"] != 0].tolist()]
    numbers = {list(DOCUMENTS).index(name) for name in of or DOCUMENTS}
    return [token for token in found if token // IDS in numbers]


def assert_epochs(got, epoch, before=()):
    """`got` must be what `before` has left of an epoch, and then at least one whole epoch more."""
    rest = sorted({*epoch} - {*before})
    assert sorted(got[: len(rest)]) == rest
    assert sorted(got[len(rest) :][: len(epoch)]) == sorted(epoch)


def load(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return jd.load_config(path)


def save_state(state, path="state.json"):
    Path(path).write_text(json.dumps(state))
    return state


RUN = """\
length: 8
batch_size: 4
steps: 200
sources:
  web: {path: data/web, weight: 0.5}
  code: {path: data/code, rows: packed, weight: 0.3}
  old_news: {path: data/old_news, weight: 0.2}
"""
LONG = """\
extends: run.yaml
after: seen-12
length: 32
sources:
  web: {path: [data/web, data/web-2], lost: [%s]}
  code: {documents: {drop: duplicates.txt}}
  old_news: null                  # retired, so its files may go
  chats: {path: data/chats, rows: packed, long: drop, weight: 0.1}
"""
DUPLICATES = [3, 4, 17, 30]


class Lab:
    """The working directory, with the folders, and RUN as run.yaml."""

    def __init__(self, capsys):
        self.capsys = capsys
        Path("run.yaml").write_text(RUN)

    def cli(self, line, status=0):
        """Returns what a command prints."""
        code, text = main(line.split()), "".join(self.capsys.readouterr())
        assert code == status, text
        return text

    def stop(self, config, step, out=None):
        """Saves a config's state and its Seen at a step, and returns its batches."""
        batches = jd.load_config(config).train
        save_state(batches.state(step))
        self.cli(f"seen {config} --state state.json --out {out or f'seen-{step}'}")
        return batches

    def lose(self, folder, number):
        """Deletes a shard, and returns its name and its ids."""
        path = sorted(Path("data", folder).glob("*.h5"))[number]
        listed = json.loads(Path("data", folder, "manifest.json").read_text())["shards"]
        start = DOCUMENTS[folder][0][0] + sum(shard["tokens"] for shard in listed[:number])
        path.unlink()
        return path.name, range(start, start + listed[number]["tokens"])

    def change_everything(self):
        """Goes from RUN to LONG. Returns the first 12 batches, and the ids that are lost."""
        first = jd.load_config("run.yaml").train
        batches = [first[step] for step in range(12)]
        save_state(first.state(12))
        name, lost = self.lose("web", 1)
        self.cli("seen run.yaml --state state.json --out seen-12")
        shutil.rmtree("data/old_news")
        Path("duplicates.txt").write_text("\n".join(map(str, DUPLICATES)))
        Path("long.yaml").write_text(LONG % name)
        return batches, lost


def epochs_of_long(lost):
    """What an epoch of each source of LONG scores."""
    chats = [each for each in DOCUMENTS["chats"] if len(each) <= 33]
    return {
        "web": [t for t in targets_in(DOCUMENTS["web"] + DOCUMENTS["web-2"]) if t not in lost],
        "code": targets_in(d for i, d in enumerate(DOCUMENTS["code"]) if i not in DUPLICATES),
        "chats": [token for each in chats for token in each[max(len(each) // 2, 1) :]],
    }

"""Damages every kind of entry in the cache, and reads it through the public API."""

import errno
import gc
import json
import os
import shutil
import weakref

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data import cache, core, lazy_table
from jaxlm_data.jobs.write import _find_dtype
from jaxlm_data.text.tokenizers.hub import _keep_names
from tests.helpers import assert_same, everything, flip, megatron
from tests.table_writers import arrow, write

pytestmark = pytest.mark.filterwarnings("ignore:.*was damaged")

TRIALS = int(os.environ.get("JAXLM_DATA_FUZZ_ROUNDS", 2000)) // 2000  # for each file


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    documents = [rng.integers(1, 99, size).tolist() for size in rng.integers(2, 14, 600)]
    np.save(folder / "a.npy", np.concatenate([[*each, 0] for each in documents]))
    megatron(folder / "m", [[each] for each in documents])
    write(folder, "a.tfrecord", input_ids=documents)
    padded = np.array([(each + [0] * 8)[:8] for each in documents])
    labels = np.where(rng.random(padded.shape) < 0.3, -100, padded)
    columns = {"input_ids": padded, "labels": labels, "attention_mask": 1 * (padded > 0)}
    write(folder, "a.arrow", **{name: values.tolist() for name, values in columns.items()})
    arrow(folder / "cut.arrow", input_ids=padded.tolist(), position_ids=[[0, 1, 2, 3] * 2] * 600)
    with pytest.MonkeyPatch.context() as patch:  # to store labels that only repeat the ids
        patch.setattr("jaxlm_data.corpus.labels.repeat_tokens", lambda stretches: False)
        jd.write(jd.Corpus.from_documents(padded, labels=labels), folder / "labelled", workers=1)
    with open(folder / "rows.jsonl", "w") as file:
        for ids, targets in zip(padded[:200].tolist(), labels.tolist(), strict=False):
            print(json.dumps({"tokens": ids, "targets": targets}), file=file)
    records = [{"text": "ab" * (i % 7), "id": f"record {i}", "score": i} for i in range(600)]
    jd.prepare(records, folder / "ours", "bytes", keep=["id", "score"], workers=1)
    return folder


def read(rows):
    """Returns all the rows, and a state."""
    batches = jd.Batches(rows.shuffle(0), len(rows))
    return {name: values.tolist() for name, values in batches[0].items()}, batches.state(1)


def windows(data):
    corpus = jd.Corpus(data / "a.npy", eos_id=0, bos_id=0)
    rows = read(jd.Windows(corpus, 300, segments=True))
    return rows, corpus.differs_from_marked_documents(), _find_dtype(corpus)


def views(data):
    view = jd.Corpus(data / "a.npy", eos_id=0).drop([5, 90]).shuffle(1).split(9, 1)[0]
    batches = jd.Batches(jd.Windows(view, 16, segments=True), 4)
    return read(batches.rows), batches.locate(document=[3, 300, 590]), batches.trace(9, 1)


def parts(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm_data.corpus.document_hashes._LARGE", 1)
        corpus = jd.Corpus(data / "ours")
        return [part.document_ids.tolist() for part in corpus.split(1, 1, by="content")]


def packed(data):
    rows = jd.Packed(jd.Corpus(data / "a.npy", eos_id=0), 8)
    return read(rows), rows.stats, jd.Batches(rows, 1).locate(document=400)


def examples(data):
    corpus = jd.Corpus(data / "ours")
    rows = jd.Examples(corpus, 6, long="drop")
    found = jd.Batches(rows, 1).locate(document=[400, 401])
    return read(rows), rows.stats, found, [corpus.metadata(n).tolist() for n in ("id", "score")]


def labelled_examples(data):
    corpus = jd.Corpus(data / "ours")
    rows = jd.Examples(corpus, 6, long="truncate", suffix=[256], columns=["score"])
    cut = jd.Examples(jd.Corpus(data / "a.arrow"), 2, long="truncate")
    return read(rows), cut.stats, corpus.metadata_of([5, -1, 599])["id"].tolist()


def records(data):
    return read(jd.Windows(jd.Corpus(data / "a.tfrecord"), 16, segments=True))


def masked(data):
    corpus = jd.Corpus(data / "a.arrow")
    return read(jd.Packed(corpus, 16)), read(jd.Examples(corpus.split(1, 1)[1], 8))


def labels(data):
    return read(jd.Windows(jd.Corpus(data / "labelled"), 16))


def samples(data):
    return read(jd.Samples(data / "rows.jsonl"))


def other_orders(data):
    rows, _, _ = jd.from_megatron(str(data / "m"), 8, samples=(900, 0, 0), split="100,0,0")
    batches = jd.Batches(rows, 4)
    found = batches.locate(document=range(0, 600, 8))  # enough to want the inverse tables
    return read(rows), found


def blends(data):
    sides = [jd.Windows(jd.Corpus.from_documents([range(n)]), 1) for n in (900, 1300)]
    mixed = jd.from_cerebras(sides, [1, 1], interleave=True)
    greedy = jd.Mixture(sides, [1, 2], order="greedy", size=400_000)
    some = greedy.take(range(0, 400_000, 3001))["tokens"].tolist()
    seen = jd.Batches(mixed, 2).tokens_seen(300), jd.Batches(greedy, 2).tokens_seen(150_000)
    return read(mixed), some, seen, jd.Batches(greedy, 2).locate("0", tokens=(5, 6))


def phases(data):
    view = jd.Corpus(data / "a.npy", eos_id=0).drop([5, 90])
    seen = jd.Batches(jd.Windows(view, 4).shuffle(0), 4).seen(100)
    kinds = jd.Windows(view, 16), jd.Windows(view, 16, segments=True)
    later = [jd.Batches(kind, 256, after=seen) for kind in kinds]
    return [
        (each[100]["mask"].tolist(), each.state(101), each.locate(document=9)) for each in later
    ]


def unread_views(data):
    corpus = jd.Corpus(data / "a.npy", eos_id=0)
    rest = jd.Batches(jd.Windows(corpus, 4).shuffle(0), 4).seen(100).unread(corpus)
    return read(jd.Windows(rest.shuffle(0).subset("0.1-1"), 16))


def sides(data):
    a, b = jd.Corpus(data / "a.npy", eos_id=0), jd.Corpus(data / "ours")
    a, b = (each.select(np.arange(600) % 7 > 0) for each in (a, b))
    zipped = jd.Zip(a=jd.Examples(a, 12, long="drop"), b=jd.Examples(b, 10, long="drop"))
    grouped = zipped.shuffle(0, group=4)
    found = jd.Batches(grouped, 4).locate(document=range(0, 600, 50))
    return read(jd.Pairs(a, b, 8, 8)), read(grouped), found


def choices(data):
    train, held = (
        {"path": str(data / "ours"), "documents": {"where": where}}
        for where in ("score < 500", "score >= 500")
    )
    run = {"length": 8, "batch_size": 4, "seed": 0, "sources": {"a": train}, "evals": {"b": held}}
    return read(jd.load_config(run).train.rows.subset("0-1"))


def position_ids(data):
    return read(jd.Windows(jd.Corpus(data / "cut.arrow"), 16, segments=True))


def hub(data):
    return _keep_names("a/b", "c", ["tokenizer.json"])


PROGRAMS = {
    windows: "survey documents ends marked range",
    views: "choice selection runs places",
    parts: "pieces hashes part",
    packed: "packing",
    examples: "metadata content examples",
    labelled_examples: "suffixes column unscored",
    records: "tfrecord",
    masked: "arrow packing cut-documents stored-runs",
    labels: "labels",
    samples: "json-rows row-columns",
    other_orders: "sequences megatron megatron-inverse megatron-size",
    blends: "cerebras greedy",
    phases: "unread shard-samples",
    unread_views: "context",
    sides: "pairs paired-documents zipped-records by-length",
    choices: "choice overlap",
    position_ids: "unsampled",
    hub: "hub",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A cache that keeps every entry, however small."""
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SMALL", -1)
    monkeypatch.setattr("jaxlm_data.corpus.views.FEW", 0)
    monkeypatch.setattr("jaxlm_data.formats.megatron._FEW", 0)
    return tmp_path / "cache"


def zero_page(path, at):
    with open(path, "r+b") as file:
        file.seek(at - at % 4096)
        file.write(bytes(min(4096, path.stat().st_size - file.tell())))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_damage_to_any_file_changes_no_result(data, folder, monkeypatch, program, is_lazy):
    rng, kinds = np.random.default_rng(int(is_lazy)), PROGRAMS[program].split()
    if is_lazy:
        monkeypatch.setattr(lazy_table, "_CHECKED_AT_ONCE", 0)
    expected = program(data)
    assert {path.name.rpartition("-")[0] for path in folder.iterdir()} >= set(kinds)
    files = {path: path.read_bytes() for path in sorted(folder.glob("*/*"))}
    for path, sound in files.items():
        for damage in rng.choice([flip, zero_page], TRIALS):
            times = path.stat()
            damage(path, int(rng.integers(len(sound))))
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
            assert program(data) == expected, path
            shutil.rmtree(path.parent)
            path.parent.mkdir()
            for other in files:
                if other.parent == path.parent:
                    other.write_bytes(files[other])


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_block_is_used_before_it_is_checked(data, folder, monkeypatch, program):
    """Here every block of every table is noise, until it fails its own check."""

    def table(file, original=lazy_table.TableFile.table):
        sound, size = file.values, core.CHECKED_BLOCK
        noise = rng.integers(256, size=len(sound), dtype=np.uint8).data

        def mend(block):
            noise[block * size : (block + 1) * size] = sound[block * size : (block + 1) * size]

        file.values, file.has_moved, file._mend_block = noise, True, mend
        return original(file)

    expected, rng = program(data), np.random.default_rng(0)
    monkeypatch.setattr(lazy_table, "_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(lazy_table.TableFile, "table", table)
    assert program(data) == expected
    shutil.rmtree(folder)
    assert program(data) == expected


def test_the_core_passes_on_what_a_mend_raises(data, folder, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(lazy_table, "_CHECKED_AT_ONCE", 0)
    rows = jd.Windows(jd.Corpus(data / "a.npy", eos_id=0), 16, segments=True)
    rows[0]
    flip(path := next(folder.glob("documents-*/bounds.bin")), 3500)
    with monkeypatch.context() as patch, pytest.raises(jd.DataError, match=f"{path} .*No space"):
        patch.setattr(cache, "_store", no_room)
        everything(rows)
    assert_same(
        everything(rows),
        everything(jd.Windows(jd.Corpus(data / "a.npy", eos_id=0), 16, segments=True)),
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_table_keeps_itself_alive(data, folder, monkeypatch, program):
    """A circle through a table's `build` would hold files open, and through the core for good."""

    def table(file, original=lazy_table.TableFile.table):
        files.append(weakref.ref(file))
        return original(file)

    files = []
    monkeypatch.setattr(lazy_table, "_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(lazy_table.TableFile, "table", table)
    gc.disable()
    try:
        program(data)
        assert files and not [file().path for file in files if file()]
    finally:
        gc.enable()

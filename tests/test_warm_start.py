"""With a warm cache, a host starts in memory that does not grow with the number of documents."""

import hashlib
import json
import os
import pickle
import shutil
import struct

import numpy as np
import pyarrow as pa
import pytest

import jaxlm_data as jd
from jaxlm_data import cache, lazy_table
from jaxlm_data.corpus import content, documents, fingerprint, unread, views
from jaxlm_data.corpus.corpus import corpus_in_memory
from tests.helpers import traced
from tests.table_writers import arrow


def write_rows(path, **columns):
    lists = {
        name: pa.FixedSizeListArray.from_arrays(values.astype(np.int32).ravel(), 8)
        for name, values in columns.items()
    }
    arrow(path, 4096, **lists)


def write_files(folder, count):
    """Most documents have 2 to 7 tokens. In our folders, one in 10 is a placeholder."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 8, count)
    tokens = rng.integers(1, 99, sizes.sum(), np.uint16)
    tokens[sizes.cumsum() - 1] = 0
    np.save(folder / "a.npy", tokens)
    np.save(folder / "b.npy", tokens + (tokens > 0))
    tokens.tofile(folder / "m.bin")
    index = [sizes.astype("<i4"), 2 * (sizes.cumsum() - sizes), np.arange(count + 1)]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    (folder / "m.idx").write_bytes(header + b"".join(each.tobytes() for each in index))
    for name, first in (("chosen", 3), ("rejected", 4)):
        ends = np.where(np.arange(count) % 10 == first, 0, sizes).cumsum()
        ids = rng.integers(1, 99, ends[-1], np.int32)
        scores = {"score": rng.random(count).tolist()}
        corpus = corpus_in_memory({"tokens": ids, "loss_mask": ids & 1}, ends, scores)
        jd.write(corpus, folder / name, "hdf5", shard_size=count / 2**18)
    is_kept = np.arange(8) < sizes[:, None]
    ids = rng.integers(1, 99, (count, 8), np.int32)
    labels = np.where(is_kept & (np.arange(8) > 0), ids, -100)
    write_rows(folder / "padded.arrow", input_ids=ids, attention_mask=is_kept, labels=labels)
    write_rows(folder / "cut.arrow", input_ids=ids, position_ids=np.arange(8) % sizes[:, None])
    (folder / "rows").mkdir()
    for name, values in {"input_ids": ids, "attention_mask": is_kept}.items():
        np.save(folder / "rows" / f"{name}.npy", values.astype(np.int8))
    (folder / "few.txt").write_text("1\n5\n9\n")
    np.save(folder / "mask.npy", rng.random(count) < 0.5)
    np.save(folder / "half.npy", rng.permutation(count)[: count // 2])


def plain(name="a.npy"):
    return jd.Corpus(name, eos_id=0)


def ours(name="chosen", **options):
    return jd.Corpus(name, **options)


def lost():
    return ours(lost=[ours().files[1]])


def zipped(view=lambda corpus: corpus):
    return jd.Zip(**{name: jd.Examples(view(ours(name)), 4, long="drop") for name in SIDES})


def seen():
    if not os.path.exists("seen"):
        jd.Batches(jd.Packed(plain(), 8).shuffle(0), 8).seen(20).save("seen")
    return jd.Seen.load("seen")


def config(source, **keys):
    run = {"length": 8, "batch_size": 8, "seed": 0, "sources": {"a": source}, **keys}
    return jd.load_config(run)


def chosen(documents, **keys):
    return config({"path": "chosen", "rows": "packed", "documents": documents}, **keys)


SIDES = {
    name: {"path": name, "rows": "examples", "long": "drop"} for name in ("chosen", "rejected")
}
PART = {"path": "a.npy", "eos_id": 0, "documents": {"where": "length > 2", "shuffle": True}}
PROGRAMS = {
    "windows": lambda: jd.Windows(plain(), 8, segments=True),
    "random windows": lambda: jd.RandomWindows(plain(), 8, seed=0, segments=True),
    "packed": lambda: jd.Packed(plain(), 4, short_prob=0.1),
    "packed with a mask": lambda: jd.Packed(ours(), 8),
    "examples": lambda: jd.Examples(plain(), 8),
    "examples, cut": lambda: jd.Examples(ours(), 4, long="truncate", pad="left"),
    "examples, dropped": lambda: jd.Examples(ours().split(9, 1)[0], 4, long="drop"),
    "examples with values": lambda: jd.Examples(
        ours().shuffle(0), 4, long="truncate", keep="tail", suffix=[7], columns=["score"]
    ),
    "numbered documents": lambda: jd.Windows(plain().shuffle(0), 8, documents=True),
    "pairs": lambda: jd.Pairs(ours(), ours("rejected"), 4, 4, keep="tail"),
    "pairs of views": lambda: jd.Pairs(plain().shuffle(0), plain("b.npy").shuffle(0), 4, 4),
    "zip": zipped,
    "groups": lambda: zipped().shuffle(0, group=8),
    "zip of views": lambda: zipped(view=lambda corpus: corpus.drop([7])),
    "zip of orders": lambda: jd.Zip(
        **{n: jd.Examples(plain(f"{n}.npy").drop([7]), 4, long="drop").shuffle(0) for n in "ab"}
    ),
    "masked": lambda: jd.Masked(
        jd.Packed(plain(), 8, targets=False), mask_id=1, vocab_size=99, seed=0
    ),
    "spans": lambda: jd.SpanCorrupted(plain(), 16, sentinel_id=999, eos_id=0, seed=0),
    "drop": lambda: jd.Windows(plain().drop([1, 5, 9]), 8),
    "select": lambda: jd.Windows(plain().select([9, 1, 5]), 2),
    "stacked views": lambda: jd.Packed(plain().drop([1]).shuffle(0).drop([2]).subset("0.1-0.9"), 8),
    "split": lambda: jd.Examples(plain().shuffle(0).split(9, 1)[1], 8),
    "by content": lambda: jd.Examples(ours().split(9, 1, by="content")[0].drop([1]), 8),
    "lost": lambda: jd.Examples(lost().split(9, 1)[0].drop([1]), 8),
    "files joined": lambda: jd.Packed(plain(["a.npy", "m.bin"]), 8),
    "mixture": lambda: jd.Mixture([jd.Examples(plain(n), 8) for n in ("a.npy", "b.npy")]),
    "megatron": lambda: jd.from_megatron("m", 8, samples=(99, 0, 0), split="9,1,0")[0],
    "padding": lambda: jd.Packed(jd.Corpus("padded.arrow", eos_id=0), 8),
    "padding in a view": lambda: jd.Examples(jd.Corpus("padded.arrow").shuffle(0), 8),
    "position ids": lambda: jd.Windows(jd.Corpus("cut.arrow"), 8, segments=True),
    "samples": lambda: jd.Samples("rows/input_ids.npy"),
    "later phase": lambda: jd.Batches(jd.Windows(plain().drop([1]), 16), 8, after=seen()),
    "unread": lambda: jd.Windows(seen().unread(plain()).shuffle(0).subset("0-0.9"), 8),
    "exclude": lambda: jd.Batches(jd.Packed(plain().shuffle(0), 8), 8, exclude={0: [1], 5: [2]}),
    "config: drop": lambda: chosen({"drop": "few.txt"}),
    "config: select": lambda: chosen({"select": "half.npy", "drop": "few.txt"}),
    "config: mask": lambda: chosen({"select": "mask.npy"}),
    "config: where": lambda: chosen({"where": ["score > 0.5", "length > 2"], "shuffle": True}),
    "config: zip": lambda: config(
        {"rows": "zip", "sides": SIDES, "documents": {"where": "score > 0.1"}}
    ),
    "config: pairs": lambda: config(
        {"rows": "pairs", "path": "chosen", "target": {"path": "rejected"}}
        | {"documents": {"drop": "few.txt"}, "split": {"weights": [9, 1], "part": 0}}
    ),
    "config: hold-out": lambda: config(
        PART | {"split": {"weights": [9, 1], "part": 0}},
        evals={"b": PART | {"split": {"weights": [9, 1], "part": 1}}},
    ),
    "config: hold-out by content": lambda: config(
        PART | {"split": {"weights": [9, 1], "part": 0, "by": "content"}},
        evals={"b": PART | {"split": {"weights": [9, 1], "part": 1, "by": "content"}}},
    ),
    "config: hold-out by list": lambda: config(
        PART | {"documents": {"drop": "mask.npy"}},
        evals={"b": PART | {"documents": {"select": "mask.npy"}}},
    ),
    "config: simulate": lambda: config(PART | {"weight": 1}, steps=9, simulate=1000),
}


def start(program):
    """Opens everything anew, as a host does, and returns its first batch and state."""
    made = program()
    batches = jd.Batches(made, 8) if isinstance(made, jd.Rows) else getattr(made, "train", made)
    step = batches.schedule.start
    return [each.tolist() for each in batches[step].values()], json.dumps(batches.state(step + 1))


def warm_peak(call):
    cold = call()
    warm = traced(call)
    assert warm.result == cold
    return warm.peak


SIZES = 10_000, 100_000


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("warm")
    for count in SIZES:
        write_files(root / str(count), count)
    return [root / str(count) for count in SIZES]


@pytest.fixture
def as_if_large(monkeypatch):
    """Lifts the limits below which a table stays in memory, and shrinks the fixed samples."""
    monkeypatch.setattr(cache, "_SMALL", -1)
    monkeypatch.setattr(lazy_table, "_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(views, "FEW", 0)
    monkeypatch.setattr(unread, "_LARGE", 0)
    monkeypatch.setattr(content, "_MOST_RUNS", 8)
    monkeypatch.setattr(documents, "_SAMPLED", 99)
    monkeypatch.setattr(fingerprint, "_SAMPLES", 2)


@pytest.mark.parametrize("name", PROGRAMS)
def test_ten_times_the_documents_take_no_more_memory(folders, as_if_large, monkeypatch, name):
    peaks = []
    for folder in folders:
        monkeypatch.chdir(folder)
        peaks.append(warm_peak(lambda: start(PROGRAMS[name])))
    assert peaks[1] - peaks[0] < (SIZES[1] - SIZES[0]) / 2, peaks


@pytest.fixture
def large(folders, tmp_path, monkeypatch):
    """The larger files, with a cache of their own and the usual limits."""
    monkeypatch.chdir(folders[1])
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "cache"))
    return plain()


def test_megatrons_index_is_gone_through_only_once_however_quick_that_is(large):
    assert warm_peak(lambda: len(jd.Corpus("m.bin"))) < 4 * SIZES[1]


@pytest.mark.parametrize("count", [3, 70_000])
def test_a_choice_is_the_same_however_it_is_given(large, tmp_path, count):
    dropped = np.random.default_rng(0).permutation(SIZES[1])[:count]
    is_kept = ~np.isin(np.arange(SIZES[1]), dropped)
    kept, listed = np.flatnonzero(is_kept), tmp_path / "dropped.npy"
    np.save(listed, dropped)
    source = {"path": "a.npy", "eos_id": 0, "documents": {"drop": str(listed)}, "shuffle": False}
    state = jd.Batches(jd.Windows(large.select(kept), 8), 8).state(1)
    name = hashlib.sha256(kept.astype("<u4").data).hexdigest()[:12]
    for _ in ("cold", "warm"):
        alike = [large.drop([*dropped, dropped[0]]), large.drop(~is_kept), large.select(is_kept)]
        for view in [*alike, *pickle.loads(pickle.dumps(alike))]:
            assert np.array_equal(view.document_ids, kept) and name in repr(view)
            assert jd.Batches(jd.Windows(view, 8), 8).state(1) == state
        assert name in repr(config(source).train.rows)
    assert large.drop([]) is large.select(np.ones(SIZES[1], bool)) is large


def test_a_cached_choice_follows_its_file_and_its_conditions(large, tmp_path, monkeypatch):
    def first(**documents):
        source = {"path": "a.npy", "eos_id": 0, "rows": "examples", "shuffle": False}
        return config(source | {"documents": {"drop": str(listed), **documents}}).train

    listed, sizes = tmp_path / "dropped.txt", large.document_lengths
    for number in (0, 1):
        listed.write_text(f"{number}")
        assert first()[0]["index"][0] == 1 - number
    for least in (3, 6):
        wanted = [i for i in range(99) if sizes[i] >= least and i != 1][:8]
        assert first(where=f"length >= {least}")[0]["index"].tolist() == wanted
    monkeypatch.setattr(cache, "_SMALL", -1)
    _, loaded = first(), first()  # the second builds nothing, so it has checked no block yet
    listed.write_text("2")
    for table in (tmp_path / "cache").glob("choice-*/indices.bin"):
        with table.open("r+b") as file:
            file.seek(4 * 31_000)
            file.write(b"damage")
    with pytest.raises(jd.DataError, match=r"dropped.txt changed after.*Load it again"):
        loaded[31_000 // 8]
    assert first()[0]["index"][:3].tolist() == [0, 1, 3]


@pytest.mark.parametrize("key", ["drop", "select"])
def test_a_worker_needs_neither_the_lists_of_a_config_nor_its_cache(large, tmp_path, key):
    listed, numbers = tmp_path / "listed.txt", [9, 0, 5, 2, 7, 4, 1, 3]
    source = {"path": "a.npy", "eos_id": 0, "rows": "examples", "shuffle": False}
    source["documents"] = {key: str(listed)}
    wanted = numbers if key == "select" else [6, 8, *range(10, 16)]
    listed.write_text("\n".join(map(str, numbers)))
    sent = pickle.dumps(config(source).train)
    assert len(sent) < SIZES[1] / 8
    listed.rename(tmp_path / "away")
    shutil.rmtree(tmp_path / "cache")
    assert pickle.loads(sent)[0]["index"].tolist() == wanted
    (tmp_path / "away").rename(listed)  # and the worker's tables serve the config
    assert config(source).train[0]["index"].tolist() == wanted


def test_a_view_of_many_documents_in_few_padded_rows_takes_no_memory(large, tmp_path):
    ids = np.tile([1, 0], (SIZES[1] // 4, 4))
    is_kept = np.arange(ids.size).reshape(ids.shape) != 7
    write_rows(path := tmp_path / "padded.arrow", input_ids=ids, attention_mask=is_kept)
    corpus = jd.Corpus(path, eos_id=0, ignore=["document_ends"])
    assert warm_peak(lambda: corpus.shuffle(0)[:8].tolist()) < 8 * SIZES[1]


def test_a_cached_check_passes_no_other_views(large):
    def zipped(other):
        return jd.Zip(a=jd.Examples(large.drop([70_001]), 8), b=jd.Examples(other, 8))

    def held_out(name):
        return config(
            PART | {"documents": {"drop": "mask.npy"}},
            evals={"b": PART | {"documents": {"select": name}}},
        )

    for make in (zipped, lambda other: jd.Pairs(large.drop([70_001]), other, 8, 8)):
        assert len(make(plain("b.npy").drop([70_001]))) == SIZES[1] - 1
        for _ in ("cold", "warm"):
            with pytest.raises(ValueError, match="different records.* 70002 .* 70001"):
                make(plain("b.npy").drop([70_002]))
    assert held_out("mask.npy").evals
    for _ in ("cold", "warm"):
        with pytest.raises(ValueError, match="also in the training source"):
            held_out("half.npy")


def test_a_zip_checks_a_users_order_at_each_start_since_no_key_holds_its_code(large):
    class Slipping(jd.IndexRows):
        at = -1

        def to_parent(self, indices, epochs):
            return indices + (indices == self.at), epochs

    a, b = (jd.Examples(plain(f"{name}.npy").drop([1]), 8) for name in "ab")
    assert len(jd.Zip(a=a, b=Slipping(b))) == SIZES[1] - 1
    Slipping.at = 70_001
    with pytest.raises(ValueError, match="Row 70001 .* different records"):
        jd.Zip(a=a, b=Slipping(b))

import itertools
import pickle
import struct

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.config import overlap
from jaxlm_data.corpus import document_hashes
from tests.corpus.test_absent_shards import remove, shard_of, spans_of, write
from tests.helpers import all_documents, everything, h5


def plain_hash(tokens):
    crc = 0xFFFFFFFF
    for byte in struct.pack(f"<{len(tokens)}i", *tokens):
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    key = 0
    for value in (0, 32, len(tokens), crc ^ 0xFFFFFFFF):  # SplitMix64
        key = (key + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key ^= key >> 31
    return key >> 32 if tokens else 0


def plain_split(docs, *weights):
    edges = [2**32 * upto // sum(weights) for upto in itertools.accumulate(weights, initial=0)]
    hashes = [plain_hash(doc) for doc in docs]
    return [
        [doc for doc, value in zip(docs, hashes, strict=True) if low <= value < high]
        for low, high in itertools.pairwise(edges)
    ]


def split(corpus, *weights):
    return [all_documents(part) for part in corpus.split(*weights, by="content")]


@pytest.fixture(autouse=True)
def small_stretches(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(document_hashes, "_STRETCH", 37)
    monkeypatch.setattr(document_hashes, "_LARGE", 80)


def test_the_hash_never_changes():
    docs = [[], [0], [0, 0], [1, 2, 3], [2**31 - 1], list(range(1000))]
    known = [0, 1789896084, 1432680144, 3313769662, 647489903, 1836478827]
    assert jd.Corpus.from_documents(docs).view.hashes.tolist() == known
    assert list(map(plain_hash, docs)) == known


def test_a_document_stays_in_its_part_however_it_is_stored_or_viewed(tmp_path):
    rng = np.random.default_rng(0)
    docs = [[*rng.integers(1, 200, n).tolist(), 0] for n in rng.choice([0, 1, 5, 36, 150], 70)]
    expected = plain_split(docs, 3, 2, 1)
    for dtype in ("u1", ">u2", "<i8"):
        flat = h5(tmp_path / f"{dtype[-1]}.h5", np.concatenate(docs).astype(dtype))
        assert split(jd.Corpus(flat, eos_id=0), 3, 2, 1) == expected
    docs = [[], *docs[:30], [], [], *docs[30:], *docs[:9], []]
    corpus, expected = jd.Corpus.from_documents(docs), plain_split(docs, 3, 2, 1)
    assert split(corpus, 0.3, 0.2, 0.1) == split(corpus, 30, 20, 10) == expected
    for format, size in (("hdf5", 100e-6), ("array_record", 900e-6)):
        jd.write(corpus, tmp_path / format, format, shard_size=size)
        stored = jd.Corpus(tmp_path / format)
        assert split(stored, 3, 2, 1) == expected
    for view in (stored.shuffle(1), stored.drop(range(20)), stored.split(1, 2)[1]):
        assert split(view, 3, 2, 1) == plain_split(all_documents(view), 3, 2, 1)
    cut = stored.subset("0.1-0.9").split(3, 2, 1, by="content")
    for part, whole_part in zip(cut, stored.split(3, 2, 1, by="content"), strict=True):
        assert set(part.document_ids) <= set(whole_part.document_ids)


def test_the_parts_have_their_shares_and_pickle_small(tmp_path, monkeypatch):
    monkeypatch.setattr(document_hashes, "_STRETCH", 1 << 16)
    np.save(tmp_path / "a.npy", np.c_[1 + np.arange(200_000), np.zeros(200_000, int)].ravel())
    train, held_out = jd.Corpus(tmp_path / "a.npy", eos_id=0).split(95, 5, by="content")
    assert abs(held_out.num_documents - 10_000) < 400  # four standard deviations
    assert len(pickled := pickle.dumps(train)) < 2000
    assert (pickle.loads(pickled)[:] == train[:]).all()
    assert repr(held_out).endswith(".split(95, 5, by='content')[1]")
    with pytest.raises(jd.ResumeError):
        jd.Batches(jd.Windows(train, 4), 2).check(jd.Batches(jd.Windows(held_out, 4), 2).state(1))


def test_only_new_shards_are_scanned(tmp_path, monkeypatch):
    folders = [tmp_path / "web", tmp_path / "web-2"]
    first, second = write(folders[0]), write(folders[1], start=5000)
    monkeypatch.setattr(document_hashes, "_LARGE", 1)
    assert split(jd.Corpus(folders[0]), 4, 1) == plain_split(first, 4, 1)
    scanned, scan = [], document_hashes.scan

    def counting(label, stream, starts, *others):
        scanned.append(starts.stop - starts.start)
        return scan(label, stream, starts, *others)

    monkeypatch.setattr(document_hashes, "scan", counting)
    name, _, numbers = shard_of(folders[0], 1)
    remove(folders[0], name)
    left = [[] if i in numbers else doc for i, doc in enumerate(first + second)]
    assert split(jd.Corpus(folders, lost=name), 4, 1) == plain_split(left, 4, 1)
    assert sum(scanned) == sum(map(len, second))


def test_what_is_left_of_a_long_document_is_in_no_part(tmp_path):
    docs = write(folder := tmp_path / "web", longest=230, count=12)
    before = plain_split(docs, 1, 1)
    split(jd.Corpus(folder), 1, 1)
    for numbers in ([0], [1], [2, 3], [4], [7], [-1]):
        names, places, _ = zip(*(shard_of(folder, n) for n in numbers), strict=True)
        gone = {place + 1001 for place in itertools.chain(*places)}
        after = [list(filter(None, part)) for part in split(jd.Corpus(folder, lost=names), 1, 1)]
        assert after == [[doc for doc in part if gone.isdisjoint(doc)] for part in before]


def test_a_part_is_rebuilt_without_a_shard_only_from_the_cache(tmp_path):
    write(folder := tmp_path / "web")

    def rows_of(corpus):
        return jd.Packed(corpus.split(4, 1, by="content")[0], 16)

    rows = rows_of(jd.Corpus(folder))
    spans, state = spans_of(rows), jd.Batches(rows, 2).state(3)
    assert jd.Corpus(folder, cache=tmp_path / "only ends").num_documents == 80
    remove(folder, shard_of(folder, 1)[0])
    again = rows_of(jd.Corpus(folder, allow_missing=True))
    assert spans_of(again) == spans
    jd.Batches(again, 2).check(state)
    for cache in ("only ends", "empty"):
        with pytest.raises(jd.DataError, match="no cache"):
            rows_of(jd.Corpus(folder, allow_missing=True, cache=tmp_path / cache))


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="needs documents.*eos_id"):
        jd.Corpus(h5(tmp_path / "a.h5", np.arange(99))).split(1, 1, by="content")
    copies = jd.Corpus.from_documents([[], *[[1, 2, 3]] * 9])
    with pytest.raises(ValueError, match="is empty.*10 documents.*Raise its weight"):
        copies.split(1, 1, by="content")
    with pytest.raises(ValueError, match="by must be one of"):
        copies.split(1, 1, by="hash")


def part(number, weights="[4, 1]"):
    return f"split: {{weights: {weights}, part: {number}, by: content}}"


def load(folder, train, held_out="path: web, overlaps_training: true"):
    text = f"length: 16\nbatch_size: 1\nsources: {{a: {{{train}}}}}\nevals: {{b: {{{held_out}}}}}"
    (folder / "run.yaml").write_text(text)
    return jd.load_config(folder / "run.yaml")


def test_a_config_holds_out_by_content_while_its_corpus_grows(tmp_path, monkeypatch):
    docs = write(tmp_path / "web")
    write(tmp_path / "more", start=5000)
    held_out = f"path: web, rows: examples, {part(1)}"
    with pytest.raises(ValueError, match="also in the training source"):
        load(tmp_path, f"path: [more, web], {part(0, '[9, 1]')}", held_out)
    monkeypatch.setattr(overlap, "_extent", lambda *_: pytest.fail("It compared each document."))
    config = load(tmp_path, f"path: [more, web], {part(0)}", held_out)
    index = everything(config.evals["b"].rows)["index"]
    assert [docs[i] for i in index] == plain_split(docs, 4, 1)[1]


def test_a_config_keeps_sides_aligned(tmp_path):
    write(tmp_path / "web")
    write(tmp_path / "other", start=5000)
    jd.write(jd.Windows(jd.Corpus(tmp_path / "web"), 16), tmp_path / "rows")
    sides = "sides: {x: {path: web, rows: examples%s}, y: {path: other, rows: examples}}"
    for source in (
        f"path: rows, rows: samples, {part(0)}",
        f"path: web, rows: pairs, target: {{path: other}}, {part(0)}",
        f"{sides % ''}, {part(0)}",
        sides % f", {part(0)}",
    ):
        with pytest.raises(ValueError, match=r"by: content .*documents: \{select: FILE\}"):
            load(tmp_path, source)
    numbers = jd.Corpus(tmp_path / "web").split(4, 1, by="content")[1].document_ids
    np.save(tmp_path / "part.npy", numbers)
    source = f"{sides % ''}, documents: {{select: part.npy}}"
    rows = everything(load(tmp_path, source, f"{source}, overlaps_training: true").evals["b"].rows)
    assert rows["x_index"].tolist() == rows["y_index"].tolist() == numbers.tolist()

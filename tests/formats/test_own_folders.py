"""Our own folders open from their manifest alone, and no damage to them reaches a batch."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import google_crc32c
import grain
import h5py
import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.formats import manifest
from tests.helpers import (
    ROOT,
    all_documents,
    assert_same,
    counting,
    documents,
    everything,
    flip,
    folder_bytes,
    parsed,
)
from tests.servers import Gcs, Handler, serve

ROUNDS = int(os.environ.get("JAXLM_DATA_FUZZ_ROUNDS", 2000)) // 50  # trials for each file
KINDS = [("hdf5", False), ("hdf5", True), ("array_record", False), ("array_record", True)]
DOCUMENTS = documents(np.random.default_rng(0).integers(0, 300, 200))


def annotated():
    masks, labels = [ids % 3 // 2 for ids in DOCUMENTS], [ids % 7 for ids in DOCUMENTS]
    return jd.Corpus.from_documents(DOCUMENTS, loss_mask=masks, labels=labels)


def windows(corpus):
    return jd.Windows(corpus, 64, segments=True)


def place_of(path, dataset, index):
    """Asks h5py where a value lies, or the chunk that holds it."""
    with h5py.File(path) as file:
        data = file[dataset]
        if data.chunks:
            chunk = data.id.get_chunk_info(index // data.chunks[0])
            return chunk.byte_offset + chunk.size // 2
        return data.id.get_offset() + index * data.dtype.itemsize * int(np.prod(data.shape[1:]))


@pytest.mark.parametrize(("format", "compress"), KINDS)
def test_opening_and_reading_call_no_libhdf5(tmp_path, monkeypatch, format, compress):
    rows = windows(annotated())
    jd.write(annotated(), tmp_path / "corpus", format, compress=compress, shard_size=0.02)
    jd.write(rows, tmp_path / "rows", format, compress=compress, shard_size=0.2)
    monkeypatch.setattr(h5py, "File", None)
    corpus = jd.Corpus(tmp_path / "corpus")
    for same in (corpus, jd.Corpus(corpus.files), pickle.loads(pickle.dumps(corpus))):
        assert_same(everything(windows(same)), everything(rows))
    assert_same(everything(jd.Samples(tmp_path / "rows")), everything(rows))


def test_opening_plain_hdf5_takes_one_stat_a_shard_and_no_cache(tmp_path, monkeypatch):
    jd.write(annotated(), tmp_path / "a", "hdf5", shard_size=0.02)
    paths, asked, stat = sorted(map(str, tmp_path.glob("a/*.h5"))), [], os.stat
    monkeypatch.setattr("jaxlm_data.cache._QUICK", -1)  # which would store any survey
    monkeypatch.setattr(os, "stat", lambda path, **more: asked.append(path) or stat(path, **more))
    assert list(jd.Corpus(tmp_path / "a", cache=tmp_path / "cache").files) == paths
    assert [path for path in asked if path in paths] == paths
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("compress", [False, True])
def test_other_readers_open_the_shards_and_agree_with_the_manifest(tmp_path, compress):
    tokens = np.concatenate(DOCUMENTS)
    jd.write(annotated(), tmp_path / "records", compress=compress)
    (path,) = tmp_path.glob("records/*.array_record")
    records = grain.sources.ArrayRecordDataSource(str(path))
    assert [id for i in range(len(records)) for id in parsed(records[i])] == tokens.tolist()

    written = jd.write(annotated(), tmp_path / "h5", "hdf5", compress=compress)
    (entry,) = written["shards"][0]["files"]
    data, listed = (tmp_path / "h5" / entry["name"]).read_bytes(), entry["layout"]["datasets"]
    assert int(entry["crc32c"], 16) == google_crc32c.value(data)
    with h5py.File(tmp_path / "h5" / entry["name"]) as file:
        assert (file["data"][:] == tokens).all() and set(file) == set(listed)
        size, seed = (listed["jaxlm_data.checksums"][key] for key in ("bytes", "seed"))
        blocks = [data[at : min(at + 1024, size)] for at in range(0, size, 1024)]
        sums = [google_crc32c.extend(seed, block) for block in blocks]
        assert file["jaxlm_data.checksums"][:].tolist() == sums
        for name in (name for name in listed if "offset" in listed[name]):
            facts = listed[name]
            values = np.frombuffer(data, facts["dtype"], facts["shape"][0], facts["offset"])
            assert (values == file[name][:]).all()


@pytest.mark.parametrize(("format", "compress"), KINDS)
def test_the_checksums_take_under_a_hundredth_of_the_space(tmp_path, format, compress):
    tokens = np.random.default_rng(0).zipf(1.3, (1000, 2000)) % 50_000
    jd.write(jd.Corpus.from_documents(tokens), tmp_path, format, compress=compress)
    with h5py.File(next(tmp_path.glob("*.h5" if format == "hdf5" else "*.index"))) as file:
        added = sum(file[name].nbytes for name in file if name.startswith("jaxlm_data."))
    added += (tmp_path / "manifest.json").stat().st_size
    assert 0.003 < added / sum(map(len, folder_bytes(tmp_path).values())) < 0.007


@pytest.mark.parametrize(
    ("format", "compress", "dataset", "index", "words"),
    [
        ("hdf5", False, "data", 20_000, "its tokens"),
        ("hdf5", False, "loss_mask", 20_000, "the values of 'loss_mask' for its tokens"),
        ("hdf5", True, "data", 20_000, "its tokens"),
        ("array_record", False, "labels", 20_000, "the values of 'labels' for its tokens"),
        ("array_record", False, "jaxlm_data.record_checksums", 30, "its tokens"),
    ],
)
@pytest.mark.parametrize("through", ["disk", "simplecache"])
def test_the_error_names_the_shard_and_the_tokens_and_its_remedy_works(
    tmp_path, through, format, compress, dataset, index, words
):
    def write():
        jd.write(annotated(), tmp_path / "out", format, compress=compress)

    def read():
        if through == "disk":
            return everything(windows(jd.Corpus(tmp_path / "out")))
        with serve(tmp_path) as server:
            url, options = f"simplecache::{server.url}/out", {"cache_storage": tmp_path / "blocks"}
            return everything(windows(jd.Corpus(url, storage_options=options)))

    write()
    (path,) = tmp_path.glob("out/*.h5" if format == "hdf5" else "out/*.index")
    flip(path, place_of(path, dataset, index))
    with pytest.raises(jd.DataError, match=words) as error:
        read()
    assert path.name in str(error.value) and "delete" in str(error.value)
    found = re.search(r"tokens ([\d,]+) to ([\d,]+)", str(error.value))
    first, last = (int(number.replace(",", "")) for number in found.groups())
    assert last - first < 4096 and (first <= index <= last or "record_" in dataset)
    path.unlink()
    write()
    assert_same(read(), everything(windows(annotated())))


def test_damaged_rows_and_document_ends_are_named(tmp_path):
    jd.write(windows(annotated()), tmp_path / "rows", "hdf5")
    (path,) = tmp_path.glob("rows/*.h5")
    flip(path, place_of(path, "data", 100) + 300)
    rows = jd.Samples(tmp_path / "rows")
    with pytest.raises(jd.DataError, match=r"\.h5 is damaged.*its rows (99|100) to 10[01] "):
        rows[100]
    assert_same(rows[103], windows(annotated())[103])

    jd.write(annotated(), tmp_path / "corpus", "hdf5")
    (path,) = tmp_path.glob("corpus/*.h5")
    flip(path, place_of(path, "document_ends", 100))
    with pytest.raises(jd.DataError, match=r"\.h5 is damaged.*'document_ends'"):
        jd.Corpus(path.parent).document(0)


@pytest.mark.parametrize("suffixes", [["h5"], ["array_record"], ["array_record", "index"]])
def test_sound_shards_of_one_size_that_changed_places_are_refused(tmp_path, suffixes):
    format = suffixes[0].replace("h5", "hdf5")
    for name, token in (("a", 1), ("b", 2)):
        jd.write(jd.Corpus.from_documents([[token] * 5000]), tmp_path / name, format)
    for suffix in suffixes:
        shutil.copy(next(tmp_path.glob(f"b/*.{suffix}")), tmp_path / "a")
    with pytest.raises(jd.DataError, match="damaged or was replaced"):
        jd.Corpus(tmp_path / "a")[3000:3001]


def test_a_run_outlives_a_touch_and_goes_on_once_a_shard_is_restored(tmp_path):
    jd.write(annotated(), tmp_path / "out", "hdf5")
    (path,) = tmp_path.glob("out/*.h5")
    rows, right = windows(jd.Corpus(path.parent)), everything(windows(annotated()))
    everything(rows)
    os.utime(path, (5, 5))
    assert_same(everything(rows), right)
    shutil.copy(path, tmp_path / "backup")
    flip(path, place_of(path, "data", 9000))
    with pytest.raises(jd.DataError, match="Restore it"):
        everything(rows)
    (tmp_path / "backup").replace(path)
    assert_same(everything(rows), right)
    os.truncate(path, 9000)
    with pytest.raises(jd.DataError, match="was truncated"):
        everything(rows)


def test_a_shard_without_its_manifest_is_still_checked(tmp_path):
    jd.write(annotated(), tmp_path, "hdf5")
    (path,) = tmp_path.glob("*.h5")
    (tmp_path / "manifest.json").unlink()
    assert all_documents(jd.Corpus(path)) == [ids.tolist() for ids in DOCUMENTS]
    flip(path, place_of(path, "data", 9000))
    with pytest.raises(jd.DataError, match="do not match their checksums"):
        jd.Corpus(path)[:]


@pytest.mark.parametrize("name", ["out", "out/*.h5", "out/shard-00000-of-00001.h5"])
def test_a_manifest_that_has_lost_its_mark_does_not_pass_for_another_tools(tmp_path, name):
    jd.write(annotated(), tmp_path / "out", "hdf5")
    shutil.rmtree(tmp_path / "out/.job")
    whole = (path := tmp_path / "out/manifest.json").read_bytes()
    for garbled in (b"", bytes(99) + whole[99:], whole.replace(b"jaxlm", b"kaxlm", 1)):
        path.write_bytes(garbled)
        with pytest.raises(jd.DataError, match="manifest.json is damaged"):
            jd.Corpus(tmp_path / name)
    for anothers in ('{"model": 1}', '{"audio": "a.wav"}\n{"audio": "b.wav"}\n'):
        path.write_text(anothers)
        assert jd.Corpus(list(tmp_path.glob("out/*.h5")))[:3].tolist() == [1, 2, 3]


def test_damaged_json_lines_are_not_blamed_on_their_writer(tmp_path):
    jd.write(windows(annotated()), tmp_path, "jsonl")
    (path,) = tmp_path.glob("*.jsonl")
    flip(path, 0)
    with pytest.raises(jd.DataError, match="jsonl is damaged.*run the command"):
        jd.Samples(tmp_path)


def test_a_manifest_may_be_laid_out_anew_but_not_edited(tmp_path):
    listed = jd.write(annotated(), tmp_path, "hdf5")
    text = json.dumps(listed, indent=4, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "manifest.json").write_text(text)
    assert jd.Corpus(tmp_path)[:3].tolist() == [1, 2, 3]
    listed["shards"][0]["files"][0]["layout"]["datasets"]["data"]["offset"] += 2
    for version in (2, 1):
        (tmp_path / "manifest.json").write_text(json.dumps(listed | {"version": version}))
        with pytest.raises(jd.DataError, match="manifest.json is damaged.*own checksum"):
            jd.Corpus(tmp_path)


@pytest.mark.parametrize("name", ["pages", "pages_zstd", "chats"])
def test_convert_upgrades_a_folder_of_version_1(tmp_path, name):
    old = ROOT / "tests/releases/25369c0/folders" / name
    assert not main(["convert", str(old), str(tmp_path), "--to", "hdf5"])
    before, after = jd.Corpus(old), jd.Corpus(tmp_path)
    assert_same(everything(windows(after)), everything(windows(before)))
    assert after.metadata_names == before.metadata_names
    old_run, new_run = (jd.Batches(jd.Packed(each, 64), 2) for each in (before, after))
    assert new_run.check(old_run.state(3)) == 3
    flip(after.files[0], place_of(after.files[0], "data", 5))
    with pytest.raises(jd.DataError, match="do not match their checksums"):
        jd.Corpus(tmp_path)[:]


@pytest.mark.parametrize(
    ("name", "kind", "damaged"),
    [
        ("pages", jd.Corpus, "*.h5"),
        ("pages", jd.Corpus, "*.metadata"),
        ("pages", jd.Corpus, "labels.json"),
        ("pages", lambda folder: jd.Corpus(folder).subset("0-0.1"), "*.h5"),
        ("pages", lambda folder: jd.Windows(jd.Corpus(folder), 8).shuffle(0), "*.h5"),
        ("rows_hdf5", jd.Samples, "*.h5"),
    ],
)
def test_an_upgrade_hides_no_damage(tmp_path, name, kind, damaged):
    old = shutil.copytree(ROOT / "tests/releases/25369c0/folders" / name, tmp_path / "old")
    (old / "labels.json").write_text('["negative", "neutral", "positive"]')
    listed = json.loads((old / "manifest.json").read_text())
    listed["assets"].append(manifest.entry(old / "labels.json"))
    del listed["assets"][0]["crc32c"]  # which version 1 lacks
    (old / "manifest.json").write_text(json.dumps(listed))
    path = min(old.glob(damaged))
    place = place_of(path, "data", 5) if path.suffix == ".h5" else 20
    flip(path, place)
    with pytest.raises(jd.DataError, match=f"{path.name} is damaged.*Restore.*--overwrite"):
        jd.write(kind(old), tmp_path / "new")
    flip(path, place)
    assert jd.write(kind(old), tmp_path / "new")["version"] == 2


@pytest.mark.parametrize("kind", [lambda c: c, lambda c: c.shuffle(0), windows])
def test_a_copy_from_a_url_hides_no_damage(tmp_path, kind):
    jd.write(annotated(), tmp_path / "old", "hdf5")
    (path,) = tmp_path.glob("old/*.h5")
    flip(path, place_of(path, "data", 9000))
    with serve(tmp_path) as server, pytest.raises(jd.DataError, match="match their checksums"):
        jd.write(kind(jd.Corpus(f"{server.url}/old")), tmp_path / "new")


def test_tables_are_built_again_for_new_content_on_a_server_without_versions(tmp_path, monkeypatch):
    class Unversioned(Handler):
        def send(self, path, fault=None, **_):
            super().send(path, fault)

    monkeypatch.setattr("jaxlm_data.cache._SMALL", 0)  # so that the tables are stored
    with serve(tmp_path, kind=Unversioned) as server:
        for length in (3, 4):
            ends = np.arange(5, 500_000, 5)
            ends[25_000] = ends[24_999] + length  # in the second of five shards
            corpus = jd.Corpus.from_documents(np.split(np.arange(500_000) % 999, ends))
            jd.write(corpus, tmp_path / "out", "hdf5", shard_size=0.2, overwrite=True)
            assert len(jd.Corpus(f"{server.url}/out").document(25_000)) == length


def test_a_server_that_lists_no_checksums_has_its_long_reads_checked(tmp_path):
    jd.write(counting(600_000), tmp_path / "out", "hdf5")
    (path,) = tmp_path.glob("out/*.h5")
    flip(path, place_of(path, "data", 300_100))
    with serve(tmp_path) as server:
        rows = jd.Windows(jd.Corpus(f"{server.url}/out"), 256).shuffle(0, block=1000)
        with pytest.raises(jd.DataError, match=r"its tokens (299|300),\d+ to 300,\d+ do not"):
            everything(rows)


def test_a_local_copy_that_arrived_damaged(tmp_path):
    jd.write(annotated(), tmp_path / "out", "hdf5")
    (path,) = tmp_path.glob("out/*.h5")
    with serve(tmp_path) as server:
        url, options = f"simplecache::{server.url}/out", {"cache_storage": tmp_path / "blocks"}
        before = path.stat()
        for _ in range(2):  # the second flip mends the store's copy, under the same version
            flip(path, place_of(path, "data", 9000))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            with pytest.raises(jd.DataError, match="empty cache_storage"):
                jd.Corpus(url, storage_options=options)[:]
        shutil.rmtree(tmp_path / "blocks")
        assert (jd.Corpus(url, storage_options=options)[:] == annotated()[:]).all()


def test_a_bucket_gets_one_request_a_row_and_is_held_to_the_checksums_that_it_lists(tmp_path):
    tokens = np.arange(600_000) % 50_000
    jd.write(jd.Corpus.from_documents([tokens]), tmp_path / "b/out", "hdf5")
    (path,) = tmp_path.glob("b/out/*.h5")
    with serve(tmp_path, kind=Gcs) as server:
        options = {"token": "anon", "endpoint_url": server.url}
        rows = jd.Windows(jd.Corpus("gs://b/out", storage_options=options), 64)
        assert not [request for request in server.requests if ".h5" in request]
        server.requests.clear()
        assert rows.take([0, 3000, 6000])["tokens"][:, 0].tolist() == [0, 42_000, 34_000]
        assert len(server.requests) == 3
        flip(path, 500_000)
        for name in ("gs://b/out", f"gs://b/out/{path.name}", "gs://b/out/*.h5"):
            with pytest.raises(jd.DataError, match=f"{path.name} is damaged.*crc32c.*Upload"):
                jd.Corpus(name, storage_options=options)
        flip(path, 500_000)
        assert (jd.Corpus("gs://b/out", storage_options=options)[:] == tokens).all()


def spoil(path, whole, random):
    """Flips a bit, or zeroes a page. Half of the places are near the ends, as headers are."""
    data, near = bytearray(whole), min(len(whole), 3000)
    at = random.choice([*random.integers(len(whole), size=2), *random.integers(-near, near, 2)])
    if random.random() < 0.7:
        data[at] ^= 1 << random.integers(8)
    else:
        page = slice(at % len(data) // 4096 * 4096, at % len(data) // 4096 * 4096 + 4096)
        data[page] = bytes(len(data[page]))
    before = path.stat()
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_corpus(paths, cache):
    corpus = jd.Corpus(paths, cache=cache)
    batch = everything(jd.Packed(corpus.shuffle(0), 512))
    if corpus.metadata_names:
        batch["n"] = corpus.metadata("n")
        batch["text"] = np.array(
            jd.load_tokenizer(corpus.tokenizer["folder"]).decode(corpus[:].tolist())
        )
    return batch


@pytest.mark.parametrize(
    ("holds", "format", "compress"),
    [
        *((holds, *kind) for holds in ("corpus", "rows") for kind in KINDS),
        ("rows", "jsonl", False),
        ("text", "hdf5", False),
        ("text", "array_record", False),
    ],
)
def test_damage_anywhere_gives_the_right_batch_or_an_error(tmp_path, format, compress, holds):
    folder, read = tmp_path / "out", read_corpus
    if holds == "rows":
        rows = windows(annotated().subset("0-0.2"))
        jd.write(rows, folder, format, compress=compress, shard_size=0.1)

        def read(paths, cache):
            return everything(jd.Samples(paths, cache=cache))
    elif holds == "corpus":
        jd.write(annotated(), folder, format, compress=compress, shard_size=0.05)
    else:
        records = [{"prompt": f"{n}? " * 9, "completion": f"{n * n}.", "n": n} for n in range(400)]
        options = {"task": "completion", "keep": ["n"], "to": format, "compress": compress}
        jd.prepare(records, folder, "characters", eos="none", **options)
    right, random = read(folder, tmp_path / "cache"), np.random.default_rng(0)
    shards = list(folder.glob(f"*.{format.replace('hdf5', 'h5')}"))
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        whole, refused = path.read_bytes(), 0
        for trial in range(ROUNDS // (8 if path.parent.name == ".job" else 2)):
            spoil(path, whole, random)
            try:
                assert_same(read(shards if trial % 2 else folder, tmp_path / "cache"), right)
            except jd.DataError as error:
                assert str(folder) in str(error)
                refused += 1
        assert refused or path.parent.name == ".job", path
        path.write_bytes(whole)

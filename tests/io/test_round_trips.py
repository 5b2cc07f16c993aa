"""Many remote shards open in a few round trips, and are checked as closely as a few would be."""

import shutil
import threading

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, h5, megatron
from tests.servers import RoundTrips

SHARDS = 60  # so that the requests of one stage fit in flight together
TOKENS = np.random.default_rng(0).integers(1, 50_000, (SHARDS, 40, 1000)).astype("u2")
PATHS = {
    "our HDF5": ["hdf5"],
    "our ArrayRecord": ["array_record"],
    "our shards by name": [f"hdf5/shard-{i:05}-of-{SHARDS:05}.h5" for i in range(SHARDS)],
    "HDF5 in chunks": ["chunks/*.h5"],
    "Megatron prefixes": [f"megatron/{i:02}" for i in range(SHARDS)],
    "npy": ["npy"],
    "npy in many folders": ["dumps/*/a.npy"],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    corpus = jd.Corpus.from_documents(TOKENS.reshape(-1, 1000))
    jd.write(corpus, root / "hdf5", "hdf5", shard_size=0.08)
    jd.write(corpus, root / "array_record", shard_size=0.1)
    for i, documents in enumerate(TOKENS):
        for name in ("megatron", "npy", f"dumps/{i:02}"):
            (root / name).mkdir(parents=True, exist_ok=True)
        h5(root / f"chunks/{i:02}.h5", documents.ravel(), chunks=(600,), compression="gzip")
        megatron(root / f"megatron/{i:02}", [[ids] for ids in documents])
        np.save(root / f"npy/tokens_{i:02}.npy", documents.ravel())
        np.save(root / f"dumps/{i:02}/a.npy", documents.ravel())
    return root


@pytest.fixture
def start(start_store, folders, monkeypatch):
    monkeypatch.setattr("jaxlm_data.cache._QUICK", -1)  # so that even a quick result is kept

    def start(protocol, folder):
        store = start_store(protocol)
        shutil.copytree(folders / folder, store.folder / folder)
        store.page_size = 1000
        return store

    return start


def begin_run(corpus):
    rows = jd.Packed(corpus, 2048) if corpus.has_documents else jd.Windows(corpus, 2048)
    batches = jd.Batches(rows.shuffle(0), 4)
    return batches[0], batches.state(step=1)


@pytest.mark.parametrize(
    ("protocol", "kind"),
    [
        *[("http", kind) for kind in ("our HDF5", "our ArrayRecord", "npy")],
        *[("gs", kind) for kind in ("our shards by name", "HDF5 in chunks")],
        *[("s3", kind) for kind in ("Megatron prefixes", "npy in many folders")],
    ],
)
def test_a_run_begins_in_few_round_trips(start, tmp_path, protocol, kind):
    """Any step that took the shards in turn would cost `SHARDS` by itself. On a busy machine a wave
    may fall apart, so the bound is far above the usual 5 to 20."""
    store = start(protocol, PATHS[kind][0].partition("/")[0])
    batch, state = begin_run(jd.Corpus([store.folder / path for path in PATHS[kind]]))
    urls, requests = [f"{store.prefix}/{path}" for path in PATHS[kind]], []
    for _ in ("cold", "warm"):
        store.round_trips, store.requests = RoundTrips(), []
        corpus = jd.Corpus(urls, cache=tmp_path / "cache", storage_options=store.options)
        same_batch, same_state = begin_run(corpus)
        assert len(corpus.files) == SHARDS > store.round_trips.count
        assert_same(same_batch, batch)
        assert same_state == state
        requests.append(len(store.requests))
    assert requests[1] <= requests[0] - SHARDS


@pytest.mark.parametrize(("protocol", "requests"), [("gs", 3), ("s3", 3), ("http", 4 + SHARDS)])
def test_our_folder_opens_by_its_manifest_and_a_listing(start, protocol, requests):
    store = start(protocol, "hdf5")
    assert len(store.open("hdf5")) == TOKENS.size and len(store.requests) == requests


def config_of(store, names):
    leaves = {
        name: {"path": f"{store.prefix}/{name}", "storage_options": store.options} for name in names
    }
    sources = {f"s{i}": leaf for i, leaf in enumerate(leaves.values())}
    nested = {"sources": {"a": sources.pop("s0"), "b": sources.pop("s1")}}
    return {"length": 64, "batch_size": 4, "sources": {"nested": nested, **sources}}


def test_a_configs_sources_open_together(start):
    store, names = start("gs", "dumps"), [f"dumps/{i:02}/a.npy" for i in range(32)]
    store.round_trips = RoundTrips()
    train = jd.load_config(config_of(store, names)).train
    assert store.round_trips.count < 2 * len(names) <= len(store.requests) // 2
    store.round_trips, store.prefix, store.options = None, store.folder, None
    assert_same(train[3], jd.load_config(config_of(store, names)).train[3])


def test_a_bad_source_is_named_and_waits_for_no_other(start_store, folders):
    class Down:
        def answer(self, name, *asked):
            if name.endswith(("11.idx", "12.idx")):
                is_retrying.set()
                return self.reply(503)
            assert not name.endswith("99") or is_retrying.wait(60)
            return super().answer(name, *asked)

    is_retrying, store, threads = threading.Event(), start_store("gs", Down), threading.enumerate()
    shutil.copytree(folders / "megatron", store.folder, dirs_exist_ok=True)
    store.page_size = 1000
    with pytest.raises(jd.DataError, match="sources.nested.sources.b: .*99 does not exist"):
        jd.load_config(config_of(store, ["00", "99", "1*.bin"]))
    assert not [each for each in {*threading.enumerate()} - {*threads} if "Pool" in each.name]


def test_a_small_index_is_fetched_once(start):
    store = start("gs", "megatron")
    assert len(store.open("megatron")) == TOKENS.size
    assert sum(".idx" in request for request in store.requests) == SHARDS


@pytest.mark.parametrize(("protocol", "kind"), [("http", "our HDF5"), ("gs", "our shards by name")])
def test_a_shard_that_is_cut_or_missing_is_refused_at_opening(start, protocol, kind):
    store = start(protocol, "hdf5")
    urls, name = [f"{store.prefix}/{path}" for path in PATHS[kind]], PATHS["our shards by name"][41]
    (store.folder / name).write_bytes((store.folder / name).read_bytes()[:-1])
    with pytest.raises(jd.DataError, match=f"{name} is truncated"):
        jd.Corpus(urls, storage_options=store.options)
    (store.folder / name).unlink()
    with pytest.raises(jd.DataError, match=f"{name} is missing"):
        jd.Corpus(urls, storage_options=store.options)
    corpus = jd.Corpus(urls, lost=[name], storage_options=store.options)
    assert corpus.document(42 * 40).tolist() == TOKENS[42, 0].tolist()


def test_one_refusal_or_outage_among_many_answers_is_raised(start):
    store = start("http", "megatron")
    urls = [f"{store.prefix}/{path}" for path in PATHS["Megatron prefixes"]]
    jd.Corpus(urls)  # which leaves its survey in the cache
    for fault, cause in [({"status": 403}, "is refused"), ("busy", "could not be read in")]:
        store.broken["/b/megatron/41.idx"] = fault
        with pytest.raises(jd.DataError, match=f"41.idx {cause}"):
            jd.Corpus(urls, storage_options={"retry_seconds": 0})


def test_document_ends_are_fetched_a_bounded_number_at_a_time(start, monkeypatch):
    monkeypatch.setattr("jaxlm_data.corpus.store._MOST_ENDS", 7 * 40)
    store = start("gs", "megatron")
    corpus = store.open("megatron")
    store.requests.clear()
    ends = corpus.store.document_ends_of(corpus.store.shards)
    assert np.concatenate(list(next(ends))).tolist() == list(range(1000, 40_001, 1000))
    assert len(store.requests) == 7 and len(list(ends)) == SHARDS - 1


@pytest.mark.parametrize("shape", [(5000,), (5000, 3, 2)])
def test_a_deep_tree_of_chunks_is_fetched_a_level_at_a_time(start_store, shape):
    store, values = start_store("http"), np.arange(np.prod(shape), dtype="i4").reshape(shape)
    h5(store.folder / "a.h5", values, chunks=(1, *shape[1:]))
    if len(shape) == 1:
        assert (store.open("a.h5")[:] == values).all()
    else:
        rows = jd.Samples(f"{store.prefix}/a.h5")
        assert (rows.take([4321])["tokens"][0] == values[4321, 0]).all()
    assert sum(1500 < size < 4000 for size in store.sent) > 50  # nodes, and not the pages around
    assert store.sent.count(1 << 16) <= 2

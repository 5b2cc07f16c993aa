import pickle

import boto3
import numpy as np
import pytest
from moto.server import ThreadedMotoServer

import jaxlm_data as jd
from tests.helpers import array_record, assert_same, everything, example, h5, megatron, shards
from tests.servers import Gcs, serve

TOKENS = np.random.default_rng(0).integers(0, 5000, 120_000).astype("u2")


@pytest.fixture(autouse=True)
def brief_pauses(monkeypatch):
    monkeypatch.setenv("JAXLM_DATA_RETRY_SECONDS", "30")  # a client's first request is slow
    monkeypatch.setattr("jaxlm_data.io.remote.retrying._FIRST_PAUSE", 0.002)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    shards(root / "plain", TOKENS)
    shards(root / "gzip", TOKENS, chunks=(1000,), compression="gzip")
    shards(root / "lzf", TOKENS, chunks=(1000,), compression="lzf")
    shards(root / "rows", TOKENS.reshape(-1, 3, 100), chunks=(1, 3, 100), compression="gzip")
    megatron(root / "pair", [[part] for part in np.split(TOKENS, 100)])
    np.save(root / "flat.npy", TOKENS)
    jd.write(jd.Corpus(root / "plain"), root / "records", shard_size=0.2)
    array_record(root / "foreign.array_record", [example(text=[1])])
    return root


@pytest.fixture(scope="module")
def bucket(files):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    client.create_bucket(Bucket="data")
    for path in files.rglob("*"):
        if path.is_file():
            client.put_object(
                Bucket="data", Key=str(path.relative_to(files)), Body=path.read_bytes()
            )
    yield client, {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    server.stop()


@pytest.mark.parametrize(
    "name", ["plain", "plain/*.h5", "gzip", "lzf", "pair", "flat.npy", "records"]
)
def test_every_store_gives_the_local_rows(files, bucket, name):
    local = jd.Corpus(files / name)
    with serve(files) as server, serve(files.parent, kind=Gcs) as gcs:
        for url, options in [
            (f"s3://data/{name}", bucket[1]),
            (f"{server.url}/{name}", None),
            (f"gs://{files.name}/{name}", {"token": "anon", "endpoint_url": gcs.url}),
            (f"simplecache::s3://data/{name}", {"s3": bucket[1]}),
        ]:
            corpus = pickle.loads(pickle.dumps(jd.Corpus(url, storage_options=options)))
            assert corpus.num_documents == local.num_documents
            assert_same(*(jd.Windows(c, 64).shuffle(0).take(range(20)) for c in (corpus, local)))


def test_s3_gives_stored_rows_and_its_refusals_are_named(files, bucket):
    client, options = bucket
    rows = jd.Samples("s3://data/rows", storage_options=options)
    assert_same(everything(rows), everything(jd.Samples(files / "rows")))
    for name, cause in [("absent", "does not exist"), ("foreign.array_record", "local path")]:
        with pytest.raises(jd.DataError, match=f"s3://data/{name}.*{cause}"):
            jd.Corpus(f"s3://data/{name}", storage_options=options)
    client.put_object(Bucket="data", Key="x.bin", Body=bytes(100))
    corpus = jd.Corpus("s3://data/x.bin", dtype="u2", storage_options=options)
    for body, cause in [(b"\1" * 100, "replaced"), (bytes(4), "truncated")]:
        client.put_object(Bucket="data", Key="x.bin", Body=body)
        with pytest.raises(jd.DataError, match=f"s3://data/x.bin was {cause}"):
            corpus[10:20]


def test_faults_are_retried_and_then_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_DATA_RETRY_SECONDS", "0.9")
    h5(tmp_path / "a.h5", TOKENS)
    with serve(tmp_path) as server:
        corpus = jd.Corpus(f"{server.url}/a.h5")
        server.faults = ["busy", "short", "busy"]
        assert (corpus[:100] == TOKENS[:100]).all() and not server.faults
        for fault, cause in [("busy", "503"), ("short", "short read"), ("whole", "ignores range")]:
            server.faults = [fault] * 999
            with pytest.raises(jd.DataError, match=f"{server.url}/a.h5.*{cause}"):
                corpus[:100]
        server.faults = []
        h5(tmp_path / "a.h5", TOKENS[::-1])
        with pytest.raises(jd.DataError, match="a.h5 was replaced"):
            corpus[:100]


def test_neighbours_are_merged_and_a_block_is_fetched_once(files, monkeypatch):
    with serve(files) as server:
        windows = jd.Windows(jd.Corpus(f"{server.url}/flat.npy"), 100)
        server.requests.clear()
        windows.take(range(500))
        assert len(server.requests) == 1
        rows = windows.shuffle(0, block=50, window=2)
        loader = jd.Loader(jd.Batches(rows, 10), prefetch=4)  # which is less than a window
        read = [batch["tokens"] for batch in loader]
        assert len(server.requests) <= 1 + len(rows) // 50
    singly = jd.Windows(jd.Corpus(files / "flat.npy"), 100).shuffle(0, block=50, window=2)
    monkeypatch.setattr("jaxlm_data.rows.blocks._LEAST_SHARE", 99)
    assert (np.concatenate(read) == everything(singly)["tokens"]).all()

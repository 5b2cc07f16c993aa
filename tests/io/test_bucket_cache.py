"""A cache and a config at a URL. A host is an empty folder for its local cache."""

import contextlib
import functools
import itertools
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import boto3
import fsspec
import numpy as np
import pytest
import tokenizers
from moto.server import ThreadedMotoServer

import jaxlm_data as jd
from jaxlm_data import bucket_cache, cache
from jaxlm_data.cli import main
from jaxlm_data.digests import digest
from jaxlm_data.io.finding import Systems
from tests.helpers import assert_same, flip, megatron, traced
from tests.servers import Handler, serve
from tests.table_writers import write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SQUARES = np.arange(40_000) ** 2


@pytest.fixture(autouse=True)
def new_host(tmp_path, monkeypatch, caplog):
    """Gives a function that moves to a new host, and returns one that lists what it has built."""
    numbers = itertools.count()
    caplog.set_level(logging.DEBUG, "jaxlm_data")
    monkeypatch.setattr(bucket_cache, "_PART", 1 << 15)
    monkeypatch.setattr(cache, "_options", {})
    monkeypatch.delenv("JAXLM_DATA_CACHE")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def move():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"host{next(numbers)}"))
        caplog.clear()
        return lambda: [m for m in caplog.messages if m.startswith("Building") and "took" in m]

    move()
    return move


@pytest.fixture
def bucket(start_store, monkeypatch, request):
    protocol = getattr(request, "param", "s3")
    server = start_store(protocol)
    monkeypatch.setitem(fsspec.config.conf, protocol, server.options)
    server.cache = f"{server.prefix}/cache"
    return server


def squares(url, may_build=True):
    def build():
        assert may_build
        yield from (("large", part) for part in np.split(SQUARES, 4))
        yield from {"small": np.float32([0.5, 2]), "none": np.empty(0, np.uint16)}.items()

    tables = cache.cached({"kind": "squares"}, build, url)
    assert np.array_equal(tables["large"][:], SQUARES) and tables["small"].tolist() == [0.5, 2]
    assert (tables["none"].dtype, len(tables["none"])) == (np.uint16, 0)


def local_files(pattern):
    return list(Path(os.environ["XDG_CACHE_HOME"]).rglob(pattern))


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
@pytest.mark.parametrize("hides_list", [False, True])
def test_one_host_builds_and_the_next_fetches(bucket, new_host, hides_list):
    bucket.hides_list = hides_list
    squares(bucket.cache)
    written = len(bucket.written)
    new_host()
    squares(bucket.cache, may_build=False)
    assert len(bucket.written) == written and local_files("large.bin") and not os.listdir()
    bucket.requests.clear()
    squares(bucket.cache, may_build=False)
    assert not bucket.requests


def test_a_web_server_is_read_and_never_written(bucket):
    squares(bucket.cache)
    with serve(bucket.folder) as web:
        squares(f"{web.url}/cache", may_build=False)
        with pytest.warns(UserWarning, match="only read"):
            squares(f"{web.url}/other")
        assert not web.written


def test_half_an_upload_is_not_used_and_its_host_finishes_it_later(bucket, new_host, monkeypatch):
    bucket.most_written = 9
    for _ in range(2):
        built = new_host()
        with pytest.warns(UserWarning, match="Cannot write to the cache s3://b/cache") as caught:
            squares(bucket.cache)
            cache.cached({"kind": "other"}, lambda: [("x", SQUARES)], bucket.cache)
        assert len(caught) == 1 and len(built()) == 2
    bucket.most_written = 999
    monkeypatch.setattr(cache, "_buckets", {})  # as in a new process
    squares(bucket.cache, may_build=False)
    new_host()
    squares(bucket.cache, may_build=False)


def escape_from_folder(path):
    record = json.loads(path.read_text())
    del record["digest"]
    record["tables"]["/../../../x"] = record["tables"]["small"]
    path.write_text(json.dumps(record | {"digest": digest(record)}))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*/*", lambda path: flip(path, 77)),
        ("*/*", Path.unlink),
        ("*.json", lambda path: path.write_bytes(path.read_bytes()[:-99])),
        ("*.json", lambda path: path.write_text(path.read_text().replace("<f4", "<i4"))),
        ("*.json", lambda path: path.write_bytes(b"")),
        ("*.json", escape_from_folder),
    ],
)
def test_damage_in_the_bucket_is_built_again_and_replaced(bucket, new_host, pattern, damage):
    squares(bucket.cache)
    damage(max((bucket.folder / "cache").glob(pattern)))
    built = new_host()
    with pytest.warns(UserWarning, match="squares-.* is damaged"):
        squares(bucket.cache)
    assert built() and not local_files("*.tmp")
    new_host()
    squares(bucket.cache, may_build=False)


def test_damage_on_a_hosts_disk_is_mended_from_the_bucket(bucket):
    squares(bucket.cache)
    flip(*local_files("large.bin"), 200_000)
    with pytest.warns(UserWarning, match="was damaged"):
        squares(bucket.cache, may_build=False)


def test_a_host_without_a_disk_fetches_into_memory(bucket, new_host, monkeypatch, tmp_path):
    squares(bucket.cache)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.warns(UserWarning, match="Set JAXLM_DATA_CACHE to a writable folder"):
        squares(bucket.cache, may_build=False)
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "disk"))
    squares(bucket.cache, may_build=False)


def test_an_outage_costs_one_short_wait_and_a_warning(bucket, clock):
    bucket.faults += ["busy"] * 999
    with pytest.warns(UserWarning) as caught:
        squares(bucket.cache)
        cache.cached({"kind": "other"}, lambda: [("x", SQUARES)], bucket.cache)
    assert sum("is not used for now" in str(each.message) for each in caught) == 1
    assert 10 < sum(clock.pauses) < 25 and not bucket.written


def test_a_part_that_a_racing_host_writes_again_is_still_fetched(start_store, new_host):
    class Racing:
        def send(self, path, *arguments, **headers):
            if path.suffix != ".json" and self.server.races and self.server.races.pop():
                os.utime(path, ns=(7, 7))
                headers["ETag"] = '"7"'
            return super().send(path, *arguments, **headers)

    server = start_store("s3", Racing)
    server.races = [True]
    cache.share_options("s3://b/cache", Systems(server.options), [])
    squares("s3://b/cache")
    new_host()
    squares("s3://b/cache", may_build=False)
    assert not server.races


def test_tables_are_streamed(bucket, new_host, monkeypatch):
    monkeypatch.setattr(bucket_cache, "_PART", 1 << 19)
    monkeypatch.setattr(bucket_cache, "_AT_ONCE", 2)
    squares(bucket.cache)  # for the imports
    for _ in range(2):
        new_host()
        pieces = (("x", np.full(1 << 16, i)) for i in range(48))
        run = traced(
            functools.partial(cache.cached, {"kind": "large"}, pieces.__iter__, bucket.cache)
        )
        table = run.result["x"]
        assert table[-1] == 47 and run.peak < table.nbytes / 2
    assert next(pieces)


@pytest.mark.parametrize(
    "url",
    ["s3://b/c?sig=secret", "https://me:secret@h/c", "simplecache::s3://b/c", Path("gs://b/c")],
)
def test_what_is_no_plain_url_is_refused(url, monkeypatch):
    np.save("a.npy", SQUARES)
    with pytest.raises(ValueError, match="The cache") as error:
        jd.Corpus("a.npy", cache=url)
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(url))
    with pytest.raises(ValueError, match="The cache"):
        jd.Corpus("a.npy")
    assert "secret" not in str(error.value) and os.listdir() == ["a.npy"]


def test_a_web_servers_token_goes_to_no_other_server(tmp_path):
    class Noting(Handler):
        def answer(self, *asked):
            tokens.add((self.server.url, self.headers.get("Authorization")))
            return super().answer(*asked)

    np.save(tmp_path / "a.npy", SQUARES % 9)
    tokens, options = set(), {"headers": {"Authorization": "Bearer made-up"}}
    with serve(tmp_path, kind=Noting) as own, serve(tmp_path, kind=Noting) as other:
        for server in (own, other):
            jd.Corpus(f"{own.url}/a.npy", cache=f"{server.url}/cache", storage_options=options)
    assert tokens == {(own.url, "Bearer made-up"), (other.url, None)}


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["s3://other"], {"anon": True, "key": None, "secret": None}),
        (["s3://b", "s3://other"], {"key": "reader"}),
        (["simplecache::s3://b"], {"simplecache": {"cache_storage": "blocks"}}),
        (["simplecache::s3://b"], {"cache_storage": "blocks"}),
    ],
)
def test_options_for_other_things_do_not_lock_the_cache(start_store, monkeypatch, names, options):
    class Private:
        def do_PUT(self):
            self.server.most_written = 99 * ("dummy" in self.headers.get("Authorization", ""))
            super().do_PUT()

    server = start_store("s3", Private)
    monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
    np.save(server.folder / "a.npy", SQUARES % 9)
    shutil.copytree(server.folder, server.root / "other")
    for name in names:
        given = options if name == names[-1] else None
        jd.Corpus(f"{name}/a.npy", cache="s3://b/cache", storage_options=given)
    squares("s3://b/cache")
    assert list(server.folder.glob("cache/squares-*.json"))


def test_processes_race_on_moto_with_the_corpus_options(new_host, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
    client.create_bucket(Bucket="pod")
    np.save("a.npy", np.arange(200_000) % 5)
    client.upload_file("a.npy", "pod", "a.npy")

    def corpus(url="s3://pod/cache"):
        return jd.Corpus("s3://pod/a.npy", eos_id=4, cache=url, storage_options=options)

    Path("corpus").write_bytes(pickle.dumps(corpus()))
    code = "import pickle; assert pickle.load(open('corpus', 'rb')).num_documents == 40_000"
    command, hosts = [sys.executable, "-W", "error::UserWarning", "-c", code], []
    for _ in range(2):
        new_host()
        hosts.append(subprocess.Popen(command))
    assert [host.wait() for host in hosts] == [0, 0]
    built = new_host()
    assert corpus().document_lengths.tolist() == [5] * 40_000
    assert not [line for line in built() if "documents" in line]
    with pytest.warns(UserWarning, match="no such bucket"):
        assert corpus("s3://absent/cache").num_documents == 40_000
    server.stop()


BASE = """
length: 16
batch_size: 8
steps: 30
cache: ../cache
order: greedy
size: 400000
sources:
  packed: {path: ../data/a.npy, eos_id: 0, rows: packed, weight: 1, tokenizer: ../words}
  windows: {path: ../data/ours, weight: 1, split: {weights: [9, 1], part: 0, by: content}}
  examples:
    path: ../data/a.arrow
    rows: examples
    long: drop
    weight: 1
    documents: {drop: drop.npy, shuffle: true}
  megatron: {weight: 1, megatron: {data_path: blend.txt, samples: [200000, 0, 0]}}
evals:
  held: {path: ../data/ours, rows: packed, split: {weights: [9, 1], part: 1, by: content}}
exclude: {3: {packed: [ids.txt]}}
"""


@pytest.fixture
def run(bucket, monkeypatch):
    """Fills the bucket with a run. Every table is stored, however quick it is."""
    monkeypatch.setattr(cache, "_QUICK", -1)
    monkeypatch.setattr(bucket_cache, "_PART", 1 << 23)
    root, rng = bucket.folder, np.random.default_rng(0)
    for folder in ("data", "base", "runs", "words"):
        (root / folder).mkdir()
    documents = [rng.integers(1, 9, size).tolist() for size in rng.integers(2, 20, 600)]
    np.save(root / "data/a.npy", np.concatenate([[*each, 0] for each in documents]))
    write(root / "data", "a.arrow", input_ids=documents)
    megatron(root / "base/m", [[each] for each in documents])
    jd.prepare([{"text": f"page {i} " * 5} for i in range(300)], root / "data/ours", "bytes")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(9)}, "w0")
    tokenizers.Tokenizer(words).save(str(root / "words/tokenizer.json"))
    np.save(root / "base/drop.npy", [1, 5, 7])
    (root / "base/ids.txt").write_text("\n".join(map(str, range(300))))
    (root / "base/blend.txt").write_text("1 m")
    (root / "base/base.yaml").write_text(BASE)
    (root / "runs/run.yaml").write_text("extends: ../base/base.yaml\nseed: 3")
    return f"{bucket.prefix}/runs/run.yaml"


def train(config, state=None):
    """Does all that a host does."""
    config = jd.load_config(config)
    with contextlib.closing(iter(jd.Loader(config.train, state=state))) as iterator:
        batches = list(itertools.islice(iterator, 5))
        return [*batches, config.evals["held"][0]], iterator.get_state()


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_after_plan_a_host_builds_nothing(bucket, run, new_host, tmp_path):
    expected, state = train(shutil.copytree(bucket.folder, tmp_path / "copy") / "runs/run.yaml")
    built = new_host()
    assert main(["plan", run]) == 0 and built()
    built = new_host()
    batches, saved = train(run)
    train(run, state)
    assert built() == [] and saved == state and not os.listdir()
    for batch, wanted in zip(batches, expected, strict=True):
        assert_same(batch, wanted)


def test_a_later_phase_in_a_bucket_with_the_variable(bucket, run, new_host, monkeypatch, capsys):
    monkeypatch.setenv("JAXLM_DATA_CACHE", f"{bucket.prefix}/team/")
    first, later = bucket.folder / "runs/run.yaml", bucket.folder / "runs/later.yaml"
    first.write_text(
        "extends: ../base/base.yaml\ncache: null\norder: null\nsize: null\n"
        "sources: {megatron: null}"
    )
    later.write_text("extends: run.yaml\nafter: seen\nlength: 24\nsteps: 60")
    (bucket.folder / "state.json").write_text(json.dumps(train(run)[1]))
    state, out = f"{bucket.prefix}/state.json", str(bucket.folder / "runs/seen")
    assert main(["seen", run, "--state", state, "--out", out]) == 0
    later = f"{bucket.prefix}/runs/later.yaml"
    assert main(["plan", later]) == 0
    built = new_host()
    assert train(later)[1]["step"] == 10
    assert built() == [] and not (bucket.folder / "cache").exists() and not os.listdir()
    assert main(["show", run, "--step", "0"]) == 0 and "w3" in capsys.readouterr().out


def test_the_bucket_knows_the_documents_of_a_shard_that_is_missing(bucket, new_host):
    texts = [{"text": "a" * (i % 50 + 1)} for i in range(400)]
    jd.prepare(texts, bucket.folder / "ours", "bytes", shard_size=0.005)
    lengths = jd.Corpus("s3://b/ours", cache=bucket.cache).document_lengths
    min((bucket.folder / "ours").glob("*.h5")).unlink()
    new_host()
    corpus = jd.Corpus("s3://b/ours", cache=bucket.cache, allow_missing=True)
    assert np.array_equal(corpus.document_lengths, lengths)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extends: ./x/../run.yaml", "run.yaml:1: extends: s3://b/run.yaml would extend itself"),
        ("extends: ../a.yaml", "run.yaml:1: extends: ../a.yaml leads out of s3://b."),
        ("extends: a.yaml", "s3://b/a.yaml is missing"),
        ("sources: {a: {path: a}}\nbatch_size: 1\ncache: ../c", "run.yaml:3: cache: ../c leads"),
        ("a: [", "s3://b/run.yaml:1: this is not valid YAML"),
    ],
)
def test_errors_name_the_url_and_the_line(bucket, text, words):
    (bucket.folder / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=words):
        jd.load_config("s3://b/run.yaml")


def test_a_configs_login_opens_the_files_beside_it_and_is_not_shown(start_store, tmp_path):
    server = start_store("http")
    server.login, url = "Basic", server.prefix.replace("//", "//me:secret@")
    np.save(server.folder / "a.npy", SQUARES % 99)
    np.save(tmp_path / "local.npy", SQUARES % 99)
    text = f"length: 4\nbatch_size: 2\nsources: {{a: {{path: [a.npy, {tmp_path}/local.npy]}}}}"
    (server.folder / "run.yaml").write_text(text)
    config = jd.load_config(f"{url}/run.yaml?sig=secret")
    report = jd.plan(config)
    assert len(report["sources"]["a"]["paths"]) == 2 and "secret" not in f"{report}{config.path}"
    (server.folder / "run.yaml").write_text(text + "\nexclude: {1: {a: [absent.txt]}}")
    with pytest.raises(ValueError, match="run.yaml:4.*absent.txt") as error:
        jd.load_config(f"{url}/run.yaml?sig=secret")
    assert "secret" not in str(error.value)

"""Jobs that meet each other, or whose code or input changes. No file lock works in these tests."""

import concurrent.futures
import contextlib
import datetime
import errno
import fcntl
import fractions
import functools
import json
import multiprocessing
import operator
import os
import re
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cache import cached
from jaxlm_data.io import atomic
from tests.helpers import all_documents, assert_same, documents, everything, numbered, python


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as where each host has its own locks
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("a line\n" * 40)


def prepare(function, **options):
    options = {"documents": "line", "shard_size": 70e-6, **options}
    return jd.prepare("in.txt", "out", "bytes", function=function, **options)


def held():
    assert jd.verify("out") == []
    tokens = jd.Corpus("out")[:].tolist()
    assert len(tokens) == 40
    return set(tokens)


def giving(token, at_call=None, event=None):
    """Returns a function that differs from its siblings only in what it closes over."""
    calls = []

    def function(record):
        calls.append(record)
        if len(calls) == at_call:
            event()
        return [token], [1]

    return function


def interrupt():
    raise KeyboardInterrupt


def racer(name, start):
    start.wait()
    with contextlib.suppress(jd.DataError):
        jd.prepare(f"{name}.txt", "out", "bytes", shard_size=0.002, documents="line")
        os._exit(0)
    os._exit(3)


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(("names", "codes"), [("ab", [0, 3]), ("aaa", [0, 0, 0])])
def test_jobs_that_start_at_once(tmp_path, monkeypatch, names, codes):
    context = multiprocessing.get_context("fork")
    for attempt in range(5):
        monkeypatch.chdir(tmp_path)
        os.mkdir(str(attempt))
        monkeypatch.chdir(str(attempt))
        for name in names:
            Path(f"{name}.txt").write_text(f"{name * 99}\n" * 200)
        start = context.Barrier(len(names))
        jobs = [context.Process(target=racer, args=(name, start)) for name in names]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join(60)
        assert sorted(job.exitcode for job in jobs) == codes and jd.verify("out") == []
        winner = names[[job.exitcode for job in jobs].index(0)]
        assert all_documents(jd.Corpus("out")) == [[ord(winner)] * 99 + [256]] * 200


@pytest.mark.parametrize("at_call", [1, 25, 40])
def test_a_job_that_is_overtaken_is_refused_by_name(at_call):
    rival = functools.partial(prepare, giving(2), overwrite=True)
    with pytest.raises(jd.DataError, match=f"taken over .*out: process {os.getpid()} on"):
        prepare(giving(1, at_call, rival))
    jd.prepare("in.txt", "own", "bytes", function=giving(1), documents="line")
    assert held() == {2} and list(jd.Corpus("own")) == [1] * 40


def test_a_job_on_its_first_shard_keeps_its_folder():
    def rival():
        with pytest.raises(jd.DataError, match=f"already holds.*process {os.getpid()} on"):
            jd.prepare("in.txt", "out", "bytes")

    prepare(giving(1, 1, rival))
    assert held() == {1}


def test_a_part_with_overwrite_keeps_no_shard_of_a_job_without():
    prepare(giving(1), shard=(0, 2))
    assert prepare(giving(2), shard=(1, 2), overwrite=True) is None
    prepare(giving(2), shard=(0, 2), overwrite=True)
    assert held() == {2}


def test_an_overwrite_leaves_no_old_tokenizer():
    old = jd.prepare("in.txt", "out", "characters", eos="none")
    Path("out/notes.md").touch()
    new = jd.prepare("in.txt", "out", "bytes", overwrite=True)
    assert old["assets"] and not new["assets"]
    shard = new["shards"][0]["files"][0]["name"]
    assert set(os.listdir("out")) == {".job", "manifest.json", "notes.md", shard}


def test_a_twin_that_finishes_first_does_no_harm():
    assert prepare(giving(1, 25, functools.partial(prepare, giving(1))))["documents"] == 40
    assert held() == {1} and not list(Path("out/.job").glob("*.shard-*"))


def test_an_interrupted_overwrite_keeps_no_old_shard():
    prepare(giving(1))
    with pytest.raises(KeyboardInterrupt):
        prepare(giving(2, 25, interrupt), overwrite=True)
    with pytest.raises(jd.DataError, match="unfinished"):
        jd.Corpus("out")
    prepare(giving(2))
    assert held() == {2}


def test_an_overwrite_that_could_not_begin_is_not_told_to_keep_old_shards(monkeypatch):
    def touch(path):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    prepare(giving(1))
    monkeypatch.setattr(Path, "touch", touch)
    with pytest.raises(OSError, match=r"quota exceeded.*run the same command again\.$"):
        prepare(giving(2), overwrite=True)


def test_the_parts_of_an_overwrite_keep_each_others_shards_and_no_older_ones():
    prepare(giving(1))
    for token, parts in [(2, (1, 0)), (3, (1,)), (4, (1, 0)), (5, (0, 1))]:
        done = [prepare(giving(token), overwrite=True, shard=(part, 2)) for part in parts]
        assert done[0] is None and (len(parts) == 1 or held() == {token})


def test_both_sides_of_pairs_are_overwritten_together():
    class Tokenizer:
        eos_id, decode = 0, str

        def encode(self, text):
            return token[0](text)[0] if text in ("left", "right") else list(text.encode())

    Path("in.tsv").write_text("left\tright\n")
    token = [giving(1)]
    jd.prepare("in.tsv", "out", Tokenizer(), task="pairs")
    token[0] = giving(2, 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        jd.prepare("in.tsv", "out", Tokenizer(), task="pairs", overwrite=True)
    jd.prepare("in.tsv", "out", Tokenizer(), task="pairs")
    assert jd.Corpus("out/inputs")[0] == jd.Corpus("out/targets")[0] == 2


def test_pairs_do_not_move_in_with_a_corpus():
    prepare(giving(1))
    Path("in.tsv").write_text("a\tb\n")
    with pytest.raises(jd.DataError, match="another job's corpus.*inputs and targets"):
        jd.prepare("in.tsv", "out", "bytes", task="pairs", overwrite=True)


def as_an_older_release_left_it(has_round):
    notes = {"version": 1, "files": "hdf5", "tasks": 4, "job": "0" * 32}
    Path("out/.job/job.json").write_text(json.dumps(notes))
    if not has_round:
        os.remove("out/.job/round.json")


@pytest.mark.parametrize("has_round", [False, True])
def test_an_older_releases_unfinished_job_is_refused_until_it_is_overwritten(has_round):
    with pytest.raises(KeyboardInterrupt):
        prepare(giving(1, 25, interrupt))
    as_an_older_release_left_it(has_round)
    with pytest.raises(jd.DataError, match="another release.*overwrite=True"):
        prepare(giving(2))
    prepare(giving(2), overwrite=True)
    assert held() == {2}


def test_an_older_releases_finished_folder_opens_and_is_not_written_again_unasked():
    prepare(giving(1))
    as_an_older_release_left_it(has_round=True)
    with pytest.raises(jd.DataError, match="another release"):
        prepare(giving(1))
    assert held() == {1}


def test_a_job_whose_round_is_lost_keeps_no_shard():
    with pytest.raises(KeyboardInterrupt):
        prepare(giving(1, 25, interrupt))
    os.remove("out/.job/round.json")
    with pytest.raises(jd.DataError, match="already holds.*overwrite=True"):
        prepare(giving(2))
    prepare(giving(2), overwrite=True)
    assert held() == {2}


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("content", ["a line\n" * 20 + "a", "b line\n" * 40, "a line\n" * 41])
def test_an_input_that_changes_is_refused_and_the_remedy_works(content, skip_bad):
    with pytest.raises(jd.DataError, match="in.txt changed.*overwrite=True"):
        prepare(giving(1, 15, lambda: Path("in.txt").write_text(content)), skip_bad=skip_bad)
    assert prepare(giving(1), overwrite=True)["documents"] == len(content.splitlines())


def test_the_remedy_for_a_bad_record_works():
    Path("in.txt").write_bytes(b"a line\n" * 40 + b"\xff\n")
    with pytest.raises(jd.DataError, match="skip_bad=True with overwrite=True"):
        prepare(giving(1))
    assert prepare(giving(1), skip_bad=True, overwrite=True)["skipped_bad"] == 1


def look_up(record, table, *, scale=1):
    return [int(table["id"]) * scale], [1]


def with_setting(value):
    return functools.partial(look_up, table={"id": 1, "setting": value})


def defined(source):
    names = {"__name__": "mine", "functools": functools}
    exec(source, names)
    return names["it"]


def in_inherited_slot(value):
    thing = type("Child", (type("Base", (), {"__slots__": ("a",)}),), {"__slots__": ()})()
    thing.a = value
    return thing


def callable_object(source, token=1):
    names = {"__name__": "mine"}
    exec(f"class Fn:\n def __call__(self, record): return [self.token + {source}], [1]", names)
    fn = names["Fn"]()
    fn.token, fn.itself, fn.pattern = token, fn, re.compile("a")
    return fn


@pytest.mark.parametrize(
    "make",
    [
        lambda n: callable_object(n),
        lambda n: callable_object(0, token=n),
        lambda n: callable_object(0, token=n).__call__,
        lambda n: functools.partial(look_up, table={"id": n}),
        lambda n: functools.partial(look_up, table={"id": np.array(n)}),
        lambda n: functools.partial(look_up, table={"id": 1, "words": {"a", n}}),
        lambda n: with_setting(jnp.arange(3) * n),
        lambda n: with_setting(np.array([str(n)], object)),
        lambda n: with_setting(np.array([n], "datetime64[D]")),
        lambda n: with_setting(datetime.date(2020, 1, n)),
        lambda n: with_setting(fractions.Fraction(n, 3)),
        lambda n: with_setting(slice(n)),
        lambda n: with_setting((int, float)[n - 1]),
        lambda n: with_setting(operator.itemgetter(n)),
        lambda n: with_setting(f"Question {n}: {{}}".format),
        lambda n: with_setting(re.compile(str(n)).sub),
        lambda n: with_setting(in_inherited_slot(n)),
        lambda n: with_setting(defined(f"it = functools.cache(lambda: {n})")),
        lambda n: with_setting(defined(f"class it: a = property(lambda self: {n})")),
        lambda n: with_setting(defined(f"class it: a = staticmethod(lambda: {n})")),
    ],
)
def test_edited_code_or_settings_are_another_job(make):
    assert prepare(make(1)) == prepare(make(1))
    with pytest.raises(jd.DataError, match="other code.*overwrite=True"):
        prepare(make(2))


def test_an_edited_kind_of_rows_is_another_job():
    def kind(row):
        names = {"__name__": "mine", "jd": jd}
        body = f"rows['tokens'][rows['tokens'] == {row}] = 0; return rows"
        exec(f"class Kind(jd.Transform):\n def apply(self, rows, keys): {body}", names)
        return names["Kind"](numbered(1000))

    assert jd.write(kind(1), "out") == jd.write(kind(1), "out")
    with pytest.raises(jd.DataError, match="other code"):
        jd.write(kind(2), "out")


def test_code_has_one_digest_in_every_process():
    script = """if True:
        import functools, threading
        from jaxlm_data.jobs.identity import code_digest
        class Fn:
            words = {"a", "b", "c"}
            def __call__(self, record, table): return record in {"d", "e", "f"}
        fn = Fn()
        fn.lock = threading.Lock()
        print(code_digest(functools.partial(fn, table=dict.fromkeys(Fn.words))))"""
    seeds = ({**os.environ, "PYTHONHASHSEED": str(seed)} for seed in range(3))
    assert len({python("-c", script, env=environment) for environment in seeds}) == 1


@pytest.mark.parametrize(
    ("function", "token"),
    [
        (lambda record, offset=5: ([offset], [1]), 5),
        (functools.partial(lambda record, offset: ([offset], [1]), offset=6), 6),
        (lambda record, **options: ([len(options)], [1]), 0),
        (lambda record, tok: ([tok.eos_id], [1]), 256),
        (lambda record, tokenizer=None: ([tokenizer.eos_id], [1]), 256),
        (lambda record, less=6, *, tokenizer: ([tokenizer.eos_id - less], [1]), 250),
        (functools.partial(lambda record, tokenizer: ([tokenizer], [1]), tokenizer=7), 7),
    ],
)
def test_a_function_gets_the_tokenizer_only_if_it_asks(function, token):
    prepare(function)
    assert held() == {token}


def count_in_turns(folder):
    for _ in range(50):
        with atomic.Turn(folder / "turns"):
            (folder / "count").write_text(str(int((folder / "count").read_text()) + 1))


def test_turns_exclude_each_other_and_outlive_the_dead(tmp_path, monkeypatch):
    (tmp_path / "count").write_text("0")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(count_in_turns, [tmp_path] * 4))
    script = (
        "import os, pathlib, jaxlm_data.io.atomic as t; t.Turn(pathlib.Path('turns')).__enter__()"
    )
    python("-c", script)
    count_in_turns(tmp_path)
    monkeypatch.setattr(atomic, "_LONGEST_TURN", 0.05)
    with atomic.Turn(tmp_path / "turns") as stalled:
        count_in_turns(tmp_path)
        with pytest.raises(TimeoutError):
            stalled.renew()
    assert (tmp_path / "count").read_text() == "300"


def test_the_cache_needs_no_lock_and_renames_no_folder(tmp_path, monkeypatch):
    def files_only(rename):
        return lambda old, new: pytest.fail("a folder") if os.path.isdir(old) else rename(old, new)

    def build(rival):
        yield "x", np.arange(3)
        if rival:
            assert cached({"kind": "k"}, lambda: build(False), tmp_path)["x"].sum() == 15
        yield "x", np.arange(3, 6)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, files_only(getattr(os, name)))
    for make in (lambda: build(True), None):
        assert cached({"kind": "k"}, make, tmp_path)["x"].tolist() == list(range(6))
    assert sorted(path.name for path in tmp_path.glob("k-*/*")) == ["entry.json", "x.bin"]


def written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of writes")
@pytest.mark.parametrize("compress", [False, True])
def test_a_large_hdf5_shard_is_written_once(compress):
    docs = documents(np.arange(2200))
    corpus = jd.Corpus.from_documents(docs, loss_mask=[doc % 3 > 0 for doc in docs])
    pairs = jd.Pairs(corpus, corpus, 300, 500, target_prefix=[1])
    backwards = pairs.map(lambda rows: {"extra": rows["mask"], "tokens": rows["tokens"]})
    for name, source in {"corpus": corpus, "pairs": pairs, "backwards": backwards}.items():
        before = written()
        (shard,) = jd.write(source, name, "hdf5", compress=compress)["shards"]
        assert written() - before < 1.1 * shard["files"][0]["bytes"] + 10**5
        with h5py.File(f"{name}/{shard['files'][0]['name']}") as file:
            assert (file["data"].chunks is not None) == compress
            assert name != "corpus" or (file["data"][:] == corpus[:]).all()
    assert_same(
        *(everything(jd.Windows(c, 99, segments=True)) for c in (jd.Corpus("corpus"), corpus))
    )
    assert_same(everything(jd.Samples("pairs")), everything(pairs))
    assert_same(everything(jd.Samples("backwards")), everything(backwards))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("tokens", [150_000, 900_000])
def test_a_disk_that_fills_at_any_point_is_an_error(monkeypatch, compress, tokens):
    corpus = jd.Corpus.from_documents([np.random.default_rng(0).integers(0, 50_000, tokens)])
    pwrite, room = os.pwrite, [0]

    def filling(*arguments):
        room[0] -= 1
        if room[0] < 0:
            raise OSError(28, "No space left on device")
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", filling)
    for writes in (0, 1, 2, 3, 5, 20, 38, 10**6):
        room[0] = writes
        try:
            jd.write(corpus, "out", "hdf5", compress=compress)
            break
        except OSError as error:
            assert "No space left" in str(error) and os.listdir("out") == [".job"]
    assert writes > 2 and (jd.Corpus("out")[:] == corpus[:]).all()

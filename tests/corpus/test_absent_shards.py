"""Lost and missing shards, against lists of documents whose ids are their places."""

import itertools
import json
import pickle
import re
import shutil

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.io.checksums import checking_every_read
from tests.helpers import ROOT, all_documents, documents, everything, flip, h5
from tests.servers import serve

FORMATS = ["hdf5", "array_record"]
STEPS = r"Restore.*jaxlm-data seen run.yaml.*after: PATH.*lost: \[{}\].*docs/guides/resume.md"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "cache"))


def write(folder, format="hdf5", longest=12, start=1, column=None, count=80):
    """Writes shards of about 100 tokens. Returns the documents."""
    lengths = np.random.default_rng(longest).integers(2, longest, count)
    docs = documents(lengths, start + 1000)
    columns = {column: [doc % 3 // 2 + (doc == doc[-1]) > 0 for doc in docs]} if column else {}
    size = 200e-6 if format == "hdf5" else 250e-6
    jd.write(jd.Corpus.from_documents(docs, **columns), folder, format, shard_size=size)
    return [doc.tolist() for doc in docs]


def shard_of(folder, number):
    """Returns a shard's name, its range of positions and its range of documents."""
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    tokens, docs = (np.cumsum([0, *(s[key] for s in shards)]) for key in ("tokens", "documents"))
    number %= len(shards)
    name = shards[number]["files"][0]["name"]
    return name, range(*tokens[number : number + 2]), range(*docs[number : number + 2])


def remove(folder, name):
    for path in folder.glob(f"{name.partition('.')[0]}.*"):
        path.unlink()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fate", ["gone", "truncated", "there"])
@pytest.mark.parametrize(("number", "column"), [(0, None), (2, "loss_mask"), (-1, "labels")])
def test_a_lost_shard_leaves_placeholders(tmp_path, format, fate, number, column):
    docs = write(folder := tmp_path / "web", format, column=column)
    name, places, numbers = shard_of(folder, number)
    whole = jd.Corpus(folder)
    values, state = whole.read(column or "tokens", slice(None)), first_state(whole)
    if fate == "gone":
        remove(folder, name)
    elif fate == "truncated":
        (folder / name).write_bytes(b"half")
    corpus = jd.Corpus(folder, lost=[name])
    for each in (corpus, pickle.loads(pickle.dumps(corpus))):
        assert all_documents(each) == [[] if i in numbers else d for i, d in enumerate(docs)]
        assert (each.read(column or "tokens", slice(None)) == np.delete(values, places)).all()
    index = everything(jd.Examples(corpus.drop([40]), 16))["index"]
    assert index.tolist() == [i for i in range(len(docs)) if i not in numbers and i != 40]
    with pytest.raises(jd.ResumeError, match="fewer tokens"):
        jd.Batches(jd.Windows(corpus, 4), 2).check(state)
    jd.write(corpus, tmp_path / "copy")
    assert all_documents(jd.Corpus(tmp_path / "copy")) == all_documents(corpus)


def first_state(corpus):
    return jd.Batches(jd.Windows(corpus, 4), 2).state(1)


@pytest.fixture
def pages(tmp_path):
    """A folder with a manifest of version 1, and metadata."""
    return shutil.copytree(ROOT / "tests/releases/25369c0/folders/pages", tmp_path / "pages")


def test_an_old_folder_keeps_its_metadata_however_it_is_named(pages):
    whole = jd.Corpus(pages)
    docs, scores, files = all_documents(whole), whole.metadata("score").astype(float), whole.files
    name, _, numbers = shard_of(pages, 1)
    remove(pages, name)
    scores[numbers] = np.nan
    with serve(pages.parent) as server:
        for paths in (pages, pages / "*.h5", pages.parent / "pag*", files, f"{server.url}/pages"):
            corpus = jd.Corpus(paths, lost=name)
            assert all_documents(corpus) == [[] if i in numbers else d for i, d in enumerate(docs)]
            np.testing.assert_array_equal(corpus.metadata("score"), scores)
            with pytest.raises(jd.DataError, match=STEPS.format(name)):
                jd.Corpus(paths)
    assert all_documents(jd.Corpus(pages / "shard-00000*.h5", lost=name)) == docs[: numbers.start]


def test_a_name_means_one_shard(tmp_path):
    folders = [tmp_path / "web", tmp_path / "web-2"]
    first, second = write(folders[0]), write(folders[1], start=5000)
    name, _, numbers = shard_of(folders[0], 1)
    expected = first + [[] if i in numbers else d for i, d in enumerate(second)]
    with pytest.raises(jd.DataError, match=f"may mean .* as in web/{name}"):
        jd.Corpus(folders, lost=[name])
    for spelled in (f"web-2/{name}", folders[1] / name, f"../web-2/{name}"):
        assert all_documents(jd.Corpus(folders, lost=[spelled])) == expected
    remove(folders[1], name)
    assert all_documents(jd.Corpus(folders, lost=[name])) == expected
    with pytest.raises(jd.DataError, match=STEPS.format(name)):
        jd.Corpus(folders, lost=[f"web/{name}"])
    with pytest.raises(jd.DataError, match=f"no shard of this corpus.* such as {name}"):
        jd.Corpus(folders, lost=["shard-1.h5"])
    with pytest.raises(jd.DataError, match="every shard"):
        jd.Corpus(folders[0], lost=jd.Corpus(folders[0]).files)
    with pytest.raises(TypeError, match="names of shards"):
        jd.Corpus(folders, lost=[1])
    with pytest.raises(jd.DataError, match="only for folders that jaxlm_data wrote"):
        jd.Corpus(h5(tmp_path / "other/a.h5", np.arange(9)).parent, lost=["a.h5"])


def test_documents_that_were_never_counted_cannot_keep_their_numbers(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000, 1400))
    jd.write(jd.Corpus(tmp_path / "a.npy"), tmp_path / "flat", "hdf5", shard_size=200e-6)
    first, *others = jd.Corpus(tmp_path / "flat").files
    assert jd.Corpus(tmp_path / "flat", lost=first)[:].tolist() == list(range(1100, 1400))
    with pytest.raises(jd.DataError, match="give the other shards as a list"):
        jd.Corpus(tmp_path / "flat", lost=first, eos_id=1200)
    assert jd.Corpus(others, eos_id=1200).num_documents == 2


def parts_of(corpus):
    yield from corpus.split(95, 5)
    for share in range(12, 90, 7):
        yield from corpus.split(share, 100 - share)
        yield corpus.subset(f"0.{share}-1")
        yield from corpus.subset("0.61-0.93,0.07-0.5").split(share, 100 - share)
    yield from corpus.split(3, 1, 1, 1, 3)


@pytest.mark.parametrize(("longest", "count"), [(12, 80), (230, 12)])
def test_fractions_keep_their_tokens(tmp_path, longest, count):
    """The long documents lie in several shards."""
    write(folder := tmp_path / "web", longest=longest, count=count)
    whole = jd.Corpus(folder)
    before = [part[:].tolist() for part in parts_of(whole)]
    total = len(whole.files)
    for numbers in [*([n] for n in range(total)), [1, 2], [0, total - 1]]:
        names, places, _ = zip(*(shard_of(folder, n) for n in numbers), strict=True)
        gone = {place + 1001 for place in itertools.chain(*places)}
        corpus = jd.Corpus(folder, lost=names, cache=tmp_path / "empty")
        after = [part[:].tolist() for part in parts_of(corpus)]
        assert after == [[token for token in part if token not in gone] for part in before]


def test_a_fraction_of_a_selection_is_refused_after_a_loss(tmp_path):
    write(folder := tmp_path / "web")
    name, places, _ = shard_of(folder, 1)
    before = jd.Corpus(folder).shuffle(0).split(3, 1)[0][:].tolist()
    twice = jd.Corpus(folder).split(7, 3)[0].split(3, 1)[1][:].tolist()
    remove(folder, name)
    corpus = jd.Corpus(folder, lost=name)
    for view in (corpus.shuffle(0), corpus.split(3, 7)[0]):  # whose cut lay somewhere in the shard
        with pytest.raises(ValueError, match="allow_missing=True in place of lost"):
            view.split(3, 1)
    assert corpus.split(7, 3)[0].split(3, 1)[1][:].tolist() == twice
    part = jd.Corpus(folder, allow_missing=True).shuffle(0).split(3, 1)[0]
    kept = [token for token in before if token - 1001 not in places]
    assert corpus.select(part.document_ids)[:].tolist() == kept


def test_lost_is_a_key_of_a_config(tmp_path):
    docs = write(tmp_path / "web")
    name, places, _ = shard_of(tmp_path / "web", 1)
    remove(tmp_path / "web", name)

    def load(source):
        (tmp_path / "run.yaml").write_text(
            f"{{length: 4, batch_size: 1, sources: {{a: {source}}}}}"
        )
        return jd.load_config(tmp_path / "run.yaml")

    rows = load(f"{{path: web, lost: [web/{name}], targets: false, shuffle: false}}").train
    tokens = np.concatenate([rows[step]["tokens"][0] for step in range(40)])
    assert tokens.tolist() == np.delete(np.concatenate(docs), places)[:160].tolist()
    with pytest.raises(ValueError, match="allow_missing: unknown key"):
        load("{path: web, allow_missing: true}")
    files = f"path: web, lost: {name}"
    with pytest.raises(ValueError, match="all the tokens of its part were in lost shards"):
        load(f"{{{files}, subset: 0.25-0.3}}")
    with pytest.raises(ValueError, match="a lost shard would move them"):
        load(f"{{rows: pairs, {files}, target: {{{files}}}, subset: 0-0.5}}")


def spans_of(rows):
    indices = np.arange(len(rows))
    spans = rows.spans(indices, 0 * indices)
    return spans.start.tolist(), spans.stop.tolist()


def run_of(rows, **options):
    return jd.Batches(rows.shuffle(1), 2, **options)


NEED_ONLY_THE_MANIFEST = {
    "windows": lambda corpus: jd.Windows(corpus, 8),
    "segments": lambda corpus: jd.Windows(corpus, 8, segments=True),
    "subset": lambda corpus: jd.Windows(corpus.subset("0.3-0.9"), 8, segments=True),
    "split": lambda corpus: jd.Windows(corpus.split(9, 1)[0], 8, segments=True),
    "packed elsewhere": lambda corpus: jd.Packed(corpus.split(8, 2)[1].shuffle(0), 16),
}
NEED_THE_CACHE = {
    "packed": lambda corpus: jd.Packed(corpus, 16),
    "examples": lambda corpus: jd.Examples(corpus, 8, long="drop"),
    "drop": lambda corpus: jd.Windows(corpus.drop([70]), 8),
    "shuffle": lambda corpus: jd.Windows(corpus.subset("0-0.8").shuffle(2), 8),
    "cut inside": lambda corpus: jd.Windows(corpus.split(3, 7)[1], 8),
}


@pytest.mark.parametrize(
    ("format", "column"), [("hdf5", None), ("array_record", "loss_mask"), ("hdf5", "labels")]
)
@pytest.mark.parametrize("kind", [*NEED_ONLY_THE_MANIFEST, *NEED_THE_CACHE])
def test_a_run_is_rebuilt_without_a_shard(tmp_path, format, column, kind):
    write(folder := tmp_path / "web", format, column=column)
    name, places, _ = shard_of(folder, 1)
    assert int(0.3 * len(jd.Corpus(folder))) in places
    make, exclude = (NEED_ONLY_THE_MANIFEST | NEED_THE_CACHE)[kind], {1: [2, 75]}
    rows = make(jd.Corpus(folder))
    run = run_of(rows, exclude=exclude)
    spans, state, ranges = spans_of(rows), run.state(3), rows.corpus.ranges
    (folder / name).rename(tmp_path / name)
    for cache in (None, tmp_path / "empty"):
        corpus = jd.Corpus(folder, allow_missing=True, cache=cache)
        assert corpus.store.missing == (str(folder / name),)
        if cache and kind in NEED_THE_CACHE:
            with pytest.raises(jd.DataError, match="document ends, and they are in no cache. Give"):
                make(corpus)
            continue
        again = run_of(rows := pickle.loads(pickle.dumps(make(corpus))), exclude=exclude)
        assert (spans_of(rows), rows.corpus.ranges) == (spans, ranges)
        again.check(state)
        run.check(again.state(3))
        with pytest.raises(jd.ResumeError, match="seed"):
            jd.Batches(rows.shuffle(2), 2, exclude=exclude).check(state)
        with pytest.raises(jd.DataError, match=f"{name} is missing.*tokens cannot be read"):
            corpus[places[0]]


@pytest.mark.parametrize(("longest", "count"), [(12, 80), (230, 12)])
def test_guessed_ends_are_right_elsewhere_and_never_given_out(tmp_path, longest, count):
    docs = write(folder := tmp_path / "web", longest=longest, count=count)
    ends = np.cumsum([0, *map(len, docs)])
    for number in range(len(jd.Corpus(folder).files)):
        name, places, _ = shard_of(folder, number)
        (folder / name).rename(tmp_path / name)
        corpus = jd.Corpus(folder, allow_missing=True, cache=tmp_path / f"cache{number}")
        for i in range(len(docs)):
            if places.start <= ends[i] and ends[i + 1] <= places.stop:
                with pytest.raises(jd.DataError, match="in no cache"):
                    corpus.document_bounds([i])
            else:
                assert np.ravel(corpus.document_bounds([i])).tolist() == ends[i : i + 2].tolist()
        (tmp_path / name).rename(folder / name)
        assert all_documents(jd.Corpus(folder, cache=tmp_path / f"cache{number}")) == docs


def test_tables_are_found_from_whichever_opening_made_them(tmp_path):
    write(folder := tmp_path / "web", column="loss_mask")
    first, second = (shard_of(folder, number)[0] for number in (0, 2))
    remove(folder, first)
    spans = spans_of(jd.Packed(jd.Corpus(folder, lost=first), 16))
    (folder / second).touch()
    assert jd.Corpus(folder, lost=first).num_documents == 80  # newer bounds, with no packing
    remove(folder, second)
    moved = folder.rename(tmp_path / "moved")
    assert spans_of(jd.Packed(jd.Corpus(moved, lost=first, allow_missing=True), 16)) == spans


def test_another_corpus_is_refused_although_a_shard_is_missing(tmp_path, pages):
    write(tmp_path / "a")
    write(tmp_path / "b", start=2)
    state = first_state(jd.Corpus(tmp_path / "a"))
    for folder in "ab":  # whose manifests say which columns there were
        for path in (tmp_path / folder).glob("*.h5"):
            path.unlink()
    jd.Batches(jd.Windows(jd.Corpus(tmp_path / "a", allow_missing=True), 4), 2).check(state)
    with pytest.raises(jd.ResumeError, match="other content"):
        jd.Batches(jd.Windows(jd.Corpus(tmp_path / "b", allow_missing=True), 4), 2).check(state)

    whole = jd.Corpus(pages)
    state, scores = first_state(whole), whole.metadata("score")
    remove(pages, shard_of(pages, 1)[0])
    corpus = jd.Corpus(pages, allow_missing=True)
    jd.Batches(jd.Windows(corpus, 4), 2).check(state)
    assert (corpus.metadata("score") == scores).all()
    with pytest.raises(jd.DataError, match="values of 'score', and they are in no cache"):
        jd.Corpus(pages, allow_missing=True, cache=tmp_path / "empty").metadata("score")
    listed = pages / "manifest.json"
    listed.write_text(re.sub(r'("sha256": ")....', r"\g<1>0000", listed.read_text()))
    with pytest.raises(jd.ResumeError, match="other content in its shards"):
        jd.Batches(jd.Windows(jd.Corpus(pages, allow_missing=True), 4), 2).check(state)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["gone", "truncated", "flipped"])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("is_remote", [False, True])
def test_each_error_gives_the_steps(tmp_path, format, fault, is_open, is_remote):
    write(folder := tmp_path / "web", format)
    name, places, _ = shard_of(folder, 1)
    path = folder / name
    part = jd.Corpus(folder).streams["tokens"].column.parts[1]
    with serve(tmp_path) as server, checking_every_read():
        where = f"{server.url}/web" if is_remote else folder
        corpus = jd.Corpus(where) if is_open else None
        if fault == "flipped":
            flip(path, part.array.offset or 150)
        elif fault == "truncated":
            path.write_bytes(path.read_bytes()[:100])
        else:
            path.unlink()
        with pytest.raises(jd.DataError, match=STEPS.format(name)) as error:
            (corpus or jd.Corpus(where))[places.start : places.stop]
    assert str(error.value).count("jaxlm-data seen") == 1


@pytest.mark.parametrize(
    "keys", ["", "rows: packed, split: {weights: [4, 1], part: 0, by: content}, "]
)
def test_the_steps_lead_on(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "web")
    name, places, _ = shard_of(tmp_path / "web", 2)
    run = f"length: 16\nbatch_size: 2\nsources: {{web: {{{keys}path: web, repeat: 1}}}}\n"
    (tmp_path / "run.yaml").write_text(run)

    def scored(batches, steps):
        return [t for i in steps for t in batches[i]["targets"][batches[i]["mask"] == 1].tolist()]

    train = jd.load_config("run.yaml").train
    (tmp_path / "state.json").write_text(json.dumps(train.state(5)))
    unread = [t for t in scored(train, range(5, len(train))) if t - 1001 not in places]
    remove(tmp_path / "web", name)
    assert main(["seen", "run.yaml", "--state", "state.json", "--out", "seen"]) == 0
    later = f"extends: run.yaml\nafter: seen\nsources: {{web: {{lost: [{name}]}}}}"
    (tmp_path / "later.yaml").write_text(later)
    train = jd.load_config("later.yaml").train
    after = scored(train, range(5, len(train)))
    assert sorted(after) == sorted(unread)

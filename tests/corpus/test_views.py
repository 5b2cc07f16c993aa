"""Views of documents, against a model that keeps a list of (number, positions) for them."""

import pickle

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.corpus import choices, views
from tests.helpers import all_documents, assert_same, documents, everything, h5

LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=12).filter(sum)
SUBSETS = {"0.25-0.75": [(0.25, 0.75)], "0.5-1,0-0.25": [(0.5, 1), (0, 0.25)], "0-1": [(0, 1)]}


def model_of(lengths):
    return [(i, list(map(int, places))) for i, places in enumerate(documents(lengths, 0))]


def cut(model, ranges):
    result = []
    for start, stop in ranges:
        at = 0
        for number, places in model:
            kept = [place for i, place in enumerate(places, at) if start <= i < stop]
            if kept or (not places and (start < at <= stop or at == start == 0)):
                result.append((number, kept))
            at += len(places)
    return result


def step(data, corpus, model, may_cut):
    n, size = len(model), len(corpus)
    kinds = ["select", "mask", "drop", "shuffle"] + ["subset", "split"] * (may_cut and size > 3)
    kind, places = data.draw(st.sampled_from(kinds)), st.integers(0, n - 1)
    if kind == "select":
        which = data.draw(st.lists(places, min_size=1, max_size=12))
        return kind, corpus.select(which), [model[i] for i in which]
    if kind == "mask":
        which = data.draw(st.sets(places, min_size=1))
        mask = [i in which for i in range(n)]
        return kind, corpus.select(mask), [model[i] for i in sorted(which)]
    if kind == "drop":
        which = data.draw(st.lists(places, max_size=n - 1))
        return kind, corpus.drop(which), [model[i] for i in range(n) if i not in which]
    if kind == "shuffle":
        seed = data.draw(st.integers(0, 3))
        order = jd.Corpus.from_documents([[i] for i in range(n)]).shuffle(seed)[:].tolist()
        assert sorted(order) == list(range(n))
        return kind, corpus.shuffle(seed), [model[i] for i in order]
    if kind == "subset":
        spec = data.draw(st.sampled_from(list(SUBSETS)))
        ranges = [(int(size * a), int(size * b)) for a, b in SUBSETS[spec]]
        return kind, corpus.subset(spec), cut(model, ranges)
    try:
        head, tail = corpus.split(1, 1)
    except ValueError:
        assume(False)
    if data.draw(st.booleans()):
        return kind, head, cut(model, [(0, len(head))])
    return kind, tail, cut(model, [(len(head), size)])


def composed(data, corpus, model):
    kind = None
    for _ in range(data.draw(st.integers(1, 4))):
        # Two cuts in a row are one cut of what lies below, and may share out empty documents anew.
        may_cut = kind not in ("subset", "split") or all(places for _, places in model)
        before = corpus
        done, corpus, model = step(data, corpus, model, may_cut)
        kind = kind if corpus is before else done
    return corpus, model


def check(data, view, model, tokens):
    flat = [place for _, places in model for place in places]
    for each in (view, pickle.loads(pickle.dumps(view))):
        assert all_documents(each) == [tokens[places].tolist() for _, places in model]
        assert each.document_ids.tolist() == [number for number, _ in model]
        assert each.document_lengths.tolist() == [len(places) for _, places in model]
        assert (len(each), each.num_documents) == (len(flat), len(model))
        assert (each.fingerprint, repr(each)) == (view.fingerprint, repr(view))
    start, stop = sorted(data.draw(st.integers(0, len(flat))) for _ in range(2))
    assert [i for a, b in view.in_whole(start, stop) for i in range(a, b)] == flat[start:stop]
    edges = sorted(data.draw(st.sets(st.integers(0, len(tokens)), max_size=6)))
    starts, stops = np.array(edges[: len(edges) // 2 * 2], np.int64).reshape(-1, 2).T
    wanted = {i for a, b in zip(starts, stops, strict=True) for i in range(a, b)}
    found = list(zip(*view.from_whole(starts, stops), strict=True))
    assert all(a < b for a, b in found)
    shown = [i for i, place in enumerate(flat) if place in wanted]
    assert [i for a, b in found for i in range(a, b)] == shown


KINDS = [
    lambda c: jd.Windows(c, 4, overlap=1),
    lambda c: jd.Windows(c, 3, segments=True),
    lambda c: jd.RandomWindows(c, 2, seed=0, segments=True),
    lambda c: jd.Packed(c, 4, long="fold"),
    lambda c: jd.Examples(c, 4, long="truncate"),
    lambda c: jd.Pairs(c, c, input_length=4, target_length=3),
    lambda c: jd.Zip(a=jd.Examples(c, 4, long="drop"), b=jd.Examples(c, 3, long="drop")),
    lambda c: jd.SpanCorrupted(c, 8, sentinel_id=999, eos_id=1000, seed=0),
    lambda c: jd.Masked(jd.Windows(c, 4, targets=False), mask_id=99, vocab_size=99, seed=0),
]


def check_rows(view, copy):
    for kind in KINDS:
        try:
            expected = kind(copy)
        except ValueError:
            with pytest.raises(ValueError):
                kind(view)
            continue
        is_cut = view.document_lengths < view.whole.document_lengths[view.document_ids]
        if (
            isinstance(expected, jd.Examples | jd.Zip)
            and "loss_mask" in view.columns
            and any(is_cut)
        ):
            with pytest.raises(ValueError, match="cuts document"):
                kind(view)
            continue
        assert len(kind(view)) == len(expected)
        some = range(min(len(expected), 50))
        ours, theirs = kind(view).take(some), expected.take(some)
        for name in theirs:
            if name.endswith("index"):
                theirs[name] = view.document_ids[theirs[name]]
        assert_same(ours, theirs)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(views, "_AT_ONCE", 5)
    monkeypatch.setattr(choices, "_AT_ONCE", 8)
    monkeypatch.setattr(choices, "_MOST_SEARCHED", 2)


@settings(max_examples=300)
@given(LENGTHS, st.sampled_from([None, "loss_mask", "labels"]), st.data())
def test_stacked_views_of_memory_match_the_model(lengths, column, data):
    tokens = np.arange(sum(lengths)) + 1
    values = tokens % 3 % 2 if column == "loss_mask" else tokens + 500

    def corpus_of(model):
        beside = {column: [values[places] for _, places in model]} if column else {}
        return jd.Corpus.from_documents([tokens[places] for _, places in model], **beside)

    view, model = composed(data, corpus_of(model_of(lengths)), model_of(lengths))
    check(data, view, model, tokens)
    check_rows(view, corpus_of(model))


@given(st.lists(st.integers(1, 6), min_size=2, max_size=12), st.booleans(), st.data())
def test_stacked_views_of_files_match_the_model(tmp_path_factory, lengths, is_cached, data):
    folder, tokens = tmp_path_factory.mktemp("views"), np.arange(sum(lengths)) + 1
    tokens[np.cumsum(lengths)[:-1] - 1] = 0  # the last document has no EOS
    for i, part in enumerate(np.array_split(tokens, 2)):
        h5(folder / f"{i}.h5", part)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm_data.cache._SMALL", -1 if is_cached else 1 << 20)
        view, model = composed(data, jd.Corpus(folder, eos_id=0), model_of(lengths))
        check(data, view, model, tokens)
        check_rows(view, jd.Corpus.from_documents(all_documents(view)))


@settings(max_examples=30)
@given(LENGTHS, st.sampled_from(["hdf5", "array_record"]), st.data())
def test_a_written_view_has_its_documents(tmp_path_factory, lengths, format, data):
    docs = documents(lengths)
    corpus = jd.Corpus.from_documents(docs, loss_mask=[each % 2 for each in docs])
    view, _ = composed(data, corpus, model_of(lengths))
    assume(len(view))
    folder = tmp_path_factory.mktemp("written")
    jd.write(view, folder, format, shard_size=2e-5)
    assert all_documents(jd.Corpus(folder)) == all_documents(view)
    assert jd.Corpus(folder).read("loss_mask", slice(None)).tolist() == (view[:] % 2).tolist()


@pytest.fixture
def alike(tmp_path, monkeypatch):
    """So many equal documents that no sample of the tokens tells two selections apart."""
    monkeypatch.setattr(views, "_AT_ONCE", 1 << 16)
    return jd.Corpus(h5(tmp_path / "a.h5", np.tile([1, 2, 3, 0], 200_000)), eos_id=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("then", [lambda c: c, lambda c: c.shuffle(0).subset("0-0.9")])
def test_selections_that_differ_by_one_document_are_told_apart(alike, kind, then):
    one, other = then(alike.drop([70_001])), then(alike.drop([70_002]))
    assert one.fingerprint != other.fingerprint
    assert repr(one) != repr(other)
    steps = iter(jd.Loader(jd.Batches(kind(one), 2)))
    next(steps)
    state = steps.get_state()
    steps.close()
    assert jd.plan(jd.Batches(kind(one), 2), resume=state)["resume"]["ok"]
    assert "selection" in jd.plan(jd.Batches(kind(other), 2), resume=state)["resume"]["reason"]


def test_a_selection_is_known_by_its_documents_not_by_its_steps(alike):
    direct = alike.select(np.arange(2, 200_000))
    assert alike.drop([0]).drop([0]).fingerprint == direct.fingerprint
    assert alike.drop([]) is alike
    assert "selection" not in alike.subset("0-0.5").describe()


def test_jobs_and_packings_of_two_selections_are_not_mixed(alike, tmp_path):
    assert alike.drop([1]).cache_key("packing") != alike.drop([2]).cache_key("packing")
    jd.write(alike.drop([1]), tmp_path / "out", "hdf5", shard=(0, 2), shard_size=0.2)
    with pytest.raises(jd.DataError, match="already holds"):
        jd.write(alike.drop([2]), tmp_path / "out", "hdf5", shard=(1, 2), shard_size=0.2)


def test_pickles_are_small_and_views_are_cached(alike, monkeypatch):
    half = np.random.default_rng(0).random(200_000) < 0.5
    for view, most in [(alike.drop([5, 9]).shuffle(1), 2000), (alike.select(half), 27_000)]:
        first = everything(jd.Windows(view, 64))
        sent = pickle.dumps(view)
        assert len(sent) < most
        with monkeypatch.context() as patch:
            patch.setattr(views.Selection, "_build", None)
            assert_same(everything(jd.Windows(pickle.loads(sent), 64)), first)


def test_a_view_does_not_change_with_the_array_that_chose_it():
    which = np.array([1, 0], np.uint32)
    view = jd.Corpus.from_documents([[1], [2]]).select(which)
    which[:] = 0
    assert view[:].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.select([]), "keeps none"),
        (lambda c: c.drop([0, 1]), "leaves none"),
        (lambda c: c.select([2]), "from 0 to 1, but got 2"),
        (lambda c: c.drop([-1]), "but got -1"),
        (lambda c: c.select([True]), "each of the 2 documents"),
        (lambda c: c.select([0.0]), "flat list"),
        (lambda c: c.select({0}), "sorted"),
        (lambda c: c.drop(1), r"\[number\]"),
        (lambda c: c.shuffle(-1), "seed"),
        (lambda c: c.shuffle(0).ids_of([2]), "one of the 2 documents"),
        (lambda c: c.metadata("id"), "keep="),
    ],
)
def test_a_bad_selection_is_refused_with_its_cause(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(jd.Corpus.from_documents([[1], [2]]))


def test_views_need_documents(tmp_path):
    with pytest.raises(ValueError, match="eos_id"):
        jd.Corpus(h5(tmp_path / "a.h5", np.arange(9))).shuffle(0)


def test_ids_of_is_the_same_with_and_without_a_view(tmp_path):
    corpus = jd.Corpus.from_documents([[1], [2], [3]])
    for each in (corpus, corpus.drop([2])):
        assert each.ids_of([1, 0]).tolist() == [1, 0]
        with pytest.raises(IndexError, match="documents"):
            each.ids_of([3])
    with pytest.raises(ValueError, match="eos_id"):
        jd.Corpus(h5(tmp_path / "a.h5", np.arange(9))).ids_of([0])

"""`trace.documents`, `locate` and `exclude`, against plain scans."""

import collections
import itertools
import json
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.order.hashing import permute, permute_blocks
from tests.helpers import assert_same, megatron, traced

SIZES = [3, 0, 9, 1, 4, 14, 2, 0, 6, 5, 2, 7]
PAD = -5


def corpus_of(sizes=SIZES, **columns):
    """Token t lies in document t // 100 - 1."""
    docs = [100 * (i + 1) + np.arange(size) for i, size in enumerate(sizes)]
    return jd.Corpus.from_documents(docs, **{k: map(fn, docs) for k, fn in columns.items()})


class Heads(jd.SpanRows):
    """A kind with no inverse."""

    def __len__(self):
        return self.corpus.num_documents

    def spans(self, indices, epochs):
        start, stop = self.corpus.document_bounds((indices + epochs) % len(self))
        return jd.Spans(start, np.minimum(stop, start + self.length + 1))


class Reversed(jd.IndexRows):
    def to_parent(self, indices, epochs):
        return len(self) - 1 - indices, epochs


CORPUS, SCORED = corpus_of(), corpus_of(loss_mask=lambda doc: doc % 5 > 2)
SEGMENTED = {"segments": True, "pad_id": PAD}
KINDS = {
    "windows": lambda c: jd.Windows(c, 4, **SEGMENTED),
    "overlap": lambda c: jd.Windows(c, 4, overlap=2, **SEGMENTED),
    "full": lambda c: jd.Windows(c, 4, overlap=1, first="full", prefix=[7], **SEGMENTED),
    "random": lambda c: jd.RandomWindows(c, 4, seed=1, **SEGMENTED),
    "packed": lambda c: jd.Packed(c, 4, long="fold", pad_id=PAD),
    "shortened": lambda c: jd.Packed(c, 4, long="truncate", short_prob=0.5, pad_id=PAD),
    "examples": lambda c: jd.Examples(c, 4, long="drop", pad="left", pad_id=PAD),
    "heads": lambda c: Heads(c, 4, **SEGMENTED),
}
VIEWS = [CORPUS, SCORED, CORPUS.subset("0.6-1,0.1-0.5")]
VIEWS += [CORPUS.select([8, 2, 3, 1, 5, 2, 4, 0, 10]), SCORED.drop([4]).shuffle(0).split(1, 9)[1]]
VIEWS += [CORPUS.drop([4]).shuffle(0).subset("0.1-1")]
ORDERS = [
    lambda rows: rows.shuffle(1),
    lambda rows: rows.shuffle(2, block=3, window=2),
    lambda rows: rows.repeat(2),
    lambda rows: rows.repeat(),
    lambda rows: rows.subset("0.5-1,0-0.3"),
    lambda rows: rows.sample(3),
    lambda rows: rows.map(dict),
    Reversed,
]


@st.composite
def reordered(draw, rows):
    for order in draw(st.lists(st.sampled_from(ORDERS), max_size=2)):
        if len(rows) < 2**62:
            rows = order(rows)
    return rows


@st.composite
def sources(draw, depth=2):
    if not depth or not draw(st.integers(0, 2)):
        return draw(
            reordered(KINDS[draw(st.sampled_from(list(KINDS)))](draw(st.sampled_from(VIEWS))))
        )
    parts = {name: draw(sources(depth - 1)) for name in "abc"[: draw(st.integers(1, 3))]}
    weights = st.fixed_dictionaries(dict.fromkeys(parts, st.integers(1, 7)))
    order = draw(st.sampled_from(["even", "random", "greedy", "concat"]))
    if order in ("even", "random") and draw(st.booleans()):
        stages = {9: {"a": 1}, 15: draw(weights)} if depth == 2 else {}
        return jd.Mixture(parts, draw(weights), order=order, stages_by_row=stages)
    return draw(
        reordered(jd.Mixture(parts, draw(weights), order=order, size=draw(st.integers(9, 30))))
    )


@st.composite
def runs(draw):
    rows = draw(sources())
    options = {
        "size": draw(st.sampled_from([2, {0: 2, 3: 4}])),
        "microbatches": draw(st.sampled_from([None, 2])),
    }
    options["length"] = draw(st.sampled_from([None, {0: 1, 2: 2, 5: 4}]))
    if len(rows) > 20:
        options["skip"] = draw(st.sampled_from([[], [range(0, 1), range(2, 4)]]))
    return rows, options | ({"steps": 14} if len(rows) > 80 else {})


def traces(train):
    for step, batch in enumerate(train):
        rows = {name: values.reshape(-1, *values.shape[-1:]) for name, values in batch.items()}
        for row in range(len(rows["tokens"])):
            yield (
                step,
                row,
                train.trace(step, row),
                np.append(rows["tokens"][row], rows["targets"][row]),
            )


def paths_of(train):
    return sorted({trace.source for _, _, trace, _ in traces(train)}, key=str)


@given(runs(), st.booleans())
def test_locate_equals_a_scan_of_trace_which_equals_the_tokens(run, excludes):
    train = jd.Batches(run[0], **run[1])
    if excludes:
        train = jd.Batches(run[0], **run[1], exclude={2: dict.fromkeys(paths_of(train), (2, 8))})
    by_document, by_token = collections.defaultdict(list), collections.defaultdict(list)
    for step, row, trace, tokens in traces(train):
        tokens = set() if trace.padding else set(tokens[tokens >= 100].tolist())
        assert sorted(trace.documents) == sorted({token // 100 - 1 for token in tokens})
        for document in trace.documents:
            by_document[trace.source, document].append((step, row))
        for token in tokens:
            by_token[trace.source, token].append((step, row))
    for source in paths_of(train):
        for document in range(len(SIZES)):
            assert train.locate(source, document=document) == by_document[source, document]
        for position in (0, 11, 20, 31):
            wanted = [pair for pair in by_token[source, CORPUS[position]] if 1 <= pair[0] < 9]
            assert train.locate(source, tokens=position, steps=range(1, 9)) == wanted


def blanked(batch, documents, is_chosen=True, side=""):
    """The rule, slot by slot."""
    wanted = {name: values.copy() for name, values in batch.items()}
    for column, cleared in {"tokens": batch, "targets": (f"{side}targets", f"{side}mask")}.items():
        hit = np.isin(batch[side + column] // 100 - 1, documents) & is_chosen
        for name in cleared:
            if batch[name].shape == hit.shape and name.startswith(side):
                wanted[name][hit] = PAD if name.endswith(("tokens", "targets")) else 0
    return wanted


@given(runs(), st.sets(st.integers(0, 11), max_size=4), st.integers(0, 3))
def test_exclusion_blanks_those_slots_and_no_others(run, documents, start):
    rows, options = run[0], run[1] | {"microbatches": None}
    plain = jd.Batches(rows, **options)
    source = paths_of(plain)[0]
    train = jd.Batches(rows, **options, exclude={start: {source: documents}, 5: {source: [0]}})
    for step, batch in enumerate(plain):
        is_chosen = np.array(
            [plain.trace(step, row).source == source for row in range(len(batch["mask"]))]
        )
        gone = [*(documents if step >= start else ()), *([0] if step >= 5 else ())]
        assert_same(train[step], blanked(batch, gone, is_chosen[:, None]))


@pytest.mark.parametrize("gone", [[], [2, 8], [0, 4, 5, 9]])
def test_other_tools_orders_locate_and_exclude(tmp_path, gone):
    megatron(tmp_path / "x", [[CORPUS.document(i)] for i in range(len(SIZES))])
    taken_over, _, _ = jd.from_megatron(
        "0.7 x 0.3 x", 4, samples=(40, 0, 0), split="1", root=tmp_path
    )
    sources = {"0": KINDS["windows"](CORPUS), "1": KINDS["packed"](CORPUS)}
    for rows in (
        taken_over,
        jd.from_cerebras(sources, {"0": 3, "1": 1}, interleave=True).repeat(2),
    ):
        plain = jd.Batches(rows, 2, length={0: 2, 5: 4})
        train = jd.Batches(
            rows, 2, length={0: 2, 5: 4}, exclude={0: dict.fromkeys(paths_of(plain), gone)}
        )
        seen = collections.defaultdict(list)
        for step, row, trace, tokens in traces(train):
            wanted = set() if trace.padding else set((tokens[tokens >= 100] // 100 - 1).tolist())
            assert set(trace.documents) == wanted and not wanted & set(gone)
            for document in wanted:
                seen[trace.source, document].append((step, row))
        for source in paths_of(plain):
            assert all(
                train.locate(source, document=i) == seen[source, i] for i in range(len(SIZES))
            )


@pytest.mark.parametrize(
    "between",
    [
        lambda rows: rows,
        jd.NgramFilter,
        lambda rows: jd.Mixture([jd.NgramFilter(rows).shuffle(1, block=2)]),
    ],
)
def test_exclusion_changes_no_other_pick_of_masked_rows(between, monkeypatch):
    monkeypatch.setattr("jaxlm_data.rows.blocks._LEAST_SHARE", 0)
    windows = between(jd.Windows(CORPUS, 8, targets=False, pad_id=PAD))
    rows = jd.Masked(windows, mask_id=1, vocab_size=50, seed=0, rate=0.5).shuffle(0, block=2)
    plain, batch = jd.Batches(rows, 7)[0], jd.Batches(rows, 7, exclude={0: [2, 5]})[0]
    is_gone = np.isin(plain["targets"] // 100 - 1, [2, 5])
    for name in ("tokens", "targets", "mask", "segment_ids"):
        values = plain[name]
        assert (batch[name] == np.where(is_gone, PAD if name[0] == "t" else 0, values)).all()


def test_rows_with_two_sides():
    spans = jd.SpanCorrupted(CORPUS, 12, sentinel_id=99, eos_id=1, seed=0, density=0.4, pad_id=PAD)
    pairs = jd.Pairs(CORPUS, SCORED, 6, 6, target_prefix=[1], pad_id=PAD)
    zipped = jd.Zip(a=KINDS["examples"](CORPUS), b=KINDS["examples"](SCORED))
    for rows in (spans, pairs, zipped):
        plain, train = (jd.Batches(rows, len(rows), exclude=gone) for gone in (None, {0: [2, 4]}))
        for name in (name for name in rows.shapes if name.endswith(("tokens", "targets"))):
            is_gone = np.isin(plain[0][name] // 100 - 1, [2, 4])
            assert is_gone.any() and (train[0][name][is_gone] == PAD).all()
            kept = np.isin(plain[0][name] // 100 - 1, [0, 3, 5, 6, 8])
            assert (train[0][name][kept] == plain[0][name][kept]).all()
        for mask in (
            name for name in rows.shapes if name.endswith("mask") and "encoder" not in name
        ):
            assert not train[0][mask][train[0][mask.replace("mask", "targets")] == PAD].any()
        shown = [(0, row) for row in range(len(rows)) if 4 in plain.trace(0, row).documents]
        assert plain.locate(document=4) == shown != [] == train.locate(document=4)


def test_an_exclusion_can_be_added_at_a_resume_and_keeps_the_state_small():
    rows = jd.Mixture(
        {"web": jd.Windows(jd.Corpus.from_documents(np.ones((10**5, 2), int)), 4)}, {"web": 1}
    )

    def run(**exclude):
        return jd.Batches(
            rows, 2, steps=20, exclude={int(k[1:]): {"web": v} for k, v in exclude.items()}
        )

    many = np.arange(0, 10**5, 2)
    assert run(s5=many).check(run().state(5)) == 5 and run(s5=many).state(5) == run().state(5)
    state = json.loads(json.dumps(run(s5=many).state(9)))
    assert len(json.dumps(state)) < 900 and run(s5=many[::-1], s7=[2], s9=[1]).check(state) == 9
    for other in (run(), run(s6=many), run(s5=many[1:]), run(s5=many, s8=[1])):
        with pytest.raises(jd.ResumeError, match="exclude.*Keep the past exclusions.*9: new"):
            other.check(state)
    assert_same(pickle.loads(pickle.dumps(run(s0=[1])))[0], run(s0=[1])[0])


@given(st.sampled_from(VIEWS), st.dictionaries(st.integers(0, 6), st.sets(st.integers(0, 11))))
def test_each_step_adds_to_those_before_it(view, exclude):
    rows = KINDS["windows"](view).repeat()
    plain, train = jd.Batches(rows, 9), jd.Batches(rows, 9, exclude=exclude)
    gone, starts = set(), {0}
    for step in range(8):
        starts |= {step} if exclude.get(step, set()) - gone else set()
        gone |= exclude.get(step, set())
        assert_same(train[step], blanked(plain[step], list(gone)))
    assert train.schedule.exclusions.starts == sorted(starts)


def test_exclusions_take_memory_for_their_documents_and_not_again_at_each_step():
    rows = jd.Windows(jd.Corpus.from_documents(np.ones((40_000, 2), int)).shuffle(0), 8)

    def peak(steps):
        exclude = {0: np.arange(0, 40_000, 2)} | {step: [2 * step + 1] for step in range(1, steps)}

        def read():
            train = jd.Batches(rows, 8, exclude=exclude)
            assert sum(train[step]["mask"].sum() for step in range(steps))

        return traced(read).peak

    peak(2)  # builds the view's tables
    assert peak(100) < 1.2 * peak(10)


def test_the_work_of_exclusions_is_linear_in_their_sources_and_steps():
    def calls(count):
        names, made = list(map(str, range(count))), itertools.count()
        rows = jd.Mixture(dict.fromkeys(names, KINDS["windows"](CORPUS)), dict.fromkeys(names, 1))
        exclude = {step: {name: [2]} for step, name in enumerate(names)}
        sys.setprofile(lambda *_: next(made))
        try:
            jd.Batches(rows, 8, exclude=exclude)
        finally:
            sys.setprofile(None)
        return next(made)

    calls(2)  # imports
    assert calls(200) < 11 * calls(20)


def test_a_resume_is_refused_if_the_excluded_numbers_mean_other_tokens(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(99) % 7)
    before, now = (
        jd.Batches(jd.Windows(jd.Corpus(tmp_path / "a.npy", eos_id=eos), 8), 2, exclude={1: [1]})
        for eos in (2, 5)
    )
    assert now.check(before.state(1)) == 1
    with pytest.raises(jd.ResumeError, match="exclude"):
        now.check(before.state(2))


def test_a_pickled_trace_keeps_its_documents_but_not_the_corpus():
    corpus = jd.Corpus.from_documents(np.ones((10**4, 3), int))
    trace = jd.Batches(jd.Windows(corpus, 8), 2, exclude={0: [3]}).trace(0, 1)
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(trace))))
    assert again == trace and again.documents == [2, 4, 5] and len(pickle.dumps(trace)) < 400


def test_show_marks_the_documents_of_a_megatron_row(tmp_path):
    docs = [CORPUS.document(i) for i in range(len(SIZES))]
    megatron(tmp_path / "x", [[doc[:2], doc[2:]] for doc in docs])
    rows, _, _ = jd.from_megatron("x", 12, samples=(4, 0, 0), split="1", root=tmp_path)
    for row in range(4):
        lines = jd.show(jd.Batches(rows, 4), 0, row).split("  |", 1)[1].replace("|", "")
        pieces = [list(map(int, text.split())) for text in lines.split("⟦next document⟧")]
        runs = itertools.groupby(rows[row]["tokens"].tolist(), lambda token: token // 100)
        assert pieces == [list(run) for _, run in runs]


@pytest.mark.parametrize("order", ["even", "random", "greedy"])
def test_locate_far_into_a_run(order):
    corpus = jd.Corpus.from_documents(np.arange(10**5).reshape(-1, 100))
    parts = {name: jd.Windows(corpus, 8).shuffle(i) for i, name in enumerate("abc")}
    size, far = (10**6, 10**4) if order == "greedy" else (None, 10**13)
    train = jd.Batches(
        jd.Mixture(parts, {"a": 0.123, "b": 0.7, "c": 1 / 3}, order=order, size=size), 64
    )
    for row in (0, 17, 63):
        trace = train.trace(far, row)
        first = train.locate(trace.source, tokens=trace.spans[0][1] + 1, steps=range(far, far + 1))
        assert first == [(far, row)]


def test_a_shard_counts_its_own_rows():
    train = jd.Batches(jd.Examples(CORPUS, 16), 4, microbatches=2)
    assert train.locate(document=6) == [(1, 2)]
    assert [train.shard(host, 2).locate(document=6) for host in (0, 1)] == [[(1, 1)], []]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 5))
def test_the_permutations_run_backwards(n, block, window):
    rows, epochs = np.arange(n), np.full(n, 3)
    for order, settings in [(permute, (n, 1, 1)), (permute_blocks, (n, 1, block, window))]:
        assert (
            order(order(rows, epochs, *settings), epochs, *settings, backwards=True) == rows
        ).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.locate(document=0), r"one of \['a', 'b/c'\]"),
        (lambda b: b.locate("b", document=0), r"one of \['a', 'b/c'\]"),
        (lambda b: b.locate("a"), "either document= or tokens="),
        (lambda b: b.locate("a", document=12), "no document 12"),
        (lambda b: b.locate("a", document=0), "infinite.*steps="),
        (lambda b: b.locate("a", tokens=[1, 2, 3]), "corpus.whole.find"),
        (lambda b: jd.Batches(b.rows, 1, exclude={0: {"a": [-1]}}), "no document -1"),
        (lambda b: jd.Batches(b.rows, 1, exclude={0: {"b/c": [0]}}), "Pass eos_id="),
        (lambda b: jd.Batches(b.rows, 1, exclude={0: {"a": [True]}}), "np.flatnonzero"),
        (lambda b: jd.Batches(b.rows, 1, exclude=[0]), "from which step"),
    ],
)
def test_what_cannot_be_named_is_refused(call, message, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(99))
    inner = jd.Mixture({"c": jd.Windows(jd.Corpus(tmp_path / "a.npy"), 4)})
    train = jd.Batches(jd.Mixture({"a": jd.Windows(CORPUS, 4), "b": inner}, {"a": 1, "b": 1}), 2)
    with pytest.raises((ValueError, TypeError), match=message):
        call(train)


def test_exclusion_is_refused_where_it_could_not_reach():
    class Own(jd.Windows):
        def take(self, indices, epochs=0):
            return super().take(indices, epochs)

    with pytest.raises(ValueError, match="take of Own"):
        jd.Batches(Own(CORPUS, 4).shuffle(0), 2, exclude={0: [1]})
    with pytest.raises(ValueError, match="does not say which tokens"):
        jd.Batches([{"tokens": [1]}], 1, exclude={0: [1]})


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=16), min_size=1, max_size=5),
    st.integers(2, 4),
)
def test_the_ngram_filter_is_olmos_rule(docs, count):
    rows = jd.Examples(jd.Corpus.from_documents(docs), 16, targets=False)
    for doc, row, plain in zip(
        docs, jd.NgramFilter(rows, max_period=3, count=count), rows, strict=True
    ):
        fails = any(
            doc[i : i + p * count] == doc[i : i + p] * count
            for p in (1, 2, 3)
            for i in range(len(doc) - p + 1)
        )
        assert_same(row, plain | {"mask": plain["mask"] * (not fails)})


@given(st.integers(0, 50), st.lists(st.integers(0, 11), min_size=1, max_size=3))
def test_span_corruption_blanks_alike_on_any_host(seed, excluded):
    corpus = corpus_of([11, 1, 1, 10, 1, 12, 1, 11, 1, 1, 9, 1])
    rows = jd.SpanCorrupted(corpus, 11, sentinel_id=99, eos_id=1, seed=seed, density=0.3)
    batches = jd.Batches(rows, len(rows), exclude={0: excluded})
    whole, plain = batches[0], jd.Batches(rows, len(rows))[0]
    for host in range(len(rows)):
        assert_same(batches.shard(host, len(rows))[0], {n: v[[host]] for n, v in whole.items()})
    for name in ("targets", "tokens", "encoder_tokens"):
        is_excluded = np.isin(plain[name] // 100 - 1, excluded)
        assert (whole[name] == np.where(is_excluded, 0, plain[name])).all()
    assert not whole["mask"][np.isin(plain["targets"] // 100 - 1, excluded)].any()


def test_a_filter_after_a_map_takes_no_excluded_slots_for_repeats():
    windows = jd.Windows(corpus_of([6, 9, 6]), 20)
    plain = jd.Batches(windows, 1, exclude={0: [1]})[0]
    filtered = jd.Batches(jd.NgramFilter(windows.map(dict), count=4), 1, exclude={0: [1]})[0]
    assert plain["mask"].any()
    assert_same(filtered, plain)

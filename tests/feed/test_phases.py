"""Later phases, case by case. `test_phase_invariant.py` has the random chains."""

import itertools
import json
import pickle
import shutil

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, assert_same, counting, documents

LENGTHS = [7, 30, 2, 12, 1, 19, 5, 40, 9, 3, 22, 11]


def corpus(start=1):
    return jd.Corpus.from_documents(documents(LENGTHS, start))


def scored(batches, steps=None):
    batches = list(batches) if steps is None else [batches[step] for step in steps]
    return [int(t) for batch in batches for t in batch["targets"][batch["mask"] != 0]]


def targets_of(rows):
    return sorted(scored(jd.Batches(rows, 4)))


def windows(start=1, length=4, **options):
    return jd.Windows(corpus(start), length, **options)


def unweighted(length, order="even", **more):
    sources = {"a": windows(1, length).shuffle(0), "b": windows(1000, length).shuffle(1), **more}
    return jd.Mixture(sources, order=order)


def weighted(length=4, **options):
    inner = {"de": windows(1000, length).shuffle(1), "fr": windows(2000, length)}
    sources = {"code": windows(1, length).shuffle(0), "web": jd.Mixture(inner, {"de": 1, "fr": 2})}
    return jd.Mixture(sources, {"code": 1, "web": 2}, **options)


def covering(length=4):
    sources = {"a": windows(1, length).shuffle(0), "b": windows(1000, length)}
    return jd.Mixture(sources, {"a": 1, "b": 2}, size="epoch")


def jitter(batch, keys):
    return batch | {"key": (keys % 1000).astype(np.int32)}


UNCHANGED = {
    "windows": lambda: windows().shuffle(0).repeat(3).map(jitter, seed=1),
    "staged": lambda: weighted(stages_by_row={30: jd.Ramp({"code": 1, "web/de": 1}, 40)}),
    "random": lambda: weighted(order="random").map(jitter, seed=1),
    "sized": lambda: weighted(size=50, order="greedy").repeat(3),
    "covering": covering,
    "unweighted": lambda: unweighted(4).repeat(2),
    "shuffled mixture": lambda: unweighted(4).shuffle(3).repeat(2),
    "sampled": lambda: windows().sample(0),
    "random windows": lambda: jd.RandomWindows(corpus(), 4, seed=0),
    "zip": lambda: jd.Zip(a=windows(), b=windows(1000)).shuffle(0).repeat(3),
    "a list": lambda: [{"mask": np.array([i])} for i in range(110)],
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_phase_that_changes_nothing_is_a_resume(name):
    options = {"size": {0: 2, 5: 3, 14: 4}, "skip": [range(3, 5), range(12, 13), range(15, 16)]}
    run = jd.Batches(UNCHANGED[name](), **options)
    later = run
    for step in (7, 12, 20):
        later = jd.Batches(UNCHANGED[name](), after=later.seen(step), **options)
        assert len(later) == len(run)
        for each in range(step, min(len(run), 45)):
            assert_same(later[each], run[each])
            assert later.trace(each, 0) == run.trace(each, 0)
        assert later.tokens_seen(21) == run.tokens_seen(21)


@pytest.mark.parametrize("order", ["even", "random", "greedy", "concat"])
@pytest.mark.parametrize("step", [1, 11, 15, 20])
def test_a_mixture_without_weights_holds_the_rest_of_each_source(order, step):
    first = jd.Batches(unweighted(4, order), 4)
    new = windows(2000, 7)
    second = jd.Batches(unweighted(7, order, c=new), 2, after=first.seen(step))
    third = jd.Batches(unweighted(7, order, c=new), 3, after=second.seen(step + 4))
    got = scored(first, range(step)) + scored(second, range(step, step + 4)) + scored(third)
    assert sorted(got) == targets_of(unweighted(4, c=windows(2000)))


def test_a_shuffled_mixture_has_a_rest_too():
    first = jd.Batches(unweighted(4).shuffle(5).repeat(), 4)
    later = jd.Batches(unweighted(9).shuffle(5), 2, after=first.seen(27))
    assert sorted(scored(first, range(20, 27)) + scored(later)) == targets_of(unweighted(4))
    counts = np.bincount(np.concatenate([b["source"][b["mask"].any(1)] for b in later])) * 9
    since = np.subtract(*([*later.tokens_seen(s).values()] for s in (len(later), 27)))
    assert since.tolist() == counts.tolist()


def test_a_mixture_of_one_epoch_covers_what_is_left():
    first = jd.Batches(covering(), 4)
    later = jd.Batches(covering(8), 1, after=first.seen(10))
    everything = {token for start in (1, 1000) for token in targets_of(windows(start))}
    before = scored(first, range(10))
    assert {*before, *scored(later)} == everything
    assert {*before, *scored(later, range(10, len(later) - 1))} != everything


def test_finite_rows_count_the_rest_as_their_first_epoch():
    first = jd.Batches(windows().shuffle(0).repeat(), 4)
    second = jd.Batches(windows(1, 8).shuffle(0).repeat(3), 1, after=first.seen(4))
    third = jd.Batches(windows(1, 8).shuffle(0).repeat(3), 1, after=second.seen(25))
    got = scored(first, range(4)) + scored(second, range(4, 25)) + scored(third)
    assert sorted(got) == sorted(3 * targets_of(windows())) and len(third) == len(second)


def test_after_a_padded_last_batch(tmp_path):
    jd.write(corpus(), tmp_path / "old")
    jd.write(corpus(1000), tmp_path / "new")
    old, grown = jd.Corpus(tmp_path / "old"), jd.Corpus([tmp_path / "old", tmp_path / "new"])
    first = jd.Batches(jd.Windows(old, 4).shuffle(0), 7, microbatches=7)
    seen = first.seen(len(first))
    assert seen.epochs == {"rows": 1} and not seen.tokens(old).any() and seen.unread(old) is old
    with pytest.raises(ValueError, match="end with the earlier phase.*repeat the rows"):
        jd.Batches(first.rows, 7, after=seen)
    again = jd.Batches(first.rows.repeat(2), 7, after=seen)
    assert sorted(scored(again)) == sorted(scored(first))
    assert again.tokens_seen(len(again)) == {"rows": 2 * 40 * 4}
    more = jd.Batches(jd.Windows(grown, 4).shuffle(0), 7, after=seen)
    assert sorted(scored(first) + scored(more)) == targets_of(jd.Windows(grown, 4))


def test_shards_are_known_by_their_content(tmp_path):
    parts = [np.arange(start, start + 50, dtype="uint16") for start in (1, 1000, 2000, 3000)]
    for name, part in zip("abc", parts, strict=False):
        part.tofile(tmp_path / f"{name}.bin")
    first = jd.Batches(jd.Windows(jd.Corpus(tmp_path, dtype="uint16"), 4).shuffle(0), 2)
    before, seen = scored(first, range(9)), first.seen(9)
    (moved := tmp_path / "moved").mkdir()
    for name, part in zip("zyx", parts[1:], strict=True):  # less one, plus one, reversed, as int32
        np.save(moved / name, part.astype("int32"))
    rows = jd.Windows(jd.Corpus(moved), 8)
    assert sorted(scored(jd.Batches(rows, 2, after=seen))) == sorted(
        {*targets_of(rows)} - {*before}
    )


def test_a_corpus_is_known_in_other_shards(tmp_path):
    jd.write(corpus(), tmp_path / "three", shard_size=120 / 2**20)
    jd.write(corpus(), tmp_path / "two", "array_record", shard_size=180 / 2**20)
    first = jd.Batches(jd.Windows(jd.Corpus(tmp_path / "three"), 4).shuffle(0), 2)
    later = jd.Batches(jd.Windows(jd.Corpus(tmp_path / "two"), 8), 2, after=first.seen(9))
    assert sorted(scored(first, range(9)) + scored(later)) == targets_of(windows())


@pytest.mark.parametrize("format", ["hdf5", "array_record"])
@pytest.mark.parametrize("kind", [jd.Windows, jd.Packed])
def test_going_on_without_a_lost_shard(tmp_path, format, kind):
    jd.write(corpus(), tmp_path / "web", format, shard_size=120 / 2**20)

    def run(length, after=None, **options):
        rows = kind(jd.Corpus(tmp_path / "web", **options), length).shuffle(0)
        return jd.Batches(rows, 2, after=after)

    first = run(4)
    before, state = scored(first, range(9)), first.state(9)
    name = jd.Corpus(tmp_path / "web").files[1]
    shutil.move(name, tmp_path / "away")
    seen = run(4, allow_missing=True).seen(state)
    second = run(4, seen, lost=[name])
    assert second.check(state) == 9
    assert sorted(scored(second)) == sorted({*scored(run(4, lost=[name]))} - {*before})
    # What was read of it is remembered, in case it turns up again.
    before, seen = before + scored(second, range(9, 11)), second.seen(11)
    shutil.move(tmp_path / "away", name)
    assert sorted(before + scored(run(8, seen))) == sorted(scored(run(4)))


def test_sources_may_be_split_and_joined(tmp_path):
    for name, start in (("a", 1), ("b", 1000)):
        jd.write(corpus(start), tmp_path / name)
    a, b, both = (jd.Corpus([tmp_path / n for n in names]) for names in ("a", "b", "ab"))
    first = jd.Batches(jd.Packed(both, 4).shuffle(0), 4)
    apart = jd.Mixture({"a": jd.Packed(a, 6), "b": jd.Packed(b, 6)})
    second = jd.Batches(apart, 2, after=first.seen(5))
    third = jd.Batches(jd.Packed(both, 9), 2, after=second.seen(12))
    got = scored(first, range(5)) + scored(second, range(5, 12)) + scored(third)
    assert sorted(got) == sorted(scored(first))


def test_two_sources_of_one_corpus_each_have_their_own_epoch():
    def mix(length):
        return jd.Mixture({"a": windows(1, length).shuffle(0), "b": windows(1, length).shuffle(1)})

    first = jd.Batches(mix(4), 4)
    got = scored(first, range(9)) + scored(jd.Batches(mix(8), 2, after=first.seen(9)))
    assert sorted(got) == sorted(2 * targets_of(windows()))


@pytest.mark.parametrize(
    "kind",
    [
        lambda data, length: jd.Masked(
            jd.Windows(data, length, targets=False), mask_id=0, vocab_size=9, seed=0
        ),
        lambda data, length: jd.SpanCorrupted(data, length, sentinel_id=999, eos_id=0, seed=0),
    ],
)
def test_rows_without_next_tokens_get_no_context(kind):
    first = jd.Batches(kind(corpus(), 8).shuffle(0), 1)
    later = jd.Batches(kind(corpus(), 16).shuffle(0), 1, after=first.seen(7))
    traces = [first.trace(s, 0) for s in range(7)] + [
        later.trace(s, 0) for s in range(7, len(later))
    ]
    shown = [at for trace in traces for _, start, stop in trace.spans for at in range(start, stop)]
    assert sorted(shown) == list(range(sum(LENGTHS)))


@pytest.mark.parametrize("kind", [jd.Packed, jd.Examples])
def test_a_loss_mask_holds_in_the_rest(kind):
    data = jd.Corpus.from_documents(ids := documents(LENGTHS), loss_mask=[d % 3 > 0 for d in ids])
    first = jd.Batches(kind(data, 8, long="truncate").shuffle(0), 2)
    rows = kind(data, 20, long="truncate")
    later = jd.Batches(rows, 2, after=first.seen(3))
    assert sorted(scored(first, range(3)) + scored(later)) == targets_of(rows)


def test_a_half_read_document_begins_with_one_token_of_context():
    data = jd.Corpus.from_documents([range(1, 10), range(11, 14), range(21, 25)])
    seen = jd.Batches(jd.Windows(data, 3).subset("0.2-1"), 1).seen(1)  # which scores 5, 6 and 7
    rest = seen.unread(data)
    assert all_documents(rest) == [[1, 2, 3, 4], [7, 8, 9], [11, 12, 13], [21, 22, 23, 24]]
    assert rest.document_ids.tolist() == [0, 0, 1, 2] and seen.tokens(data).tolist() == [3, 0, 0]
    assert seen.tokens(data.select([1, 0])).tolist() == [0, 3]
    assert not seen.tokens(rest)[2:].any() and seen.tokens(rest)[1] == 1
    for view in (
        rest,
        rest.select([2, 1, 0]),
        rest.subset("0.1-1"),
        pickle.loads(pickle.dumps(rest)),
    ):
        for rows in (jd.Windows(view, 2), jd.Windows(view, 3, overlap=2), jd.Packed(view, 4)):
            assert {8, 9} <= {*targets_of(rows)} and not {5, 6, 7} & {*targets_of(rows)}
    with pytest.raises(ValueError, match=r"seen.unread\(corpus, context=False\)"):
        jd.Windows(rest, 4, targets=False)
    assert all_documents(seen.unread(data, context=False))[1] == [8, 9]
    assert len(jd.Windows(seen.unread(data, context=False), 13, targets=False)) == 1


@pytest.mark.parametrize("kind", [jd.Windows, jd.Packed])
def test_the_unread_view_completes_the_epoch(kind):
    for seed, step in itertools.product(range(3), range(0, 38, 3)):
        first = jd.Batches(kind(corpus(), 4).shuffle(seed), 1)
        rest = first.seen(step).unread(corpus())
        assert sorted(scored(first, range(step)) + targets_of(kind(rest, 9))) == sorted(
            scored(first)
        )


def test_steps_tokens_and_stages_count_from_the_start_of_the_run():
    seen = jd.Batches(weighted(), {0: 2, 4: 6}, skip=[range(1, 3)]).seen(10)  # 44 rows of 4
    assert len(jd.Batches(weighted(8), 3, after=seen, tokens=176 + 24 * 5 + 1)) == 16
    plain = jd.Batches(weighted(8), {0: 7, 12: 1}, after=seen, steps=20, length={10: 4, 13: 8})
    assert [batch["mask"].shape for batch in plain][:4] == [(14, 4), (14, 4), (2, 4), (1, 8)]
    assert plain.position(10) == 48 and sum(plain.tokens_seen(12).values()) == 176 + 14 * 8
    staged = jd.Batches(weighted(8, stages_by_row={48 + 14: {"web/de": 1}}), 7, after=seen)
    assert {staged.trace(12, row).source for row in range(7)} == {"web/de"}
    assert len({staged.trace(11, row).source for row in range(7)}) == 3
    for options, words in [
        ({"steps": 9}, "begins at step 10. Add that"),
        ({"tokens": 100}, "have had 176. Add those"),
        ({"skip": [range(9, 12)]}, "Begin it at 10 or later"),
    ]:
        with pytest.raises(ValueError, match=words):
            jd.Batches(weighted(8), 3, after=seen, **options)
    with pytest.raises(IndexError, match="Step 9 belongs to an earlier phase"):
        plain[9]


def test_max_epochs_counts_the_earlier_phases():
    def mix(length):
        return jd.Mixture({"a": windows(1, length)}, {"a": 1}, max_epochs=2)

    seen = jd.Batches(mix(4), 4, steps=20).seen(15)  # an epoch and a half
    assert len(scored(jd.Batches(mix(8), 1, steps=25, after=seen))) == 80
    with pytest.raises(ValueError, match="2.05 epochs from source 'a'"):
        jd.Batches(mix(8), 1, steps=26, after=seen)
    with pytest.raises(ValueError, match="An infinite run would pass"):
        jd.Batches(mix(2), 1, after=seen)


def test_trace_locate_and_show_in_a_later_phase():
    later = jd.Batches(weighted(8), 2, steps=60, after=jd.Batches(weighted(), 4).seen(9))
    ids, shown = documents(LENGTHS, 1000), {}
    for step, row in itertools.product(range(9, 60), range(2)):
        trace, batch = later.trace(step, row), later[step]
        if trace.source == "web/de":
            held = {*batch["tokens"][row].tolist(), *batch["targets"][row].tolist()} - {0}
            assert {1000 + at for _, a, b in trace.spans for at in range(a, b)} == held
            assert {*trace.documents} == {i for i, d in enumerate(ids) if held & {*d.tolist()}}
            for document in trace.documents:
                shown.setdefault(document, []).append((step, row))
    assert {i: later.locate("web/de", document=i) for i in shown} == shown and len(shown) > 9
    assert str(later[9]["targets"][0, 0]) in jd.show(later, 9, row=0)


def test_states_and_hosts_in_a_later_phase(tmp_path):
    first = jd.Batches(weighted(), 4)
    with iter(jd.Loader(first, start=3)) as iterator:
        iterator.reweight({"code": 1})
        state = iterator.batches.state(9)
    first.seen(state).save(tmp_path / "seen")
    assert jd.Seen.load(tmp_path / "seen").state == state

    def later(length=8):
        return jd.Batches(weighted(length), 4, after=tmp_path / "seen")

    assert "reweighted" in jd.plan(later())["warnings"][0]
    with iter(jd.Loader(later(), state=state)) as iterator:
        assert iterator.step == 9 and set(later()[9]["source"]) == {0, 1}
        iterator.reweight({"web/de": 1})
        at_once = iterator.get_state()
        batches = [next(iterator) for _ in range(3)]
        saved, upcoming = json.loads(json.dumps(iterator.get_state())), next(iterator)
    assert saved.keys() == state.keys() == later().state(0).keys()
    assert_same(next(iter(jd.Loader(later(), state=at_once))), batches[0])
    halves = [next(iter(jd.Loader(later().shard(host, 2), state=saved))) for host in range(2)]
    assert np.array_equal(np.concatenate([half["tokens"] for half in halves]), upcoming["tokens"])
    for batches, given, words in [
        (later(), first.state(8), "at step 8, but this phase goes on after step 9"),
        (later(), first.state(9), "in the Seen, so they are of different runs"),
        (later(), first.state(12), "Give this phase the Seen that it began with"),
        (jd.Batches(weighted(8), 4), saved, "Give this phase the Seen that it began with"),
        (jd.Batches(weighted(8), 4, after=first.seen(9)), saved, "Cannot resume at step 12"),
        (later(16), saved, "after=earlier.seen"),
    ]:
        with pytest.raises(jd.ResumeError, match=words):
            batches.check(given)


def test_exclusions_follow_their_documents_when_the_numbers_move(tmp_path):
    jd.write(corpus(), tmp_path / "b")
    jd.write(corpus(1000), tmp_path / "a")
    first = jd.Batches(jd.Packed(jd.Corpus(tmp_path / "b"), 4), 2, exclude={1: [7]})
    grown = jd.Packed(jd.Corpus([tmp_path / "a", tmp_path / "b"]), 4).repeat(2)
    for exclude in (None, {1: [7]}):
        got = set(scored(jd.Batches(grown, 2, after=first.seen(3), exclude=exclude)))
        assert {*targets_of(grown)} - got == {*documents(LENGTHS)[7][1:].tolist()}


class Ordered(jd.IndexRows):
    def __init__(self, parent, order):
        super().__init__(parent)
        self.order = order

    def to_parent(self, indices, epochs):
        return self.order[indices], epochs


class SecondHalves(jd.SpanRows):
    def __len__(self):
        return self.corpus.num_documents

    def spans(self, indices, epochs):
        start, stop = self.corpus.document_bounds(indices)
        return jd.Spans((start + stop) // 2, stop)


def ordered(length):
    return Ordered(rows := windows(1, length), np.arange(len(rows))[::-1])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda n: windows(1, n).sample(0),
            "length of Windows is 4 before, but 8 now.*replacement",
        ),
        (lambda n: jd.RandomWindows(corpus(), n, seed=0), "it draws with replacement"),
        (lambda n: windows(1, n).repeat(2).shuffle(0), "its epochs are mixed"),
        (lambda n: weighted(n, size=99).shuffle(0), "a weighted mixture, shuffled or cut"),
        (lambda n: jd.Pairs(corpus(), corpus(), n, n), "joins several sequences"),
        (lambda n: [{"mask": np.ones(4, int)}] * 9 * n, "does not say which tokens"),
        (lambda n: Ordered(windows(1, n), np.zeros(99, int)), "repeats rows within an epoch"),
        (lambda n: jd.Mixture([w := windows(1, n), w]).shuffle(0), "the same data twice"),
        (ordered, "Ordered, made again over its unread rows, does not give each"),
        (lambda n: SecondHalves(corpus(), 20 + n).shuffle(1), "unread tokens, leaves out"),
    ],
)
def test_a_changed_source_without_an_epoch_is_refused(make, reason):
    seen = jd.Batches(make(4), 4).seen(1)
    with pytest.raises(jd.ResumeError, match=f"Source 'rows' has changed.*{reason}.*a new name"):
        jd.Batches(make(8), 4, after=seen)


def test_ready_made_rows_go_on_or_start_anew_under_another_name(tmp_path):
    for length in (4, 5):
        jd.write(jd.Windows(counting(99), length), tmp_path / str(length))

    def run(name, length, after=None):
        rows = jd.Samples(tmp_path / str(length)).shuffle(0)
        return jd.Batches(jd.Mixture({name: rows}), 2, after=after)

    seen = run("rows", 4).seen(3)
    assert seen.epochs == {"rows": None}
    assert scored(run("renamed", 4, seen)) == scored(run("rows", 4), range(3, 13))
    with pytest.raises(jd.ResumeError, match="its rows are ready-made"):
        run("rows", 5, seen)
    assert scored(run("other", 5, seen)) == scored(run("other", 5))


def test_a_damaged_file_is_refused(tmp_path):
    path = tmp_path / "seen"
    jd.Batches(weighted(), 4).seen(9).save(path)
    sound = path.read_bytes()
    places = [*range(130), *range(130, len(sound), 41), len(sound) - 1]
    flipped = [sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in places]
    for data in [*flipped, *(sound[:at] for at in places), sound + b"\n", b'{"step": 9}']:
        path.write_bytes(data)
        with pytest.raises(jd.DataError, match=f"{path}.*(again|Upgrade)"):
            jd.Batches(weighted(), 4, after=path)
    with pytest.raises(jd.DataError, match="absent"):
        jd.Seen.load(tmp_path / "absent")


# How a source finds its past.


def chain(*phases):
    """Takes each phase's rows and its number of steps. Returns the last batches and all scored."""
    got, seen = [], None
    for rows, count in phases:
        batches = jd.Batches(rows, 2, after=seen)
        start = seen.step if seen else 0
        stop = len(batches) if count is None else start + count
        got += scored(batches, range(start, stop))
        seen = batches.seen(stop)
    return batches, got


def test_sources_may_be_joined_and_split_again(tmp_path):
    for name, start in (("a", 1), ("b", 1000)):
        jd.write(corpus(start), tmp_path / name)
    a, b, both = (jd.Corpus([tmp_path / n for n in names]) for names in ("a", "b", "ab"))
    apart = jd.Mixture({"a": jd.Packed(a, 4).shuffle(0), "b": jd.Packed(b, 4).shuffle(0)})
    _, got = chain((apart, 6), (jd.Packed(both, 4).shuffle(1), 9), (apart, None))
    assert sorted(got) == targets_of(apart)


def test_two_views_of_one_corpus_may_be_joined():
    data, is_long = corpus(), np.array(LENGTHS) > 10
    views = {"short": data.select(~is_long), "long": data.select(is_long)}
    first = jd.Mixture({name: jd.Packed(view, 4).shuffle(0) for name, view in views.items()})
    for name in ("short", "all"):
        _, got = chain((first, 9), (jd.Mixture({name: jd.Packed(data, 8)}), None))
        assert sorted(got) == targets_of(first)


def test_two_parts_of_some_rows_may_be_joined():
    first = jd.Mixture(windows().split(1, 1))
    _, got = chain((first, 9), (jd.Mixture([windows(1, 8)]), None))
    assert sorted(got) == targets_of(windows())


def by_length(edge, length=4):
    data, is_long = corpus(), np.array(LENGTHS) > edge
    return [jd.Packed(data.select(mask), length).shuffle(0) for mask in (~is_long, is_long)]


@pytest.mark.parametrize("edge", [4, 10, 20])
@pytest.mark.parametrize("order", [1, -1])
def test_two_views_may_change_places_and_move_their_edge(edge, order):
    first = jd.Mixture(by_length(10))
    _, got = chain((first, 9), (jd.Mixture(by_length(edge, 8)[::order]), None))
    assert sorted(got) == targets_of(first)


def test_a_source_keeps_its_epoch_beside_a_part_of_it_that_is_drawn_more_often():
    def mix(data):
        return jd.Mixture({"all": jd.Packed(data, 4), "best": jd.Packed(data.select([1, 7]), 4)})

    first, fewer = jd.Batches(mix(corpus()), 1), corpus().drop([11])
    got = scored(first, range(25)) + scored(jd.Batches(mix(fewer), 1, after=first.seen(25)))
    assert sorted(t for t in got if t < 151) == targets_of(mix(fewer))


def test_a_shard_may_pass_to_another_source_and_come_back(tmp_path):
    for name, start in (("a", 1), ("b", 1000)):
        jd.write(corpus(start), tmp_path / name)
    a, b, both = (
        jd.Packed(jd.Corpus([tmp_path / n for n in names]), 4) for names in ("a", "b", "ab")
    )
    mixes = [jd.Mixture(each) for each in ({"a": both}, {"a": a, "b": b}, {"a": a}, {"a": both})]
    assert sorted(chain(*zip(mixes, [3, 9, 2, None], strict=True))[1]) == targets_of(both)
    # Once it has given all its rows, its parts have none left either.
    c = jd.Packed(corpus(2000), 4)
    whole, parts = (
        jd.Mixture(m, order="concat") for m in ({"a": both, "c": c}, {"a": a, "b": b, "c": c})
    )
    assert sorted(chain((whole, len(both) // 2 + 2), (parts, None))[1]) == targets_of(whole)


def test_finite_rows_that_have_ended_do_not_begin_again_under_other_names():
    first = jd.Batches(jd.Mixture({"a": windows(), "b": windows(1000)}), 2)
    with pytest.raises(ValueError, match="The rows end with the earlier phase"):
        jd.Batches(jd.Mixture({"c": windows()}), 2, after=first.seen(len(first)))


def test_a_source_keeps_its_epoch_when_its_twin_is_retired():
    twins = jd.Mixture({"a": windows().shuffle(0), "b": windows().shuffle(1)})
    first = jd.Batches(twins, 1)
    own = scored(first, [s for s in range(30) if first.trace(s, 0).source == "a"])
    later = jd.Batches(jd.Mixture({"a": windows(1, 8)}), 2, after=first.seen(30))
    assert sorted(own + scored(later)) == targets_of(windows())


def test_the_sources_of_a_list_may_move_up():
    a, b, c = (windows(start).shuffle(0) for start in (1, 1000, 2000))
    first = jd.Batches(jd.Mixture([a, b, c], [1, 4, 1]), 6)
    later = jd.Batches(jd.Mixture([b, c], [1, 1]), 2, after=first.seen(25))
    assert later.seen(26).epochs == {"0": 2, "1": 0}
    assert later.tokens_seen(26) == {"0": (100 + 25 + 1) * 4, "1": (25 + 1) * 4}
    assert sorted(scored(later, [25])) == sorted(
        [*b.take([20], 2)["targets"][0].tolist(), *c[25]["targets"].tolist()]
    )


def test_a_finished_mixture_stays_finished_under_another_name():
    def outer(name):
        return jd.Mixture({name: unweighted(4), "c": windows(2000)}, order="concat")

    assert sorted(chain((outer("x"), 45), (outer("y"), None))[1]) == targets_of(outer("x"))


def test_a_corpus_may_be_rewritten_and_then_grow(tmp_path):
    jd.write(corpus(), tmp_path / "three", shard_size=120 / 2**20)
    jd.write(corpus(), tmp_path / "two", shard_size=180 / 2**20)
    jd.write(corpus(1000), tmp_path / "new")
    three, two, grown = (
        jd.Windows(jd.Corpus([tmp_path / name for name in names], sort=False), 4).shuffle(0)
        for names in (["three"], ["two"], ["two", "new"])
    )
    assert sorted(chain((three, 5), (two, 5), (grown, None))[1]) == targets_of(grown)


def test_a_shard_that_replaces_one_of_its_size_is_new(tmp_path):
    """Most of the shards lie outside the sample by which a state knows the corpus."""
    for i in range(200):
        np.save(tmp_path / f"{i:03}.npy", np.arange(i * 2000, (i + 1) * 2000, dtype="i4"))
    first = jd.Batches(jd.Windows(old := jd.Corpus(tmp_path), 500).shuffle(0), 8)
    state, seen = first.state(70), first.seen(70)
    for i in range(200):  # until one is found that the state does not notice
        np.save(path := old.files[i], fresh := np.arange(10**6, 10**6 + 2000, dtype="i4"))
        rows = jd.Windows(jd.Corpus(tmp_path), 500).shuffle(0)
        if jd.Batches(rows, 8).state(70) == state:
            break
        np.save(path, np.arange(i * 2000, (i + 1) * 2000, dtype="i4"))
    assert {*fresh.tolist()} <= {*scored(jd.Batches(rows, 8, after=seen))}
    assert jd.Batches(rows, 8).check(state) == 70


def test_the_same_tokens_with_other_labels_are_other_data():
    ids = documents(LENGTHS)
    a, b = (jd.Corpus.from_documents(ids, labels=[d + n for d in ids]) for n in (1000, 2000))
    seen = jd.Batches(jd.Windows(a, 4), 2).seen(9)
    assert sorted(scored(jd.Batches(jd.Windows(b, 4), 2, after=seen))) == [*range(2001, 2162)]


def test_exclusions_hold_for_a_source_that_starts_anew():
    def run(name, length, **options):
        rows = jd.Mixture({name: jd.RandomWindows(corpus(), length, seed=0)}, {name: 1})
        return jd.Batches(rows, 8, steps=40, **options)

    later = run("b", 8, after=run("a", 4, exclude={0: {"a": [7]}}).seen(3))
    assert {*scored(later)}.isdisjoint(documents(LENGTHS)[7].tolist())


def test_the_first_state_of_a_phase_knows_its_seen():
    runs = [jd.Batches(windows().shuffle(seed), 2) for seed in (0, 1)]
    later, other = (jd.Batches(windows(1, 8), 2, after=run.seen(5)) for run in runs)
    with pytest.raises(jd.ResumeError, match="the Seen that it began with"):
        other.check(later.state(5))
    again = jd.Batches(windows(1, 9), 2, after=later.seen(later.state(5)))
    assert again.check(runs[0].state(5)) == 5

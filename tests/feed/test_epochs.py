"""`Batches(epochs=…)` against a plain loop, and the ways to make a finished run longer."""

import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, documents, ids, numbered


def plain_steps(count, epochs, sizes, remainder, skips):
    """Returns each step's (epoch, index) pairs."""
    left = [(epoch, i) for epoch in range(epochs) for i in range(count)]

    def fill():
        steps = []
        for epoch in range(epochs):
            rows = [row for row in left if row[0] == epoch]
            while rows:
                size = sizes[max(step for step in sizes if step <= len(steps))]
                if len(rows) >= size or remainder == "pad":
                    steps.append(rows[:size])
                rows = rows[size:]
        return steps

    for skip in skips:
        if held := [row for step in fill()[skip.start : skip.stop] for row in step]:
            is_open = skip.stop > len(fill())  # it takes in any dropped rows at the end too
            left = [row for row in left if row < held[0] or (row > held[-1] and not is_open)]
    return fill()


def real(batch):
    return batch["tokens"][..., 0][batch["mask"][..., 0] == 1].tolist()


def examples(count):
    return jd.Examples(jd.Corpus.from_documents(documents([2] * count)), 1)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    count=st.integers(1, 23),
    epochs=st.integers(1, 4),
    first=st.integers(1, 6),
    later=st.dictionaries(st.integers(1, 9), st.integers(1, 6), max_size=2),
    remainder=st.sampled_from(["pad", "drop"]),
    skips=st.lists(st.tuples(st.integers(0, 9), st.integers(1, 3)), max_size=2),
    data=st.data(),
)
def test_steps_are_those_of_a_plain_loop(count, epochs, first, later, remainder, skips, data):
    sizes, skips = {0: first} | later, [range(at, at + n) for at, n in sorted(skips)]
    assume(expected := plain_steps(count, epochs, sizes, remainder, skips))
    rows, options = examples(count).shuffle(1), {"remainder": remainder, "skip": skips}
    train = jd.Batches(rows, sizes, epochs=epochs, **options)
    wanted = [[ids(rows, [i], epoch)[0] for epoch, i in step] for step in expected]
    assert [real(batch) for batch in train] == wanted
    assert [real(train[step]) for step in range(len(train))] == wanted
    assert train.tokens_seen(len(train)) == {"rows": sum(map(len, wanted))}
    assert ids(train.delivered()) == [token for step in wanted for token in step]
    places = [(s, step.index(1)) for s, step in enumerate(wanted) if 1 in step]
    assert train.locate(document=0) == places

    step = data.draw(st.integers(0, len(train) - 1))
    size = len(train[step]["mask"])
    traces = [train.trace(step, row) for row in range(size)]
    assert [each.padding for each in traces] == [row >= len(wanted[step]) for row in range(size)]
    assert {each.epoch for each in traces} == {expected[step][0][0]}
    parts = [real(train.shard(host, 4, pad=True)[step]) for host in range(4)]
    assert [token for part in parts for token in part] == wanted[step]

    seen = train.seen(step)
    next_phase = jd.Batches(rows, sizes, epochs=epochs, after=seen, **options)
    assert [real(batch) for batch in next_phase] == wanted[step:]
    longer = jd.Batches(rows, sizes, epochs=epochs + 1, **options)
    for at in (step, len(train)):
        if all(skip.stop <= len(train) for skip in skips) or at < len(train):
            assert longer.check(json.loads(json.dumps(train.state(at)))) == at


@pytest.mark.parametrize("remainder", ["pad", "drop"])
@pytest.mark.parametrize("first", [None, 1, 3])
def test_a_finished_run_resumes_with_one_more_epoch(first, remainder):
    rows = examples(10).shuffle(0)
    with iter(jd.Loader(jd.Batches(rows, 4, epochs=first, remainder=remainder))) as iterator:
        done = list(iterator)
        state = iterator.get_state()
    epoch, longer = first or 1, jd.Batches(rows, 4, epochs=(first or 1) + 1, remainder=remainder)
    more = [token for batch in jd.Loader(longer, state=state) for token in real(batch)]
    assert more == ids(rows, epochs=epoch)[: 10 if remainder == "pad" else 8]
    assert len(done) == epoch * longer.steps_per_epoch == len(longer) - longer.steps_per_epoch


@pytest.mark.parametrize("kind", ["examples", "zip", "mixture"])
def test_both_remedies_for_a_longer_repeat_lose_no_row(kind):
    rows = examples(10)
    if kind == "zip":
        rows = jd.Zip(a=rows, b=rows).map(lambda b: {k: b[f"a_{k}"] for k in ("tokens", "mask")})
    rows = jd.Mixture([rows.shuffle(0)]) if kind == "mixture" else rows.shuffle(0)
    ran = jd.Batches(rows.repeat(3), 4)
    state = ran.state(len(ran))
    with pytest.raises(jd.ResumeError, match="last batch was padded.*give epochs.*after=earlier"):
        jd.Loader(jd.Batches(rows.repeat(4), 4), state=state)
    phase = jd.Loader(jd.Batches(rows.repeat(4), 4, after=ran.seen(state)), state=state)
    assert [token for batch in phase for token in real(batch)] == ids(rows, epochs=3)
    again = jd.Loader(jd.Batches(rows.repeat(3), 4, epochs=2), state=state)
    assert [token for batch in again for token in real(batch)] == ids(rows.repeat(6))[30:]


def test_a_resume_refuses_other_ends_of_past_epochs():
    rows = examples(10).shuffle(0)
    state = jd.Batches(rows, 4, epochs=3).state(4)
    for other in (jd.Batches(rows.repeat(3), 4), jd.Batches(rows, 4, epochs=3, remainder="drop")):
        with pytest.raises(jd.ResumeError, match="how each ends.*repeat or miss rows"):
            other.check(state)
    with pytest.raises(jd.ResumeError, match="seed of shuffle"):
        jd.Batches(examples(10).shuffle(1).repeat(3), 4).check(state)
    assert jd.Batches(rows.repeat(3), 4).check(jd.Batches(rows, 4, epochs=3).state(2)) == 2


def test_a_changed_source_ends_its_unread_rest_on_a_batch():
    corpus = jd.Corpus.from_documents(documents([3] * 11))
    first = jd.Batches(jd.Examples(corpus, 2).shuffle(0), 4, epochs=3)
    later = jd.Batches(jd.Examples(corpus, 5).shuffle(1), 3, epochs=2, after=first.seen(4))
    steps = [[i for i in batch["index"].tolist() if i >= 0] for batch in later]
    assert list(map(len, steps)) == [3, 3, 1, 3, 3, 3, 2]
    assert sorted(sum(steps[:3], first[3]["index"].tolist())) == list(range(11))
    assert sorted(sum(steps[3:], [])) == list(range(11))  # noqa: RUF017


def test_microbatches_pieces_and_metrics_allow_for_each_epochs_filler():
    rows = jd.Windows(jd.Corpus.from_documents([range(20)]), 4, targets=False)
    train = jd.Batches(rows, 4, epochs=2, microbatches=2, length=2)
    assert [batch["mask"].sum((1, 2)).tolist() for batch in train] == [[8, 8], [2, 2]] * 2
    with iter(jd.Loader(train)) as iterator:
        assert len(list(iterator)) == 4 and iterator.metrics()["tokens"] == 40


def test_many_short_epochs_are_read_as_they_are_indexed():
    train = jd.Batches(examples(3).shuffle(0), 4, epochs=300)
    for step, batch in enumerate(train):
        assert_same(batch, train[step])
    assert step == 299 and len(json.dumps(train.state(300))) < 2000


def test_what_epochs_refuses():
    rows = numbered(10)
    with pytest.raises(ValueError, match="Leave out repeat"):
        jd.Batches(rows.repeat(), 4, epochs=2)
    with pytest.raises(ValueError, match="no epoch has 11 rows"):
        jd.Batches(rows, 11, epochs=2, remainder="drop")
    with pytest.raises(ValueError, match="Use more epochs"):
        jd.Batches(rows, 4, epochs=2, steps=7)
    with pytest.raises(ValueError, match="Put it first"):
        jd.Batches(rows, 4, epochs=2, skip=[range(3, 4), range(1)])
    weighted = rows.map(lambda batch: batch | {"weights": batch["mask"] / 2})
    with pytest.raises(ValueError, match=r"filler=\{'weights': 0\}"):
        jd.Batches(weighted, 4, epochs=2)
    assert jd.Batches(weighted, 4, epochs=2, filler={"weights": 0})[2]["weights"].sum() == 1
    assert jd.Batches(rows, 4).steps_per_epoch == 3
    for train in (jd.Batches(rows.repeat(3), 4), jd.Batches(rows, {0: 1, 3: 2}, epochs=2)):
        with pytest.raises(ValueError, match=r"in place of repeat|Use len"):
            _ = train.steps_per_epoch


def test_a_config_has_the_same_epochs(tmp_path):
    jd.write(jd.Corpus.from_documents(documents([2] * 10)), tmp_path / "data")
    source = {"path": str(tmp_path / "data"), "rows": "examples"}
    keys = {"length": 1, "batch_size": 4, "epochs": 2, "sources": {"a": source}}
    ran = jd.load_config(keys).train
    python = jd.Batches(examples(10).shuffle(0), 4, epochs=3)
    longer = jd.load_config(keys | {"epochs": 3, "steps": 8}).train
    resumed = list(jd.Loader(longer, state=ran.state(6)))
    assert list(map(real, [*ran, *resumed])) == list(map(real, python))[:8]
    report = jd.plan(keys)
    assert (report["steps"], report["rows"], report["sources"]["a"]["epochs"]) == (6, 20, 2)

    weighted = {"sources": {"a": source | {"weight": 1}}, "size": 10}
    with pytest.raises(ValueError, match="stages.*in place of epochs and size"):
        jd.load_config(keys | weighted | {"stages": {4: {"a": 1}}})
    growing = keys | {"epochs": 9, "batch_size": {0: 4, "24 tokens": 2}}
    with pytest.raises(ValueError, match="count the filler.*remainder: drop"):
        jd.load_config(growing)
    train = jd.load_config(growing | {"remainder": "drop"}).train
    assert train.tokens_seen(6) == {"a": 24} and [len(train[s]["mask"]) for s in (5, 6)] == [4, 2]


def test_a_later_phase_counts_the_epochs_that_unchanged_rows_have_had():
    for rows in (examples(10).shuffle(0), jd.Mixture([examples(10).shuffle(0)])):
        seen = jd.Batches(rows, 4, epochs=5).seen(15)
        for epochs in (2, 4, 5):
            with pytest.raises(ValueError, match="For one more, give 6"):
                jd.Batches(rows, 4, epochs=epochs, after=seen)
        more = jd.Batches(rows, 4, epochs=6, after=seen)
        assert [token for batch in more for token in real(batch)] == ids(rows, epochs=5)


def test_a_later_phase_with_epochs_may_repeat_skips_that_were_out_of_order():
    rows, skip = examples(40).shuffle(0), [range(3, 4), range(1, 2)]
    first = jd.Batches(rows, 3, skip=skip)
    later = jd.Batches(rows, 3, epochs=2, skip=skip, after=first.seen(6))
    assert list(map(real, later))[: len(first) - 6] == list(map(real, first))[6:]

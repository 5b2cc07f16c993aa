import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import counting, documents, everything, ids


def test_the_picture_in_the_docs():
    rows = everything(jd.Windows(counting(10, 1), 5, overlap=2, targets=False))
    assert rows["tokens"].tolist() == [
        [1, 2, 3, 0, 0],
        [2, 3, 4, 5, 6],
        [5, 6, 7, 8, 9],
        [8, 9, 10, 0, 0],
    ]
    assert rows["mask"].tolist() == [
        [1, 1, 1, 0, 0],
        [0, 0, 1, 1, 1],
        [0, 0, 1, 1, 1],
        [0, 0, 1, 0, 0],
    ]


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=8),
    st.integers(1, 6),
    st.integers(0, 7),
    st.sampled_from([(), (-1,), (-1, -2)]),
    st.sampled_from([(), (-3,)]),
    st.sampled_from(["next", "labels", "none"]),
    st.booleans(),
    st.booleans(),
)
def test_against_a_plain_loop(lengths, stride, overlap, prefix, suffix, kind, segments, with_loss):
    docs, pad = documents(lengths), 3
    loss = [doc % 3 > 0 for doc in docs] if with_loss else None
    labels = [doc + 500 for doc in docs] if kind == "labels" else None
    corpus = jd.Corpus.from_documents(docs, loss_mask=loss, labels=labels)
    length, shift = stride + overlap + len(prefix + suffix), int(kind == "next")
    options = {"targets": kind != "none", "segments": segments, "prefix": prefix, "suffix": suffix}
    rows = jd.Windows(corpus, length, overlap=overlap, pad_id=pad, **options)
    owner, n = np.repeat(range(len(docs)), lengths), max(0, sum(lengths) - shift)
    assert len(rows) == -(-n // stride)
    for r, row in enumerate(rows):
        shown = range(max(0, r * stride - overlap), min(n, (r + 1) * stride))
        slots = [(i, pad, 0, owner[shown[0]]) for i in prefix]
        for p in shown:
            counts = p >= r * stride and not (segments and owner[p] != owner[p + shift])
            counts = counts and not (with_loss and (p + 1 + shift) % 3 == 0)
            slots.append((p + 1, p + 2 if shift else p + 501, int(counts), owner[p]))
        slots += [(i, pad, 0, owner[shown[-1]]) for i in suffix]
        tokens, targets, mask, owners = map(list, zip(*slots, strict=True))
        expected = {"tokens": tokens, "mask": mask} | (
            {} if kind == "none" else {"targets": targets}
        )
        if segments:
            expected["segment_ids"] = [len(set(owners[: i + 1])) for i in range(len(owners))]
            expected["positions"] = [i - owners.index(o) for i, o in enumerate(owners)]
        padded = {k: v + [pad * (k[0] == "t")] * (length - len(v)) for k, v in expected.items()}
        assert {name: values.tolist() for name, values in row.items()} == padded


@given(st.integers(2, 200), st.integers(1, 20), st.integers(0, 20))
def test_an_epochs_masks_cover_each_position_once(n, stride, overlap):
    rows = everything(jd.Windows(counting(n), stride + overlap, overlap=overlap).shuffle(1))
    assert sorted(rows["targets"][rows["mask"] == 1]) == list(range(1, n))
    assert len(jd.Windows(counting(n), stride, remainder="drop")) == (n - 1) // stride


def test_random_windows_reach_both_ends_evenly():
    counts = np.bincount(ids(jd.RandomWindows(counting(10), 4, seed=0), range(6000)))
    assert len(counts) == 6 and counts.min() > 900


@pytest.mark.parametrize(
    "make",
    [
        lambda c: jd.Windows(c, 0),
        lambda c: jd.Windows(c, 4.0),
        lambda c: jd.Windows(c, 4, overlap=4),
        lambda c: jd.Windows(c, 2, prefix=[1], suffix=[2]),
        lambda c: jd.Windows(c, 4, remainder="wrap"),
        lambda c: jd.Windows(c, 4, pad_id=2**31),
        lambda c: jd.Windows("a/path", 4),
        lambda c: jd.RandomWindows(c, 10, seed=0),
        lambda c: jd.RandomWindows(c, 4, seed=None),
    ],
)
def test_bad_arguments(make):
    with pytest.raises((ValueError, TypeError), match="must|need"):
        make(counting(10))


@pytest.mark.parametrize("targets", [False, True])
@pytest.mark.parametrize(
    ("size", "most", "stride"), [(700, 256, 192), (5, 8, 3), (8, 8, 3), (20, 8, 3), (30, 8, 7)]
)
def test_a_full_first_window_gives_the_contexts_of_the_strided_loop(size, most, stride, targets):
    wanted, done = {}, 0  # the first token that each target sees
    for begin in range(0, size, stride):
        end = min(begin + most, size)
        wanted |= dict.fromkeys(range(max(done, targets), end), begin)
        done = end
        if end == size:
            break
    length = most - targets  # the loop's last token is only a target
    options = {"overlap": length - stride, "targets": targets, "first": "full"}
    rows = jd.Windows(counting(size), length, **options)
    name = "targets" if targets else "tokens"
    found = [(token, row["tokens"][0]) for row in rows for token in row[name][row["mask"] == 1]]
    assert found == list(wanted.items()) and all(row["mask"].any() for row in rows)
    used = jd.Windows(counting(size), length, segments=True, **options).take(range(len(rows)))
    assert rows._padding_share() == pytest.approx(1 - used["segment_ids"].mean())
    whole = jd.Windows(counting(size), length, remainder="drop", **options)
    assert len(whole) == used["segment_ids"].all(1).sum()

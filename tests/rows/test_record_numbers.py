"""A row that stands for a record leads back to it, and joins it with no other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import documents, everything


def corpus(start, count=10):
    return jd.Corpus.from_documents(documents([3] * count, start))


def text_of(ids):
    return bytes(i for i in ids.tolist() if 0 < i < 256).decode()


@given(st.lists(st.sampled_from(["", None, "short", "far too long"]), min_size=1), st.booleans())
def test_index_leads_to_the_record_past_those_left_out(texts, is_shuffled):
    records = [{"input": text, "target": f"{i}"} for i, text in enumerate([*texts, "last"])]
    sides = jd.tokenize(records, "bytes", task="pairs", skip_bad=True)
    inputs, targets = (side.shuffle(1) if is_shuffled else side for side in sides)
    kept = [i for i in inputs.document_ids.tolist() if records[i]["input"]]

    pairs = jd.Batches(jd.Pairs(inputs, targets, 16, 4), 1)
    assert [text_of(batch["tokens"][0]) for batch in pairs] == list(map(str, kept))
    assert [pairs.locate(document=i) for i in kept] == [[(n, 0)] for n in range(len(kept))]

    rows = jd.Zip(a=jd.Examples(inputs, 8, long="drop"), b=jd.Examples(targets, 8, long="drop"))
    short = [i for i in kept if len(records[i]["input"]) < 8]
    assert everything(rows)["a_index"].tolist() == short
    assert [text_of(row["b_tokens"]) for row in rows] == list(map(str, short))
    assert rows.sides["a"].stats.dropped_long_documents == len(kept) - len(short)


def test_an_empty_document_of_another_tool_keeps_its_row():
    assert len(jd.Examples(jd.Corpus.from_documents([[1, 2], [], [3, 4]]), 4)) == 3


class Joined(jd.Transform):
    def apply(self, rows, keys):
        return rows


A, B = corpus(100), corpus(200)


@pytest.mark.parametrize(
    ("first", "second", "row"),
    [
        (jd.Examples(A, 4).shuffle(0), jd.Examples(B, 4).shuffle(1), 0),
        (jd.Examples(A.split(1, 1)[0], 4), jd.Examples(B.split(1, 1)[1], 4), 0),
        (jd.Examples(A.drop([7]), 4), jd.Examples(B.drop([8]), 4), 7),
        (jd.Examples(A, 4).sample(0), jd.Examples(B, 4).sample(1), 0),
        (jd.Examples(A, 4).shuffle(0), jd.Examples(B, 4).shuffle(0).subset("0-1"), 0),
        (jd.Packed(A, 2, seed=0), jd.Packed(B, 2, seed=1), 0),
        (jd.Mixture([jd.Examples(A, 4)]), jd.Mixture([jd.Examples(B.shuffle(0), 4)]), 0),
    ],
)
def test_a_zip_of_different_records_is_refused(first, second, row):
    with pytest.raises(ValueError, match=f"Row {row} .* different records.*Transform"):
        jd.Zip(a=first, b=second)
    on_purpose = Joined({"a": first, "b": second})
    assert (on_purpose[row]["b_tokens"] == second[row]["tokens"]).all()


def test_one_misplaced_record_among_many_is_found():
    a, b = (jd.Corpus.from_documents(np.full((20_000, 2), i)) for i in (1, 2))
    with pytest.raises(ValueError, match="Row 12345 "):
        jd.Zip(a=jd.Examples(a.drop([12_345]), 2), b=jd.Examples(b.drop([12_346]), 2))


def test_stored_sides_in_different_orders_are_refused(tmp_path):
    for name, each in {"a": A, "b": B}.items():
        jd.write(jd.Examples(each, 4), tmp_path / name, "hdf5")
    a, b = (jd.Samples(tmp_path / name) for name in "ab")
    with pytest.raises(ValueError, match="different records"):
        jd.Zip(a=a.shuffle(0), b=b.shuffle(1))
    batch = everything(jd.Zip(a=a, b=b).shuffle(0))
    assert (batch["a_index"] == batch["b_index"]).all()


def test_what_a_zip_may_join():
    a, b, others = jd.Examples(A, 4), jd.Examples(B, 4), corpus(300, 20)
    for rows in (
        jd.Zip(a=a.shuffle(0), b=b.shuffle(0)),
        jd.Zip(a=a, b=b, negative=b.shuffle(1)),
        jd.Zip(a=jd.Examples(A.shuffle(3), 4), b=jd.Examples(B.shuffle(3), 4)),
    ):
        batch = everything(rows)
        assert (batch["a_index"] == batch["b_index"]).all()
    assert len(jd.Zip(anchor=a, negative=a.shuffle(1))) == 10
    assert len(jd.Zip(query=a, passage=jd.Examples(others.select(range(19, 9, -1)), 4))) == 10


def test_pairs_of_different_records_are_refused(tmp_path):
    with pytest.raises(ValueError, match="input 7 and target 8.*jd.write"):
        jd.Pairs(A.drop([8]), B.drop([7]), 4, 4)
    assert jd.Pairs(A.drop([7]), B.drop([7]), 4, 4)[7]["tokens"][0] == 224
    for name, view in {"a": A.drop([8]), "b": B.drop([7])}.items():
        jd.write(view, tmp_path / name, "hdf5")
    row = jd.Pairs(jd.Corpus(tmp_path / "a"), jd.Corpus(tmp_path / "b"), 4, 4)[7]
    assert (row["encoder_tokens"][0], row["tokens"][0]) == (121, 224)


def test_a_subset_may_not_part_an_answer_from_its_prompt():
    answers = jd.Corpus.from_documents(documents([4] * 10), loss_mask=[[0, 0, 1, 1]] * 10)
    with pytest.raises(ValueError, match="cuts document 8 in two. Use split"):
        jd.Examples(answers.subset("0.85-1").shuffle(0), 4)
    assert jd.Examples(answers.split(85, 15)[1], 4)[0]["tokens"][:3].tolist() == [33, 34, 35]
    with pytest.raises(ValueError, match="cuts document 8 in two. Use split"):
        jd.Pairs(A.subset("0.85-1"), B.subset("0.85-1"), 4, 4)
    row = jd.Pairs(A, B, 4, 4).split(8, 2)[1][0]
    assert (row["encoder_tokens"][0], row["tokens"][0]) == (124, 224)


def test_a_zip_checks_the_records_of_any_kind_that_keeps_within_documents():
    class Tails(jd.SpanRows):
        crosses_documents = False

        def __len__(self):
            return self.corpus.num_documents

        def spans(self, indices, epochs):
            start, stop = self.corpus.document_bounds(indices)
            return jd.Spans(np.maximum(start, stop - self.length), stop)

    good = jd.Corpus.from_documents([[1, 2, 3], [], [4, 5], [6, 7]])
    bad = jd.Corpus.from_documents([[1, 9], [8, 9], [], [6, 9, 9]])
    pairs = jd.Zip(good=Tails(good, 2, targets=False), bad=Tails(bad, 2, targets=False))
    assert pairs[3]["good_tokens"].tolist() == [6, 7] and pairs[3]["bad_tokens"].tolist() == [9, 9]
    with pytest.raises(ValueError, match="joins different records"):
        jd.Zip(good=Tails(good, 2), bad=Tails(bad.select([3, 1, 2, 0]), 2))

"""Which columns are a side of the row, for token budgets, `length=`, filler rows and `show`."""

import pytest

import jaxlm_data as jd
from tests.helpers import counting, documents

CORPUS = jd.Corpus.from_documents(documents([9] * 40))
WINDOWS, EXAMPLES = jd.Windows(counting(999), 8), jd.Examples(CORPUS, 8)


def with_copy(rows):
    return rows.map(lambda batch: batch | {"original_tokens": batch["tokens"]})


def stored(rows, folder):
    jd.write(rows, folder)
    return jd.Samples(folder)


def renaming(rows, **names):
    return rows.map(lambda batch: {new: batch[old] for new, old in names.items()})


PAIRS = jd.Pairs(CORPUS, CORPUS, 8, 8)
SIDES = {
    "plain": (WINDOWS, [""]),
    "a copy": (with_copy(WINDOWS), [""]),
    "a copy in a mixture": (jd.Mixture([with_copy(WINDOWS)]).shuffle(0), [""]),
    "pairs": (PAIRS, ["encoder", "decoder"]),
    "an encoder from a map": (
        WINDOWS.map(lambda batch: batch | {"encoder_tokens": batch["tokens"]}),
        ["encoder", "decoder"],
    ),
    "a zip": (jd.Zip(good=EXAMPLES, bad=EXAMPLES), ["good", "bad"]),
    "a zip of copies": (jd.Zip(good=with_copy(EXAMPLES), bad=EXAMPLES).map(dict), ["good", "bad"]),
    "renamed": (renaming(WINDOWS, input_tokens="tokens", targets="targets", mask="mask"), [""]),
    "a renamed decoder": (
        renaming(PAIRS, encoder_tokens="encoder_tokens", decoder_tokens="tokens", mask="mask"),
        ["encoder", "decoder"],
    ),
    "a side of bare tokens": (
        jd.Zip(query=EXAMPLES, page=renaming(EXAMPLES, tokens="tokens")),
        ["query", "page"],
    ),
}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("name", SIDES)
def test_a_budget_length_and_show_agree_on_the_sides(name, is_stored, tmp_path):
    rows, sides = SIDES[name]
    rows = stored(rows, tmp_path / "rows") if is_stored else rows
    train = jd.Batches(rows.repeat(), 2, tokens=1600)
    assert len(train) == 100 // len(sides) and jd.plan(train)["tokens"] == 1600
    titles = [line.strip(" :") for line in jd.show(train, 0, 0).splitlines() if line.endswith(":")]
    if len(sides) == 1:
        assert jd.Batches(rows, 2, length=4)[0]["mask"].shape == (4, 4) and len(titles) < 2
    else:
        assert sorted(titles) == sorted(sides)
        with pytest.raises(ValueError, match="one sequence"):
            jd.Batches(rows, 2, length=4)


def test_a_map_that_renames_sides_keeps_their_number():
    one = renaming(WINDOWS, input_tokens="tokens", target_tokens="targets")
    two = renaming(PAIRS, source_tokens="encoder_tokens", tokens="tokens")
    assert [len(jd.Batches(rows.repeat(), 2, tokens=1600)) for rows in (one, two)] == [100, 50]
    assert jd.Batches(one.repeat(), 2, length=4)[0]["target_tokens"].shape == (4, 4)


def test_a_mask_of_another_name_is_scored():
    rows = renaming(WINDOWS, tokens="tokens", loss_mask="mask")
    assert jd.plan(jd.Batches(rows, 25))["scored_tokens"] == 998


def test_a_copy_of_the_mask_is_not_scored_again():
    rows = WINDOWS.map(lambda batch: batch | {"original_mask": batch["mask"]})
    assert jd.plan(jd.Batches(rows, 25))["scored_tokens"] == 998


def test_a_plain_kind_may_define_its_filler():
    class Weighted(jd.Rows):
        def __len__(self):
            return 1

        def take(self, indices, epochs=0):
            return {"tokens": [[5]] * len(indices), "weights": [[1]] * len(indices)}

        def filler(self):
            return {"weights": 0}

    assert jd.Batches(Weighted(), 2)[0]["weights"].tolist() == [[1], [0]]

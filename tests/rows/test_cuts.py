"""Which end of a long example is kept, the suffix that survives, and what is left unscored."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, documents, everything

EOS, PAD = 2, -7
# Each token comes with its mask. There are few ids, so that many documents end in the suffix.
DOCUMENTS = st.lists(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1)), max_size=9), min_size=1, max_size=8
)
OPTIONS = st.fixed_dictionaries(
    {
        "length": st.integers(3, 6),
        "keep": st.sampled_from(["head", "tail"]),
        "suffix": st.sampled_from([[], [EOS], [EOS, 3]]),
        "pad": st.sampled_from(["left", "right"]),
        "targets": st.booleans(),
    }
)


def plain_row(ids, mask, has_mask, length, keep, suffix, pad, targets):
    """Returns a document's row, and how many tokens were cut off."""
    own = None
    if suffix and ids[-len(suffix) :] == suffix:
        own = mask[-len(suffix) :]
        ids, mask = ids[: -len(suffix)], mask[: -len(suffix)]
    room = length + targets - len(suffix)
    kept = slice(room) if keep == "head" else slice(-room, None)
    cut, ids, mask = max(len(ids) - room, 0), ids[kept], mask[kept]
    is_scored = not has_mask or (len(ids) > targets and mask[-1])
    keeps_own = own and (keep == "tail" or not cut)
    text, mask = ids + suffix, mask + (own if keeps_own else [int(is_scored)] * len(suffix))
    row = {"tokens": text, "mask": mask}
    if targets:
        row = {"tokens": text[:-1], "targets": text[1:], "mask": mask[1:]}
    count = len(row["tokens"])
    row |= {"segment_ids": [1] * count, "positions": list(range(count))}
    for name, values in row.items():
        padding = [PAD if name in ("tokens", "targets") else 0] * (length - count)
        row[name] = values + padding if pad == "right" else padding + values
    return row, cut


@given(DOCUMENTS, OPTIONS, st.booleans(), st.booleans(), st.sets(st.integers(0, 7)))
def test_rows_and_stats_are_those_of_a_plain_loop(pairs, options, has_mask, drops, excluded):
    docs = [[token for token, _ in doc] for doc in pairs]
    masks = [[flag if has_mask else 1 for _, flag in doc] for doc in pairs]
    view = jd.Corpus.from_documents(docs, loss_mask=masks if has_mask else None).shuffle(0)
    drops = drops and options["keep"] == "head"
    rows = jd.Examples(view, long="drop" if drops else "truncate", pad_id=PAD, **options)
    made = [(i, *plain_row(docs[i], masks[i], has_mask, **options)) for i in view.document_ids]
    made = [(i, row, cut) for i, row, cut in made if not (drops and cut)]
    assert [{n: v.tolist() for n, v in row.items()} for row in rows] == [
        row | {"index": i} for i, row, _ in made
    ]
    assert rows.stats.real_slots == sum(sum(row["segment_ids"]) for _, row, _ in made)
    assert rows.stats.truncated_tokens == sum(cut for *_, cut in made)
    unscored = [i for i, row, cut in made if cut and not any(row["mask"])]
    assert rows.stats.unscored_documents == len(unscored)

    assume(made and options["suffix"])
    excluded = [i for i in excluded if i < len(docs) and docs[i] not in ([], options["suffix"])]
    batches = jd.Batches(rows, len(rows), exclude={0: excluded} if excluded else None)
    batch = batches[0]
    for place, (i, row, _) in enumerate(made):
        if i in excluded:
            row = {n: [PAD if n in ("tokens", "targets") else 0] * len(v) for n, v in row.items()}
        assert {name: batch[name][place].tolist() for name in row} == row
        assert batch["index"][place] == (-1 if i in excluded else i)
        if len(docs[i]) > 2:
            assert batches.trace(0, place).documents == ([] if i in excluded else [i])
            assert batches.locate(document=i) == ([] if i in excluded else [(0, place)])


@pytest.mark.parametrize("targets", [True, False])
def test_a_corpus_gives_the_same_rows_with_and_without_its_own_eos(tmp_path, targets):
    texts, options = ["a long text", "a", "exact"], {"suffix": [256], "targets": targets}
    jd.prepare([{"text": text} for text in texts], tmp_path / "a", "bytes")
    own, bare = (
        everything(jd.Examples(corpus, 6, long="truncate", **options))
        for corpus in (jd.Corpus(tmp_path / "a"), jd.tokenize(texts, "bytes", eos="none"))
    )
    assert_same(own, bare)
    assert (own["targets" if targets else "tokens"] == 256).sum(1).tolist() == [1, 1, 1]


def test_what_cannot_be_honoured_is_refused_with_a_remedy_that_works():
    corpus = jd.Corpus.from_documents([[5, 6, 7, 8], [5, 6, 7, EOS]])
    for long in (None, "drop"):
        with pytest.raises(ValueError, match="give long='truncate' too"):
            jd.Examples(corpus, 9, long=long, keep="tail")
    with pytest.raises(ValueError, match="1 documents do not fit.*number 0.*at least 5"):
        jd.Examples(corpus, 4, suffix=[EOS], targets=False)
    assert jd.Examples(corpus, 5, suffix=[EOS], targets=False)[0]["tokens"][-1] == EOS
    with pytest.raises(ValueError, match="no room"):
        jd.Examples(corpus, 1, suffix=[EOS], targets=False, long="truncate")
    with pytest.raises(ValueError, match="label -100"):
        jd.Examples(jd.Corpus.from_documents([[5, 6, EOS]], labels=[[0, 1, 1]]), 4, suffix=[EOS])
    tagged = jd.Corpus.from_documents([[5, 6, 7, EOS]], labels=[[-100, -100, 1, -100]])
    rows = jd.Examples(tagged, 3, suffix=[EOS], long="truncate")
    assert rows[0]["tokens"].tolist() == [5, 6, EOS] and not rows[0]["mask"].any()
    assert rows.stats.unscored_documents == 1


@pytest.mark.parametrize("keep", ["head", "tail"])
@pytest.mark.parametrize("targets", [True, False])
def test_a_later_phase_gives_each_unread_example_once_and_whole(keep, targets):
    docs = [[*doc, EOS] for doc in documents([2, 9, 4, 7, 3, 5, 8, 2, 6, 4, 9, 3], start=10)]
    corpus = jd.Corpus.from_documents(docs)
    options = {"long": "truncate", "keep": keep, "suffix": [EOS], "targets": targets}
    first = jd.Batches(jd.Examples(corpus, 5, **options).shuffle(0), 2)
    read = {*first[0]["index"], *first[1]["index"]}
    later = jd.Batches(jd.Examples(corpus.drop([0]), 5, **options), 1, after=first.seen(2))
    rest = [later[step] for step in range(2, len(later))]
    unread = [i for i in range(1, 12) if i not in read]
    joined = {name: np.concatenate([batch[name] for batch in rest]) for name in rest[0]}
    assert_same(joined, jd.Examples(corpus, 5, **options).take(unread))
    rest = jd.Examples(first.seen(2).unread(corpus, context=targets), 5, **options)
    assert set(everything(rest)["index"]) == set(range(12)) - read
    longer = jd.Batches(jd.Examples(corpus, 12, **options), 8, after=first.seen(2))
    assert_same(longer[2], jd.Examples(corpus, 12, **options).take(sorted({*range(12)} - read)))


def test_a_prompt_keeps_its_last_token_unless_targets_are_asked_for():
    prompts = jd.tokenize(["2+2="], "bytes", task="prompt")
    row = jd.Examples(prompts, 5, pad="left")[0]
    assert row["tokens"].tolist() == [0, *b"2+2="] and "targets" not in row
    assert jd.Examples(prompts, 3, targets=True)[0]["targets"].tolist() == [*b"+2="]

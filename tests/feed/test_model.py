import jax
import numpy as np
import pytest

import jaxlm_data as jd
from examples import model


@pytest.mark.parametrize("run", [lambda fn: fn, jax.jit])
def test_masks(run):
    ids = np.array([[1, 1, 2, 0]])
    both = [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert run(jd.bidirectional_mask)(ids).tolist() == [[both]]
    assert run(jd.causal_mask)(ids).tolist() == [[np.tril(both).tolist()]]


def test_maxtext_scores_only_where_the_mask_does():
    corpus = jd.Corpus.from_documents([[5, 6, 7], [8, 9]], loss_mask=[[0, 0, 1], [1, 1]])
    assert {name: v.tolist() for name, v in jd.to_maxtext(jd.Packed(corpus, 4)[0]).items()} == {
        "inputs": [5, 6, 8, 0],
        "targets": [6, 7, 9, 0],
        "inputs_position": [0, 1, 0, 0],
        "targets_position": [0, 1, 0, 0],
        "inputs_segmentation": [1, 1, 2, 0],
        "targets_segmentation": [0, 1, 2, 0],
    }
    with pytest.raises(ValueError, match="segments=True"):
        jd.to_maxtext(jd.Windows(corpus, 4)[0])


def test_a_packed_documents_loss_is_its_loss_alone():
    docs = [np.random.default_rng(n).integers(0, 50, n) for n in (12, 9, 6)]
    batch = jd.Packed(jd.Corpus.from_documents(docs), 32).take([0])
    params, losses = model.init(jax.random.key(0), 50), jax.jit(model.token_losses)
    leaky = losses(params, {k: v for k, v in batch.items() if k != "segment_ids"})
    for number, doc in enumerate(docs, 1):
        alone = losses(params, jd.Windows(jd.Corpus.from_documents([doc]), 32).take([0]))
        here = batch["segment_ids"] == number
        np.testing.assert_allclose(losses(params, batch)[here], alone[0, : len(doc) - 1], 1e-5)
        assert number == 1 or not np.allclose(leaky[here], alone[0, : len(doc) - 1], 1e-3)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_masks_by_position_and_with_a_prefix(wrap):
    segments = np.array([[1, 1, 1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1, 0, 0]])
    positions = np.array([[0, 1, 2, 3, 0, 1, 2, 0], [0, 1, 2, 3, 4, 5, 0, 0]])
    prefix = np.array([[1, 1, 0, 0, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0]])
    order = np.array([0, 1, 6, 7, 2, 3, 4, 5])
    s, p, two_way = (values[:, order] for values in (segments, positions, prefix))
    mask = wrap(lambda s, p, prefix: jd.causal_mask(s, p, prefix=prefix))(s, p, two_way)
    assert mask.shape == (2, 1, 8, 8) and mask.any(-1).all()
    for row, query, key in np.ndindex(2, 8, 8):
        sees = order[key] <= order[query] or (two_way[row, query] and two_way[row, key])
        if s[row, query]:
            assert mask[row, 0, query, key] == (s[row, query] == s[row, key] and bool(sees))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("pad", ["left", "right"])
def test_to_dpo_finds_the_answers_after_prompts_that_lost_their_starts(wrap, pad):
    answers = [("Yes, quite", "No"), ("No", "Yes, quite"), ("Ok", "No")]
    records = [{"prompt": "0123456789:", "chosen": a, "rejected": b} for a, b in answers]
    sides = jd.tokenize(records, "bytes", task="preference", eos="none")
    chosen, rejected = (jd.Examples(s, 13, long="truncate", keep="tail", pad=pad) for s in sides)
    batch = jd.Zip(chosen=chosen, rejected=rejected).take(range(3))
    columns = wrap(lambda batch: jd.to_dpo(batch, 12, 12))(batch)
    for name in ("prompt", "chosen", "rejected"):
        ids, mask = (np.asarray(columns[f"{name}_{part}"]) for part in ("ids", "mask"))
        texts = [
            bytes(row[kept == 1].tolist()).decode() for row, kept in zip(ids, mask, strict=True)
        ]
        assert texts == [record[name] for record in records]

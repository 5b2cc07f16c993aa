"""`Examples`, `Zip`, filler rows and the DPO columns."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, documents

SIZES = st.lists(st.integers(0, 9), min_size=1, max_size=12)


def examples(*sizes, length=4, **options):
    return jd.Examples(jd.Corpus.from_documents(documents(sizes)), length, **options)


@given(
    SIZES, st.sampled_from(["truncate", "drop"]), st.sampled_from(["left", "right"]), st.booleans()
)
def test_rows_are_the_documents_in_order(sizes, long, pad, targets):
    docs = [list(doc) for doc in documents(sizes)]
    masks = [[token % 2 for token in doc] for doc in docs]
    corpus = jd.Corpus.from_documents(docs, loss_mask=masks)
    rows, shift = (
        jd.Examples(corpus, 5, long=long, pad=pad, targets=targets, pad_id=-7),
        int(targets),
    )
    kept = [i for i, doc in enumerate(docs) if long == "truncate" or len(doc) <= 5 + shift]
    assert len(rows) == len(kept)
    for row, i in zip(rows, kept, strict=True):
        doc, count = docs[i][: 5 + shift], max(0, min(len(docs[i]) - shift, 5))
        wanted = {"tokens": doc[:count], "mask": masks[i][shift : shift + count]}
        wanted |= {"segment_ids": [1] * count, "positions": list(range(count))}
        wanted |= {"targets": doc[1:]} if targets else {}
        for name, values in wanted.items():
            padding = [-7 if name in ("tokens", "targets") else 0] * (5 - count)
            assert row[name].tolist() == (values + padding if pad == "right" else padding + values)
        assert row["index"] == i and row.keys() == {*wanted, "index"}
    stats, excess = rows.stats, [len(doc) - 5 - shift for doc in docs if len(doc) > 5 + shift]
    if long == "drop":
        assert (stats.dropped_long_documents, stats.truncated_documents) == (len(excess), 0)
        assert stats.dropped_long_tokens == sum(excess) + len(excess) * (5 + shift)
    else:
        assert (stats.truncated_documents, stats.truncated_tokens) == (len(excess), sum(excess))
    assert stats.real_slots == sum(int(row["segment_ids"].sum()) for row in rows)


def test_a_long_document_is_refused_with_a_length_that_works():
    with pytest.raises(ValueError, match="1 documents do not fit.*number 1.*at least 8"):
        examples(3, 9)
    assert examples(3, 9, length=8).stats.truncated_documents == 0


def test_index_counts_in_the_corpus_as_opened():
    corpus = jd.Corpus.from_documents(documents([2] * 10))
    assert [row["index"] for row in jd.Examples(corpus.split(7, 3)[1], 1)] == [7, 8, 9]
    assert [row["index"] for row in jd.Examples(corpus.subset("0.1-0.2,0.8-1"), 1)] == [1, 8, 9]


def test_a_filler_row_has_no_index_and_no_loss_under_any_wrapper():
    rows = examples(2, 3, 4)
    weighted = rows.map(lambda rows: rows | {"weights": rows["mask"] * 0.5})
    for wrapped in (rows, rows.shuffle(0), weighted, jd.Mixture([rows])):
        last = jd.Batches(wrapped, 2, microbatches=2)[1]
        assert last["index"][1] == -1 != last["index"][0] and not last["mask"][1].any()
    assert jd.Batches(weighted, 2)[1]["weights"][1].any()
    assert not jd.Batches(weighted, 2, filler={"weights": 0})[1]["weights"][1].any()
    renamed = rows.map(lambda rows: {"w": rows["mask"], "index": rows["index"]})
    with pytest.raises(ValueError, match="needs a mask column.*filler="):
        jd.Batches(renamed, 2)
    assert not jd.Batches(renamed, 2, filler={"w": 0})[1]["w"][1].any()
    with pytest.raises(ValueError, match="filler names 'x'"):
        jd.Batches(rows, 3, filler={"x": 0})


def test_examples_mix_with_rows_that_have_no_index():
    rows = examples(2, 3)
    for other in (jd.Packed(rows.corpus, 4), jd.Packed(rows.corpus, 4).map(dict)):
        mix = jd.Mixture([other, rows], order="concat")
        assert mix.take(range(3))["index"].tolist() == [-1, 0, 1]
        assert mix[0].keys() == mix[1].keys() == mix.shapes.keys()


def test_left_padding_traces_in_pieces():
    batches = jd.Batches(examples(3, 4, length=6, pad="left"), 2, length=3)
    assert [batches.trace(0, row).spans for row in range(4)] == [
        [],
        [("<memory>", 0, 3)],
        [],
        [("<memory>", 3, 7)],
    ]


def test_a_document_that_one_side_drops_leaves_both():
    a, b = examples(2, 9, 3, 4, long="drop"), examples(2, 3, 9, 4, long="drop")
    pairs = jd.Zip(a=a, b=b)
    batch = jd.Batches(pairs, 3)[0]
    assert batch["a_index"].tolist() == batch["b_index"].tolist() == [0, 3, -1]
    assert not batch["a_mask"][2].any() and not batch["b_mask"][2].any()
    assert_same({name: batch[f"a_{name}"][1] for name in a.shapes}, a[2])
    assert pairs.sides["a"].stats.dropped_long_documents == 2 and len(a) == 3
    assert jd.Batches(pairs, 1).trace(1, 0).spans == [("<memory>", 14, 18)] * 2
    with pytest.raises(ValueError, match="drop different documents"):
        jd.Zip(a=a.shuffle(0), b=b.shuffle(0))
    with pytest.raises(ValueError, match="as many documents.*'a': 4, 'b': 3"):
        jd.Zip(a=a, b=examples(2, 2, 2))
    with pytest.raises(ValueError, match="as many rows.*'a': 3, 'b': 6"):
        jd.Zip(a=a, b=a.repeat(2))
    with pytest.raises(ValueError, match="one sequence"):
        jd.Batches(pairs, 1, length=2)


def kinds(seed=0, second=(3, 4, 5)):
    corpus = jd.Corpus.from_documents(documents([*second, 30]))
    rows = jd.Examples(corpus, 4, long="truncate")
    return {
        "examples": rows,
        "zip": jd.Zip(a=examples(2, 3, 4, 5), b=rows),
        "spans": jd.SpanCorrupted(corpus, 8, sentinel_id=999, eos_id=998, seed=seed),
    }


@pytest.mark.parametrize("name", kinds())
def test_each_kind_mixes_shards_and_resumes(name):
    def run(rows):
        return jd.Batches(
            jd.Mixture({"x": rows.shuffle(0), "y": rows}, {"x": 3, "y": 1}), 4, steps=9
        )

    train = run(kinds()[name])
    halves = [train.shard(host, 2)[5] for host in range(2)]
    assert_same({k: np.concatenate([half[k] for half in halves]) for k in train[5]}, train[5])
    state = json.loads(json.dumps(train.state(5)))
    assert_same(next(iter(jd.Loader(run(kinds()[name]), state=state))), train[5])
    with pytest.raises(jd.ResumeError, match="data of source 'x'"):
        run(kinds(second=(4, 4, 5))[name]).check(state)
    assert train.trace(5, 0).source == "x" and train.trace(5, 0).spans
    with pytest.raises(ValueError, match="max_epochs"):
        jd.Mixture([kinds()[name]], [1], size=99, max_epochs=2)


IDS = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@given(st.lists(st.tuples(IDS, IDS, IDS), min_size=3, max_size=3), st.booleans(), st.booleans())
def test_the_dpo_columns_are_maxtexts(triples, targets, left):
    sides = {}
    for side, name in enumerate(["chosen", "rejected"], 1):
        corpus = jd.Corpus.from_documents(
            [each[0] + each[side] for each in triples],
            loss_mask=[[0] * len(each[0]) + [1] * len(each[side]) for each in triples],
        )
        sides[name] = jd.Examples(
            corpus, 7 + side, targets=targets, pad="left" if left else "right"
        )
    wanted = {}
    for prompt, *answers in [*triples, ([], [], [])]:
        parts = {"prompt": ([9] * 3 + prompt)[-3:]}
        parts |= {name: (answer + [9] * 3)[:3] for name, answer in zip(sides, answers, strict=True)}
        for name, ids in parts.items():
            wanted.setdefault(f"{name}_ids", []).append(ids)
            wanted.setdefault(f"{name}_mask", []).append([int(i != 9) for i in ids])
    pairs = jd.Zip(**sides)
    columns = jd.to_dpo(jd.Batches(pairs, 4)[0], 3, 3, pad_id=9)
    assert {name: values.tolist() for name, values in columns.items()} == wanted
    assert {values.dtype for values in columns.values()} == {np.dtype("int32")}
    mapped = jd.Batches(pairs.map(lambda rows: jd.to_dpo(rows, 3, 3, pad_id=9)), 4)[0]
    assert all(mapped[name].tolist() == wanted[name] for name in wanted if "mask" in name)


def test_the_dpo_columns_under_jit_and_with_microbatches():
    records = [{"prompt": "Q" * n, "chosen": "yes", "rejected": "no"} for n in range(1, 4)]
    corpora = jd.tokenize(records, "bytes", task="preference")
    pairs = jd.Zip(chosen=jd.Examples(corpora[0], 8), rejected=jd.Examples(corpora[1], 8))
    flat = jd.to_dpo(jd.Batches(pairs, 4)[0], 2, 4)
    jitted = jax.jit(lambda batch: jd.to_dpo(batch, 2, 4))(jd.Batches(pairs, 4, microbatches=2)[0])
    assert flat["chosen_ids"][0].tolist() == [*b"yes", 256]
    assert all((jitted[name].reshape(4, -1) == flat[name]).all() for name in flat)


def test_a_zip_joins_one_of_its_own_sides():
    pairs = jd.Zip(a=examples(2, 9, 3, long="drop"), b=examples(9, 3, 3, long="drop"))
    assert jd.Zip(pair=pairs, again=pairs.sides["a"])[0]["again_index"] == 2


def test_stored_examples_and_zips_clear_their_filler_rows(tmp_path):
    rows = examples(2, 3, 4)
    for name, kind in {"examples": rows, "zip": jd.Zip(a=rows, b=rows)}.items():
        jd.write(kind, tmp_path / name)
        assert_same(jd.Batches(jd.Samples(tmp_path / name), 4)[0], jd.Batches(kind, 4)[0])


def test_the_dpo_columns_where_an_explicit_axis_shards_the_sequence():
    batch = jd.Batches(jd.Zip(chosen=examples(3, 4), rejected=examples(3, 5)), 2)[0]
    mesh = jax.make_mesh((1, 1), ("rows", "slots"), (jax.sharding.AxisType.Explicit,) * 2)
    sharding = jax.NamedSharding(mesh, jax.P("rows", "slots"))
    placed = {name: jax.device_put(v, sharding) for name, v in batch.items() if v.ndim > 1}
    columns = jax.jit(lambda batch: jd.to_dpo(batch, 2, 4))(placed)
    assert_same(jax.device_get(columns), jd.to_dpo(batch, 2, 4))

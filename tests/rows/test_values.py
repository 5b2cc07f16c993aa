"""A value for each example: `Examples(columns=…)`, and the column `document`."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxlm_data as jd
from tests.helpers import assert_same, documents, everything

NAMES = {"label": np.int32, "score": np.float32, "good": np.int32}
RECORDS = [
    {"text": chr(65 + i) * (i % 9), "label": i + 1, "score": i / 4 + 1, "good": i % 3 == 0}
    for i in range(40)
]


def labelled(records=RECORDS):
    return jd.tokenize(records, "bytes", keep=list(NAMES))


def examples(corpus, **options):
    return jd.Examples(corpus, 6, long="truncate", columns=list(NAMES), **options)


def assert_right(batch, side=""):
    """Each row has its own record's text and values, and one without an `index` has zeros."""
    for place, i in np.ndenumerate(batch[f"{side}index"]):
        for name, dtype in NAMES.items():
            assert batch[side + name].dtype == dtype
            assert batch[side + name][place] == (RECORDS[i][name] if i >= 0 else 0)
        assert 65 + i in batch[f"{side}tokens"][place] or i == -1


WRAPPERS = {
    "plain": lambda rows: rows,
    "blocks": lambda rows: rows.shuffle(0, block=2, window=2),
    "pickled": lambda rows: pickle.loads(pickle.dumps(rows)),
    "mixture": lambda rows: jd.Mixture([rows, rows.map(dict).shuffle(1)]),
    "zip": lambda rows: jd.Zip(a=rows, b=jd.Examples(rows.corpus, 7, long="drop")),
}


@given(
    st.lists(st.integers(0, 39), min_size=1, max_size=12),
    st.sampled_from(list(WRAPPERS)),
    st.sampled_from([{}, {"pad": "left", "keep": "tail", "suffix": [256]}]),
    st.sampled_from([None, 2]),
    st.sets(st.integers(0, 39), min_size=1),
)
def test_values_stay_with_their_rows(chosen, wrapper, options, microbatches, excluded):
    assume(any(0 < i % 9 < 8 for i in chosen))
    rows = WRAPPERS[wrapper](examples(labelled().select(chosen).shuffle(0), **options))
    side, exclude = "a_" * (wrapper == "zip"), sorted(excluded)
    exclude = dict.fromkeys("01", exclude) if wrapper == "mixture" else exclude
    batches = jd.Batches(rows, 4, microbatches=microbatches, exclude={0: exclude})
    found = []
    for host in range(3):
        for batch in batches.shard(host, 3, pad=True):
            assert_right(batch, side)
            found += [i for i in batch[f"{side}index"].ravel().tolist() if i >= 0]
    every = everything(rows)[f"{side}index"].tolist()
    assert sorted(found) == sorted(i for i in every if i not in excluded)


def test_values_reach_the_devices_and_a_later_phase():
    first = jd.Batches(examples(labelled()).shuffle(0), 4)
    later = jd.Batches(examples(labelled().shuffle(1)), 8, after=first.seen(3))
    batches = [*(first[step] for step in range(3)), *jax.device_get(list(jd.Loader(later)))]
    for batch in batches:
        assert_right(batch)
    found = np.concatenate([batch["index"] for batch in batches])
    assert sorted(found[found >= 0]) == [i for i in range(40) if i % 9]


def test_a_resume_notices_a_changed_value():
    state = jd.Batches(examples(labelled()), 4).state(2)
    jd.Batches(examples(labelled()), 4).check(state)
    changed = [*RECORDS[:-1], RECORDS[-1] | {"score": 0.0}]
    with pytest.raises(jd.ResumeError, match="column 'score' of Examples is not the same"):
        jd.Batches(examples(labelled(changed)), 4).check(state)


@pytest.mark.parametrize(
    ("good", "bad"),
    [(1, None), (1, "two"), (1, 2**31), (1, 2**70), (True, [1, 2])]
    + [(0.5, bad) for bad in (None, float("nan"), float("inf"), 1e39, 2**24 + 1)],
)
def test_a_value_that_a_batch_would_change_is_refused_until_it_is_dropped(good, bad):
    records = [{"text": "a", "v": good}, {"text": "b", "v": bad}, {"text": ""}]
    corpus = jd.tokenize(records, "bytes", keep="v")
    with pytest.raises(ValueError, match="in 1 documents: in number 1 it is.*Drop those"):
        jd.Examples(corpus.shuffle(1), 2, columns=["v"])
    assert everything(jd.Examples(corpus.drop([1]), 2, columns=["v"]))["v"].tolist() == [good]


def test_other_mistakes_with_columns_are_refused():
    corpus = jd.tokenize([{"text": "abc", "source": 1, "v": 1}] * 3, "bytes", keep="source,v")
    with pytest.raises(ValueError, match="must not name 'source'"):
        jd.Examples(corpus, 4, columns=["source"])
    with pytest.raises(ValueError, match=r"keep=\['w'\]"):
        jd.Examples(corpus, 4, columns=["w"])
    with pytest.raises(ValueError, match="whole documents"):
        jd.Examples(corpus.subset("0-0.5"), 4, columns=["v"])
    rows = jd.Examples(corpus, 4, columns=["v"])
    with pytest.raises(ValueError, match="agree in their columns"):
        jd.Mixture([rows, jd.Examples(corpus, 4)])
    with pytest.raises(ValueError, match="needs a mask column"):
        jd.Batches(rows.map(lambda batch: {"w": batch["mask"], "v": batch["v"]}), 2)


def test_kto_records_keep_their_labels_in_a_config(tmp_path):
    records = [{"prompt": "Hi", "completion": "!" * n, "label": n == 1} for n in (1, 2, 9)]
    jd.prepare(records, tmp_path / "kto", "bytes", task="completion", keep=["label"])
    corpus = jd.Corpus(tmp_path / "kto")

    def batch_of(**keys):
        source = {"path": str(tmp_path / "kto"), "shuffle": False, **keys}
        return jd.load_config({"length": 6, "batch_size": 4, "sources": {"a": source}}).train[0]

    options = {"long": "truncate", "keep": "tail", "suffix": [256], "columns": ["label"]}
    batch = batch_of(rows="examples", **options)
    assert batch["label"].tolist() == [1, 0, 0, 0] and batch["index"].tolist() == [0, 1, 2, -1]
    assert_same(batch, jd.Batches(jd.Mixture([jd.Examples(corpus, 6, **options)]), 4)[0])
    for keys in ({"rows": "windows"}, {"rows": "packed", "long": "fold"}):
        batch = batch_of(document_column=True, documents={"where": "label == false"}, **keys)
        assert set(batch["document"].ravel()) == {-1, 1, 2}
    with pytest.raises(ValueError, match="write document_column"):
        batch_of(rows="windows", documents=True)


SIZES = st.lists(st.integers(0, 12), min_size=2, max_size=10)
KINDS = {
    "packed": lambda corpus: jd.Packed(corpus, 6, long="fold", documents=True),
    "windows": lambda corpus: jd.Windows(corpus, 6, segments=True, documents=True),
    "overlap": lambda corpus: jd.Windows(corpus, 6, segments=True, overlap=2, documents=True),
    "framed": lambda corpus: jd.Windows(corpus, 6, prefix=[0], suffix=[0], documents=True),
    "no targets": lambda corpus: jd.Packed(corpus, 6, targets=False, documents=True).map(dict),
}


@given(SIZES, st.sampled_from(list(KINDS)), st.sampled_from([6, 3]), st.sets(st.integers(0, 1)))
def test_each_slot_has_the_number_of_its_tokens_document(sizes, kind, length, excluded):
    assume(max(sizes[:-1]) > 1)
    docs = documents(sizes)  # in which each token is another, and none is 0
    owners = {0: -1} | {token: i for i, doc in enumerate(docs) for token in doc}
    rows = KINDS[kind](jd.Corpus.from_documents(docs).drop([len(docs) - 1]).shuffle(0))
    exclude = {0: sorted(excluded)} if excluded else None
    batches = jd.Batches(rows.shuffle(0), 3, length=length, exclude=exclude)
    for step, batch in enumerate(batches):
        for row, tokens in enumerate(batch["tokens"].tolist()):
            is_filler = batches.trace(step, row).padding
            assert batch["document"][row].tolist() == [
                -1 if is_filler else owners[t] for t in tokens
            ]


@given(SIZES, st.sampled_from(["packed", "windows", "overlap"]))
def test_one_segment_sum_gives_each_documents_unpacked_loss(sizes, kind):
    assume(max(sizes) > 1)
    docs = documents(sizes)
    masks = [[int(token % 3 > 0) for token in doc] for doc in docs]
    rows = KINDS[kind](jd.Corpus.from_documents(docs, loss_mask=masks).shuffle(1))
    assume(len(rows))
    batch = jd.Batches(rows, 64)[0]
    losses = (batch["tokens"] * 100 + batch["targets"]) * batch["mask"]
    found = jax.ops.segment_sum(losses.ravel(), batch["document"].ravel(), 10)
    wanted = [
        sum((doc[i - 1] * 100 + doc[i]) * mask[i] for i in range(1, len(doc)))
        for doc, mask in zip(docs, masks, strict=True)
    ]
    assert found.tolist() == wanted + [0] * (10 - len(docs))


def test_documents_keep_their_numbers_in_a_later_phase_and_need_boundaries(tmp_path):
    docs = documents([5, 9, 2, 7, 8])
    corpus = jd.Corpus.from_documents(docs)
    seen = jd.Batches(jd.Windows(corpus, 4).shuffle(0), 2).seen(2)
    batch = jd.Batches(jd.Packed(corpus, 8, documents=True), 8, after=seen)[2]
    real = batch["document"] >= 0
    pairs = list(zip(batch["tokens"][real], batch["document"][real], strict=True))
    assert pairs and all(token in docs[i] for token, i in pairs)
    np.save(tmp_path / "a.npy", [1, 2, 0, 3, 4])
    with pytest.raises(ValueError, match="documents=True needs documents.*eos_id"):
        jd.Windows(jd.Corpus(tmp_path / "a.npy"), 4, documents=True)
    rows = jd.Windows(jd.Corpus(tmp_path / "a.npy", eos_id=0), 4, documents=True)
    assert rows[0]["document"].tolist() == [0, 0, 0, 1]


def test_stored_rows_keep_their_documents(tmp_path):
    rows = jd.Packed(jd.Corpus.from_documents(documents([3, 2, 4])), 4, documents=True)
    jd.write(rows, tmp_path / "rows")
    assert_same(jd.Batches(jd.Samples(tmp_path / "rows"), 3)[0], jd.Batches(rows, 3)[0])


def test_the_cells_of_a_csv_file_become_columns_and_stay_text_as_metadata(tmp_path):
    rows = ["text,label,ok,score,mood", "good,1,True, 0.5,glad", "bad,0,FALSE,2,7"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    jd.prepare(tmp_path / "a.csv", tmp_path / "a", "bytes", keep="label,ok,score,mood")
    corpus, names = jd.Corpus(tmp_path / "a"), ["label", "ok", "score"]
    batch = jd.Examples(corpus, 8, columns=names).take([0, 1])
    assert [batch[name].tolist() for name in names] == [[1, 0], [1, 0], [0.5, 2.0]]
    assert corpus.metadata("label").tolist() == ["1", "0"]
    source = {
        "path": str(tmp_path / "a"),
        "rows": "examples",
        "documents": {"where": "ok == false"},
    }
    config = jd.load_config({"length": 8, "batch_size": 2, "sources": {"a": source}})
    assert config.train[0]["index"].tolist() == [1, -1]
    with pytest.raises(ValueError, match="in number 0 it is 'glad'"):
        jd.Examples(corpus, 8, columns=["mood"])


def test_an_excluded_example_gets_the_users_filler():
    corpus = jd.tokenize([{"text": "ab", "label": i} for i in range(3)], "bytes", keep="label")
    rows = jd.Examples(corpus, 4, columns=["label"])
    for given_rows, name in ((rows, "label"), (jd.Zip(a=rows, b=rows), "b_label")):
        batch = jd.Batches(given_rows, 4, filler={name: -100}, exclude={0: [1]})[0]
        assert batch[name].tolist() == [0, -100, 2, -100]

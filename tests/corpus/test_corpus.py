import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.corpus import documents as documents_module
from tests.helpers import all_documents, counting, documents, h5, shards


@given(st.slices(30))
def test_a_corpus_is_sliced_as_a_list_is(where):
    assert counting(30)[where].tolist() == list(range(30))[where]


def test_an_index_counts_from_the_end_and_may_not_pass_it():
    assert counting(5)[-1] == 4
    with pytest.raises(IndexError):
        counting(5)[5]


def test_subsets_nest_and_a_seam_ends_a_document():
    part = jd.Corpus.from_documents(documents([3, 0, 4, 3], 0)).subset("0.0-0.4, 0.5-0.9")
    assert all_documents(part) == [[0, 1, 2], [], [3], [5, 6], [7, 8]]
    assert all_documents(part.subset("0.25-0.75")) == [[2], [], [3], [5, 6]]


@pytest.mark.parametrize("spec", ["", "0.5", "0.5-0.2", "0-1.5", "0-0.6,0.5-1", "a-b", "0-0.01"])
def test_a_malformed_overlapping_or_empty_subset_is_refused(spec):
    with pytest.raises(ValueError, match="ubset"):
        counting(10).subset(spec)


@given(st.lists(st.integers(0, 9), min_size=30, max_size=60).filter(lambda n: sum(n) > 80))
def test_a_split_shares_nothing_and_loses_nothing(lengths):
    corpus = jd.Corpus.from_documents(documents(lengths))
    parts = corpus.split(2, 1, 1)
    assert [doc for part in parts for doc in all_documents(part)] == all_documents(corpus)
    assert abs(len(parts[0]) - len(corpus) / 2) <= 5


def test_a_split_without_documents_is_exact_and_refuses_an_empty_part(tmp_path):
    corpus = jd.Corpus(h5(tmp_path / "a.h5", np.arange(100)))
    assert corpus.num_documents is None
    assert [len(part) for part in corpus.split(0.29, 0.71)] == [29, 71]
    for weights in [(969, 1, 30, 0.1), (1, 0)]:
        with pytest.raises(ValueError, match="weight"):
            corpus.split(*weights)


def test_documents_by_eos_or_bos_are_found_once(tmp_path, monkeypatch):
    monkeypatch.setattr(documents_module, "_STRETCH", 3)
    data = shards(tmp_path / "data", np.array([0, 1, 0, 0, 2, 3, 0, 4]))
    assert all_documents(jd.Corpus(data, eos_id=0)) == [[0], [1, 0], [0], [2, 3, 0], [4]]
    assert all_documents(jd.Corpus(data, bos_id=0)) == [[0, 1], [0], [0, 2, 3], [0, 4]]
    monkeypatch.setattr(documents_module, "scan", None)
    assert jd.Corpus(data, eos_id=0).num_documents == 5


def test_the_fingerprint_knows_content_and_not_files(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 300, 200_000)
    one = jd.Corpus(h5(tmp_path / "one.h5", tokens), eos_id=0)
    many = jd.Corpus(shards(tmp_path / "many", tokens.astype(">u2"), 7), eos_id=0)
    stored = jd.Corpus.from_documents(np.split(tokens, np.flatnonzero(tokens == 0) + 1))
    assert one.fingerprint == many.fingerprint == stored.fingerprint
    assert jd.Corpus(one.files, eos_id=1).fingerprint != one.fingerprint
    assert jd.Corpus(many.files[::-1], eos_id=0, sort=False).fingerprint != one.fingerprint


def test_a_pickle_is_small_and_refuses_files_that_have_changed(tmp_path):
    part = jd.Corpus(shards(tmp_path, np.arange(10**5)), eos_id=7).subset("0.5-1")
    assert part.num_documents == 1
    saved = pickle.dumps(part)
    assert len(saved) < 2000 and pickle.loads(saved)[0] == 50_000
    h5(tmp_path / "0001.h5", [1])
    with pytest.raises(jd.DataError, match="changed"):
        pickle.loads(saved)


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ([[1.5]], {}, "integers"),
        ([[2**31]], {}, "int32"),
        ([1, 2], {}, "list of documents"),
        ([[1, 2]], {"labels": [[1]]}, "document 0"),
        ([[1, 2]], {"loss_mask": [[1, 2]]}, "0 and 1"),
    ],
)
def test_from_documents_refuses_what_is_not_lists_of_ids(arrays, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jd.Corpus.from_documents(arrays, **options)


def test_real_corpora_have_their_known_counts(shared):
    web = jd.Corpus(shared / "hdf5/openwebtext", eos_id=50256)
    assert (len(web), web.num_documents) == (1_054_999, 1000)
    assert len(jd.Corpus(shared / "hdf5/shakespeare")) == 305_970
    assert len(jd.Windows(web, 2048, remainder="drop").subset("0.0-0.2,0.5-0.7")) == 206
    assert [len(jd.Packed(web, length)) for length in (512, 2048, 8192)] == [2070, 517, 129]
    pair = jd.Corpus(shared / "megatron")
    assert (len(pair), pair.num_documents, len(pair.document(1))) == (1_361_845, 1000, 918)
    for name in ("nanogpt/shakespeare_gpt2_val.bin", "npy/olmo_sample-tokens.npy"):
        assert (
            jd.Corpus(shared / name, dtype="uint16")[:] == np.fromfile(shared / name, "u2")
        ).all()
    with pytest.raises(jd.DataError, match="raw text.*prepare"):
        jd.Corpus(next((shared / "array_record").iterdir()))


def test_an_eos_id_marks_documents_only_in_shards_that_store_none(tmp_path):
    jd.write(jd.Corpus.from_documents([[1, 2], [3]]), tmp_path / "b", "hdf5")
    paths = [h5(tmp_path / "a.h5", [4, 0, 5]), tmp_path / "b", h5(tmp_path / "c.h5", [6, 0])]
    corpus, expected = jd.Corpus(paths, eos_id=0), [[4, 0], [5], [1, 2], [3], [6, 0]]
    assert all_documents(corpus) == expected
    assert corpus.fingerprint == jd.Corpus.from_documents(expected).fingerprint
    with pytest.raises(jd.DataError, match="c.h5 does not. Give the eos_id"):
        jd.Corpus(paths)


@given(st.lists(st.lists(st.integers(1, 8), max_size=3), min_size=1, max_size=9), st.integers(1, 9))
def test_one_id_as_both_bos_and_eos_finds_each_document_once(tmp_path_factory, texts, stretch):
    path, texts_with_words = tmp_path_factory.mktemp("ids") / "a.npy", [[*t, 1] for t in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm_data.corpus.documents._STRETCH", stretch)
        for expected in ([[9, *t, 9] for t in texts], [[*t, 9] for t in texts_with_words]):
            np.save(path, np.concatenate(expected))
            corpus = jd.Corpus(path, bos_id=9, eos_id=9)
            assert all_documents(corpus) == expected
            assert corpus.fingerprint == jd.Corpus.from_documents(expected).fingerprint


@pytest.mark.parametrize("dtype", ["01,", "nope", "float32", 7])
def test_a_dtype_that_is_no_integer_type_is_named(dtype):
    with pytest.raises(ValueError, match=f"dtype must be an integer type .*not {dtype!r}"):
        jd.Corpus("a.bin", dtype=dtype)

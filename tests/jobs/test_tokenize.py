"""A corpus from `tokenize` keeps its tokenizer, as a folder from `prepare` does."""

import pickle

import pytest

import jaxlm_data as jd
from tests.helpers import all_documents

RECORDS = [{"text": "one two"}, {"text": "three"}, {"text": "two four"}]


def own_tokenizer():
    class Local:  # which cannot be pickled
        eos_id = 256

        def encode(self, text):
            return list(text.encode())

        def decode(self, ids):
            return "".join(chr(i) if i < 256 else "$" for i in ids)

    return Local()


def run_of(corpus):
    return jd.Batches(jd.Examples(corpus, 10), 2)


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
def test_it_shows_finds_and_decodes_as_a_folder_does(tmp_path, tokenizer):
    jd.prepare(RECORDS, tmp_path / "prepared", tokenizer, eos="e")
    folder, corpus = jd.Corpus(tmp_path / "prepared"), jd.tokenize(RECORDS, tokenizer, eos="e")
    assert corpus.tokenizer == folder.tokenizer | {"folder": None}
    jd.write(corpus, tmp_path / "written")
    wanted = run_of(folder.select([2, 0]))
    for each in (corpus, pickle.loads(pickle.dumps(corpus)), jd.Corpus(tmp_path / "written")):
        view = each.select([2, 0])
        assert jd.load_tokenizer(view).decode(view.document(0)) == "two foure"
        assert "two four" in str(jd.show(run_of(view), step=0))
        assert len(found := jd.find(run_of(view), "two")) == 2 and found == jd.find(wanted, "two")


def test_code_is_kept_in_memory_but_stays_out_of_a_pickle():
    corpus = jd.tokenize(RECORDS, own_tokenizer())
    assert "one two" in str(jd.show(run_of(corpus), step=0))
    copy = pickle.loads(pickle.dumps(corpus))
    assert all_documents(copy) == all_documents(corpus)
    with pytest.raises(jd.DataError, match="Local, which is code.*Pass that object"):
        jd.load_tokenizer(copy)
    with pytest.raises(jd.DataError, match="does not record its tokenizer"):
        jd.load_tokenizer(jd.Corpus.from_documents([[1]]))


def test_a_state_does_not_depend_on_the_kept_tokenizer():
    kept, bare = (jd.tokenize(RECORDS, "bytes", ignore=each) for each in (None, "tokenizer"))
    assert bare.tokenizer is None
    assert iter(run_of(kept)).get_state() == iter(run_of(bare)).get_state()


def mix(*corpora):
    return jd.Mixture([jd.Examples(corpus, 9) for corpus in corpora], [1, 1])


def test_a_mixture_is_refused_only_where_ids_are_known_to_differ(tmp_path):
    first = jd.tokenize(["ab"], "characters", eos="none")
    with pytest.raises(jd.DataError, match="in memory.*Id 0 is 'a' in one and 'b'.*'tokenizer'"):
        mix(first, jd.tokenize(["bc"], "characters", eos="none"))
    mix(first, jd.tokenize(["bc"], "characters", eos="none", ignore=["tokenizer"]))
    mix(first, jd.tokenize(["ba"], first, eos="none"))
    for name, one, other in [("a", "bytes", own_tokenizer()), ("b", own_tokenizer(), "bytes")]:
        jd.prepare(RECORDS, tmp_path / name, one)
        mix(jd.Corpus(tmp_path / name), jd.tokenize(RECORDS, other))


def test_tags_that_are_numbered_otherwise_are_not_mixed():
    def tagged(kind, **options):
        record = {"words": ["a", "b"], "spans": [[0, 1, kind]]}
        return jd.tokenize([record], "bytes", task="tags", **options)

    with pytest.raises(jd.DataError, match="tags of.*different ids.*same labels="):
        mix(tagged("PER"), tagged("LOC"))
    mix(*(tagged(kind, labels=["PER", "LOC"]) for kind in ("PER", "LOC")))


def test_a_preview_is_that_of_prepare(capsys):
    pairs = [{"prompt": "1+1=", "chosen": "2", "rejected": "3"}] * 3
    assert jd.tokenize(pairs, "bytes", task="preference", preview=2) is None
    printed = capsys.readouterr().out
    jd.prepare(pairs, None, "bytes", task="preference", preview=2)
    assert printed == capsys.readouterr().out and printed.count("1+1=⟦scored⟧3<EOS>") == 2

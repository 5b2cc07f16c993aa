"""Records that Python hands over, and what is said of the wrong kind of argument."""

import subprocess
import sys
import tempfile

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxlm_data as jd
from jaxlm_data.owners import owned_name
from jaxlm_data.text.inputs.records import ReadOptions
from jaxlm_data.text.inputs.sources import Wanted, memory_reader, open_reader
from tests.helpers import all_documents, python

MANY = [f"téxt {n}" for n in range(600)]
DATASET = datasets.Dataset.from_dict({"text": MANY, "n": range(600)})
CORPUS = jd.Corpus.from_documents([range(9)])
ALL = ReadOptions(None, "line", "utf-8", False, None)
NOTHING = Wanted(False, False, None)


@pytest.fixture(autouse=True)
def spools(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.glob("*records"))


def texts(inputs, out=None, **options):
    out = out or tempfile.mkdtemp(dir=".")
    jd.prepare(inputs, out, "bytes", eos="none", **options)
    return [bytes(document).decode() for document in all_documents(jd.Corpus(out))]


def test_a_dataset():
    view = DATASET.shuffle(seed=0).filter(lambda row: row["n"] % 3).select(range(5, 300))
    expected = list(view["text"])
    assert texts(view, "out", shard_size=0.001, workers=2) == expected
    assert len(jd.Corpus("out").files) > 2
    with pytest.raises(jd.DataError, match="overwrite=True"):
        texts(view.shuffle(seed=1), "out", shard_size=0.001)
    for format in ("numpy", "pandas", "arrow"):
        assert texts(view.with_format(format, columns=["n"])) == expected
    shouting = view.with_transform(lambda rows: {"loud": np.char.upper(rows["text"])})
    assert texts(shouting, field="loud") == [text.upper() for text in expected]
    assert texts(view.to_iterable_dataset()) == expected
    with pytest.raises(jd.DataError, match=r"no column 'body'.*\['text', 'n'\]"):
        texts(view, field="body")
    DATASET.save_to_disk("saved")
    with pytest.raises(jd.DataError, match="never written beside"):
        texts(datasets.load_from_disk("saved"), "saved")


def test_a_generator(spools):
    def records(given):
        return ({"text": text, "unused": object()} for text in given)

    assert texts(records(MANY), "out", shard_size=0.005, workers=2) == MANY
    assert len(jd.Corpus("out").files) > 2 and not spools()
    assert texts(list(records(MANY)), "out", shard_size=0.005) == MANY
    with pytest.raises(jd.DataError, match="overwrite=True"):
        texts(records(MANY[::-1]), "out", shard_size=0.005)
    for bad, cause in [({"text": b"a"}, "bytes"), ("a", "a dict"), ({"text": "\ud800"}, "half")]:
        with pytest.raises(jd.DataError, match=f"^record 601: .*{cause}"):
            texts([*records(MANY), bad], shard_size=0.005)
        assert texts([{"text": "a"}, bad], skip_bad=True) == ["a", ""]


def test_no_spool_is_left(spools):
    def failing():
        yield {"text": "a"}
        raise OSError("the user's own")

    with pytest.raises(OSError, match="^the user's own"):
        open_reader(failing(), ALL, NOTHING)
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        machine = owned_name().partition("-")[0]
    open(f"temporary/{machine}-{ended.pid}-0.x.jaxlm-data-records", "w").close()
    with open_reader([{"text": "a"}], ALL, NOTHING) as reader:
        assert len(spools()) == 1 and not reader.paths
    assert not spools()


def test_numpy_values_and_records_in_this_process(spools):
    given = {"ids": np.arange(2), "deep": ({"n": np.int8(1), "s": np.str_("a")},)}
    expected = {"ids": [0, 1], "deep": [{"n": 1, "s": "a"}]}
    reader = memory_reader(iter(["a", given]), ALL)
    for _ in range(2):
        assert list(reader.scan(lambda record: record)) == ["a", expected]
    assert list(memory_reader(DATASET, ALL).scan(lambda record: record["text"])) == MANY
    assert not spools()
    assert list(open_reader([given], ALL, NOTHING).scan(lambda record: record)) == [expected]
    with pytest.raises(jd.DataError, match="^record 2: .*a string or a dict"):
        list(memory_reader(["a", None], ALL).scan(len))


def test_datasets_is_not_imported():
    python(
        "-c",
        "import sys, jaxlm_data as jd; jd.prepare([{'text': 'a'}], 'out', 'bytes');"
        "assert not {'datasets', 'pyarrow'} & sys.modules.keys()",
    )


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: texts(["some sentence", "another"]), "jd.tokenize"),
        (lambda: texts("Is it and/or?\n" * 999), "jd.tokenize"),
        (lambda: texts(datasets.DatasetDict(train=DATASET)), r"inputs\['train'\]"),
        (lambda: texts(pd.DataFrame({"text": ["a"]})), r"to_dict\('records'\)"),
        (lambda: texts(pa.table({"text": ["a"]})), "to_pylist"),
        (lambda: texts({"text": "a"}), r"\[record\]"),
        (lambda: texts([[1, 2]]), "from_documents"),
        (lambda: texts(CORPUS), "jd.write"),
        (lambda: texts(DATASET, format="csv"), "format= is for files"),
        (lambda: memory_reader("a text", ALL), r"\[text\]"),
        (lambda: jd.Corpus(DATASET), "jd.tokenize.*jd.prepare"),
        (lambda: jd.Corpus([[1, 2]]), "from_documents"),
        (lambda: jd.Corpus(np.arange(3)), "from_documents"),
        (lambda: jd.Corpus.from_documents(["a b"]), "jd.tokenize"),
        (lambda: jd.Corpus.from_documents([1, 2]), r"\[ids\]"),
        (lambda: jd.Windows("web", 4), r"jd.Corpus\('web'\)"),
        (lambda: jd.Packed("web", 4), r"jd.Corpus\('web'\)"),
        (lambda: jd.Batches(CORPUS, 4), r"jd.Windows\(corpus"),
        (lambda: jd.Batches(DATASET, 4)[0], "jd.tokenize"),
        (lambda: jd.Loader(jd.Windows(CORPUS, 4)), r"jd.Batches\(rows"),
        (lambda: jd.write("web", "out"), r"jd.write\(jd.Corpus"),
    ],
)
def test_the_wrong_kind_of_argument_says_what_to_call(call, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy) as error:
        call()
    assert len(str(error.value)) < 400

import json

import numpy as np
import pytest
import yaml

import jaxlm_data as jd
from jaxlm_data.corpus.id_files import read_ids

RECORDS = [
    {"text": "x" * (i + 1), "score": i / 10, "lang": ["en", "de", "fr"][i % 3], "cell": str(i)}
    | {"stars": i if i % 2 else None, "good": i < 2}
    for i in range(10)
]


@pytest.fixture
def load(tmp_path):
    jd.prepare(RECORDS, tmp_path / "web", "bytes", keep="score,lang,cell,stars,good")
    (tmp_path / "ids.txt").write_text("# chosen\n7\n2 # twice\n\n2\n9")
    np.save(tmp_path / "bad.npy", np.array([0, 9], np.uint8))
    np.save(tmp_path / "mask.npy", np.arange(10) > 1)

    def load(source, **top):
        run = {"length": 16, "batch_size": 1, "seed": 3, "sources": {"web": source}} | top
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(run))
        return jd.load_config(tmp_path / "run.yaml")

    return load


def chosen(load, documents, **keys):
    source = {"path": "web", "rows": "examples", "shuffle": False, "documents": documents}
    return [int(batch["index"][0]) for batch in load(source | keys).train]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ({"select": "ids.txt"}, [7, 2, 2, 9]),
        ({"select": ["ids.txt", "bad.npy"]}, [7, 2, 2, 9, 0, 9]),
        ({"select": "ids.txt", "drop": "bad.npy", "where": "score < 0.5"}, [2, 2]),
        ({"drop": ["ids.txt", "bad.npy"]}, [1, 3, 4, 5, 6, 8]),
        ({"drop": "mask.npy"}, [0, 1]),
        ({"where": ["length>=5", "score <= 5e-1"]}, [3, 4, 5]),
        ({"where": "lang == 'de'"}, [1, 4, 7]),
        ({"where": 'lang not in ["en", "de"]'}, [2, 5, 8]),
        ({"where": "length in [2, 3]"}, [0, 1]),
        ({"where": "cell > 7"}, [8, 9]),
        ({"where": "good == true"}, [0, 1]),
        ({"where": "stars != 3", "missing": "drop"}, [1, 5, 7, 9]),
        ({"where": "stars > 7", "missing": "keep"}, [0, 2, 4, 6, 8, 9]),
    ],
)
def test_the_documents_that_are_chosen(load, documents, expected):
    assert chosen(load, documents) == expected


def test_it_is_the_view_that_python_makes(load, tmp_path):
    view = jd.Corpus(tmp_path / "web").drop([0, 9]).shuffle(3)
    assert chosen(load, {"drop": "bad.npy", "shuffle": True}) == view.document_ids.tolist()


def test_numbers_are_those_of_the_whole_corpus_and_move_no_split(load):
    split = {"weights": [1, 1], "part": 1}
    assert chosen(load, {}, split=split) == [7, 8, 9]
    assert chosen(load, {"drop": "bad.npy"}, split=split) == [7, 8]
    assert chosen(load, {"select": "ids.txt"}, split=split) == [7, 9]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        (["a.json", "b.json"], [1, 3, 8]),
        ({"web": ["ids.txt", "bad.npy"]}, [0, 2, 7, 9]),
        ({"web": [4, "bad.npy"]}, [0, 4, 9]),
        ({"web": 4}, [4]),
        ({"web": []}, []),
        ([], []),
    ],
)
def test_exclude_takes_lists_of_files(load, tmp_path, documents, expected):
    for name, numbers in (("a.json", [1, 3]), ("b.json", [3, 8])):
        (tmp_path / name).write_text(json.dumps({"version": 1, "sources": {"web": numbers}}))
    source = {"path": "web", "rows": "examples", "shuffle": False}
    train = load(source, exclude={0: documents}).train
    assert [step for step, batch in enumerate(train) if not batch["mask"].any()] == expected
    with pytest.raises(ValueError, match=r"run.yaml:\d+: exclude.0: .*all files or all numbers"):
        load(source, exclude={0: ["a.json", 4]})


def test_sides_stay_together(load, tmp_path):
    records = [{"input": "a" * (i + 1), "target": "b" * (6 - i)} for i in range(6)]
    jd.prepare(records, tmp_path / "p", "bytes", task="pairs")
    keys = {"documents": {"where": "length <= 5", "shuffle": True}}
    sides = {name: {"path": f"p/{name}", "rows": "examples"} for name in ("inputs", "targets")}
    rows = [(*b["inputs_index"], *b["targets_index"]) for b in load({"sides": sides} | keys).train]
    assert sorted(rows) == [(2, 2), (3, 3)]
    keys |= {"target_prefix": [1]}
    pairs = load({"rows": "pairs", "path": "p/inputs", "target": {"path": "p/targets"}} | keys)
    counts = [((b["encoder_tokens"] == 97).sum(), (b["targets"] == 98).sum()) for b in pairs.train]
    assert sorted(counts) == [(3, 4), (4, 3)]
    with pytest.raises(ValueError, match="up to the zip"):
        load({"sides": sides | {"inputs": sides["inputs"] | {"documents": keys["documents"]}}})


def test_plan_counts_the_tokens_of_views(load):
    source = {"path": "web", "documents": {"select": "ids.txt", "shuffle": True}}
    evals = {"held": {"path": "web", "documents": {"drop": "bad.npy"}}}
    assert jd.plan(load(source))["sources"]["web"]["tokens"] == 9 + 4 + 4 + 11
    with pytest.raises(ValueError, match="25% of the tokens"):  # 13 of 52
        load(source, evals=evals)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ({"wher": "length > 1"}, "nearest is 'where'"),
        ({"where": "len(text) + 1"}, "not a condition"),
        ({"where": "length > 1 and score > 0"}, "give a list"),
        ({"where": "lang == en"}, "not a condition"),
        ({"where": "lang in []"}, "not a condition"),
        ({"where": "scor > 1"}, "no metadata 'scor'"),
        ({"where": "lang > 1"}, "cannot judge the value 'en'"),
        ({"where": "score == '1'"}, "Leave out the quotes"),
        ({"where": "stars > 1"}, "5 documents, such as number 0.*missing: keep"),
        ({"where": "length > 99"}, "leaves none"),
        ({"drop": "absent.txt"}, "Cannot read .*absent.txt"),
    ],
)
def test_faults_have_their_place(load, documents, message):
    with pytest.raises(ValueError, match=rf"run\.yaml.*{message}"):
        chosen(load, documents)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "a").write_bytes("3\r\n 1\t\r\n\r\n2".encode(encoding))
    assert read_ids(str(tmp_path / "a"), 4).tolist() == [3, 1, 2]


def test_an_empty_file_may_be_a_failed_export(load, tmp_path):
    (tmp_path / "none.txt").touch()
    with pytest.raises(jd.DataError, match="none.txt is empty.*write # in it"):
        chosen(load, {"drop": "none.txt"})
    (tmp_path / "none.txt").write_text("#")
    assert chosen(load, {"drop": "none.txt"}) == list(range(10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n1,000\n", "line 2"),
        ("-1", "line 1"),
        ("4", "from 0 to 3"),
        (np.array([{}], object), "not a whole .npy"),
        (np.array([1.0]), "flat array of integers"),
        (np.array([True]), "mask of 1 values"),
        (np.array([-1]), "number -1"),
    ],
)
def test_bad_files_of_ids(tmp_path, content, message):
    path = tmp_path / ("a.txt" if isinstance(content, str) else "a.npy")
    path.write_text(content) if isinstance(content, str) else np.save(path, content)
    with pytest.raises(jd.DataError, match=f"{path.name}.*{message}"):
        read_ids(str(path), 4)

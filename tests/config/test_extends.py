"""A config that extends another gives the run of the one file that a user would write instead."""

import re
import shutil

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import assert_same, documents, megatron

TOP = "length: 4\nbatch_size: 4\nsteps: 50\n"
A, B = "a: {path: a.h5, eos_id: 0, weight: 1}", "b: {path: b.h5, weight: 2}"
C = "c: {path: c.h5, eos_id: 0, weight: 3}"


def sources(*each):
    return f"sources: {{{', '.join(each)}}}\n"


def web(*each):
    return f"web: {{weight: 1, {sources(*each).strip()}}}"


def only(keys):
    return sources(f"a: {{{keys}}}")


RUN = TOP + sources(A, B)
UNSIZED = RUN.replace("batch_size: 4\n", "")
PLAIN = sources("a: {path: a.h5}", "b: {path: b.h5}")


@pytest.fixture
def extend(load, tmp_path):
    (tmp_path / "found.json").write_text('{"version": 1, "sources": {"a": [0, 5], "c": [1]}}')

    def run(base, child):
        (tmp_path / "base.yaml").write_text(base)
        return load(f"extends: base.yaml\n{child}")

    return run


CHANGES = {
    "order": (
        RUN,
        sources(C, "b: {weight: 5}", "a: {eos_id: null}"),
        TOP + sources("a: {path: a.h5, weight: 1}", "b: {path: b.h5, weight: 5}", C),
    ),
    "list": (
        TOP + only("path: [a.h5, b.h5]") + "skip: [[1, 2]]",
        only("path: [c.h5]") + "skip: [[3, 5]]",
        TOP + only("path: c.h5") + "skip: [[3, 5]]",
    ),
    "partial base": (
        "length: 4\nseed: 3",
        "seed: null\nbatch_size: 4\nsteps: 50\n" + sources(A, B),
        RUN,
    ),
    "tokens": (RUN, "tokens: 1K", RUN.replace("steps: 50", "tokens: 1K")),
    "steps": (RUN.replace("steps: 50", "tokens: 1K"), "steps: 50", RUN),
    "one size": (UNSIZED + "batch_size: {0: 2, 9: 8}", "batch_size: 4", RUN),
    "later size": (RUN, "batch_size: {9: 8}", UNSIZED + "batch_size: {0: 4, 9: 8}"),
    "stages": (
        RUN + "stages: {5: {a: 1}, 10: {weights: {a: 1}, ramp: 3}, 20: {b: 1}, 40: {a: 1}}",
        "stages: {5: null, 10: {b: 2}, 20: {ramp: 4}, 30: {a: 2, b: 1}}",
        RUN + "stages: {10: {weights: {a: 1, b: 2}, ramp: 3}, 20: {weights: {b: 1}, ramp: 4}, "
        "30: {a: 2, b: 1}, 40: {a: 1}}",
    ),
    "retired": (
        TOP + sources(A, B, C.replace("c.h5", "gone.h5")) + "max_epochs: {c: 1, a: 9}\n"
        "stages: {5: {c: 1}, 9: {weights: {c: 1, a: 1}, ramp: 2}}\n"
        "stages_by_row: {99: {b: 1, c: 1}}\n"
        "exclude: {1: {c: gone.txt}, 2: {a: [2], c: [2]}, 3: found.json}",
        "sources: {c: null}",
        RUN + "stages: {9: {weights: {a: 1}, ramp: 2}}\nstages_by_row: {99: {b: 1}}\n"
        "exclude: {2: {a: [2]}, 3: {a: [0, 5]}}",
    ),
    "retired within": (
        TOP
        + sources(A, web(B, C).replace("1,", "1, max_epochs: {c: 1},", 1))
        + "stages: {9: {web/c: 1, web/b: 1, a: 3}}\nexclude: {1: {web/c: [1]}}",
        "sources: {web: {sources: {c: null}}}",
        TOP + sources(A, web(B)) + "stages: {9: {web/b: 1, a: 3}}",
    ),
    "retired mixture": (
        TOP + sources(A, web(C), B) + "stages: {9: {web/c: 1, a: 3}}\nmax_epochs: {web/c: 1}",
        "sources: {web: null}",
        RUN + "stages: {9: {a: 3}}",
    ),
    "numbers stay with their source": (
        TOP + sources(A) + "exclude: {0: [1, 2]}",
        sources("a: null", C),
        TOP + sources(C),
    ),
    "numbers beside a new source": (
        TOP + sources(A) + "exclude: {0: [1, 2]}",
        sources(B),
        RUN + "exclude: {0: {a: [1, 2]}}",
    ),
    "rule": (
        RUN,
        "weights: {temperature: 2}",
        TOP + PLAIN.replace("a.h5", "a.h5, eos_id: 0") + "weights: {temperature: 2}",
    ),
    "other rule": (
        TOP + PLAIN + "weights: {unimax: 2, rows: 9}",
        "weights: {temperature: 2}",
        TOP + PLAIN + "weights: {temperature: 2}",
    ),
    "kind": (
        TOP + only("path: a.h5, eos_id: 0, overlap: 1, subset: 0-0.5, weight: 1"),
        only("rows: packed"),
        TOP + only("path: a.h5, eos_id: 0, rows: packed, subset: 0-0.5, weight: 1"),
    ),
    "to a mixture": (
        TOP + sources(A, "web: {path: gone.h5, overlap: 1, length: 4, weight: 1}"),
        sources(f"web: {{{sources(B, C).strip()}}}"),
        TOP + sources(A, web(B, C)),
    ),
    "from a mixture": (
        TOP + sources(A, web(B, C)),
        "sources: {web: {path: b.h5}}",
        TOP + sources(A, "web: {path: b.h5, weight: 1}"),
    ),
    "no last batch": (
        TOP + only("path: a.h5, eos_id: 0").replace("}}", "}}\nrepeat: 1") + "remainder: drop",
        "repeat: null\n" + sources("a: {weight: 1}", B),
        RUN,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_gives_the_run_that_is_written_out(extend, load, change):
    base, child, whole = CHANGES[change]
    merged, expected = extend(base, child).train, load(whole).train
    assert len(merged) == len(expected)
    assert merged.state(len(merged)) == expected.state(len(merged))
    for step in (0, 11, len(merged) - 1):
        assert_same(merged[step], expected[step])


def test_a_longer_phase_over_a_typical_run(extend, load, tmp_path):
    for name in ("web", "web-2", "code", "chats"):
        jd.write(jd.Corpus.from_documents(documents([9, 20, 50] * 20)), tmp_path / name, "hdf5")
    (tmp_path / "duplicates.txt").write_text("0\n3\n")
    shared = "batch_size: {0: 2, 10%: 4}\ntokens: 8K\nevals: {held: {path: b.h5}}\n"
    chats = "chats: {path: chats, rows: packed, long: drop, weight: 0.1}"
    base = "length: 8\nstages: {90%: {web: 1, old_news: 1, code: 2}}\n" + sources(
        "web: {path: web, weight: 0.6}",
        "old_news: {path: gone, weight: 0.2, max_epochs: 1}",
        "code: {path: code, weight: 0.2}",
    )
    child = "length: 32\n" + sources(
        "web: {path: [web, web-2]}",
        "code: {documents: {drop: duplicates.txt}}",
        "old_news: null",
        chats,
    )
    whole = "length: 32\nstages: {90%: {web: 1, code: 2}}\n" + sources(
        "web: {path: [web, web-2], weight: 0.6}",
        "code: {path: code, weight: 0.2, documents: {drop: duplicates.txt}}",
        chats,
    )
    assert jd.plan(extend(shared + base, child)) == jd.plan(load(shared + whole))


def test_each_path_is_relative_to_the_file_that_has_it(tmp_path, monkeypatch):
    one, two, three = (tmp_path / name for name in ("one", "deep/two", "three"))
    for folder in (one, two, three):
        folder.mkdir(parents=True)
    corpus = jd.Corpus.from_documents([[n] * 5 for n in range(10)])
    for folder, number in ((one, 1), (two, 2), (three, 3)):
        jd.write(corpus, folder / f"data{number}", "hdf5")
        (folder / f"{number}.txt").write_text(f"{number}\n")
    (one / "keep.txt").write_text("0\n1\n2\n3\n4\n")
    (one / "vocab.txt").write_text("[UNK]\n")
    (one / "run.yaml").write_text(
        "length: 4\nbatch_size: 5\ncache: tables\ntokenizer: vocab.txt\n"
        "exclude: {1e0: {a: 1.txt}}\n"
        "sources: {a: {path: data1, rows: examples, documents: {select: keep.txt}}}"
    )
    (two / "run.yaml").write_text(
        "extends: ../../one/run.yaml\nexclude: {1e0: {b: 2.txt}}\n"
        "sources: {b: {path: data2, rows: examples, documents: {drop: 2.txt}}}"
    )
    (tmp_path / "link").symlink_to(two)
    (three / "run.yaml").write_text(
        "extends: ../link/run.yaml\nsources: {a: {documents: {drop: 3.txt}}, b: {path: data3}}"
    )
    shutil.rmtree(two / "data2")
    monkeypatch.chdir(tmp_path / "deep")
    config = jd.load_config("../three/run.yaml")
    rows = config.train.rows.take(range(13))
    found = [sorted(rows["tokens"][rows["source"] == source, 0]) for source in (0, 1)]
    assert found == [[0, 1, 2, 4], [0, 1, 3, 4, 5, 6, 7, 8, 9]]
    assert [each["source"] for each in jd.plan(config)["exclusions"]] == ["a", "b"]
    assert jd.plan(config)["sources"]["b"]["tokenizer"]["name"] == str(one.resolve() / "vocab.txt")


def test_an_inherited_megatron_run_and_a_seed_that_it_does_not_need(load, tmp_path):
    (tmp_path / "old").mkdir()
    megatron(tmp_path / "old/books", [[each] for each in documents([9] * 100)])
    run = "m: {megatron: {data_path: books, samples: [50, 0, 0], split: '1'}}"
    (tmp_path / "old/top.yaml").write_text("length: 4\nbatch_size: 2\nseed: 7")
    (tmp_path / "old/run.yaml").write_text("extends: top.yaml\n" + sources(run))
    assert load("extends: old/run.yaml").train[0]["tokens"].shape == (2, 4)
    with pytest.raises(ValueError, match=":2: seed: this key has no effect"):
        load("extends: old/run.yaml\nseed: 7")


@pytest.mark.parametrize(
    ("base", "child", "message"),
    [
        (RUN + "sede: 1", "", r"base.yaml:5: sede: unknown key.*run.yaml inherits this key"),
        (RUN, "sede: null", "run.yaml:2: sede: unknown key"),
        (RUN, "sources:\n  b:\n    weight: -1", r"run.yaml:4: sources.b.weight: .* -1\.$"),
        (TOP + only("path: gone"), only("seed: 1"), r"run.yaml:2: sources.a: .*base.yaml:4\.$"),
        (RUN + "seed:", "", "base.yaml:5: seed: .*it has no value"),
        (RUN, "sources:\n  b:", "run.yaml:3: sources.b: .*it has no value"),
        (RUN + "x: [", "", r"run.yaml:1: extends: .*base.yaml:5: this is not valid YAML"),
        ("[1]", "", "run.yaml:1: extends: .*not a mapping"),
        ("extends: gone.yaml", "", "base.yaml:1: extends: .*gone.yaml"),
        ("extends: [a, b]", "", "base.yaml:1: extends: it must be the path of one file"),
        ("extends: ./run.yaml", "", "base.yaml:1: extends: .*run.yaml would extend itself"),
        (TOP + sources(web(B), A), "sources: {wbe: null}", "run.yaml:2: .*nearest is 'web'"),
        (RUN, "sources: {b: null}\nstages: {5: {b: 1}}", "run.yaml:3: stages.5.b: no such source"),
        (RUN + "stages: {5: {b: 1}}", "stages: {}", "run.yaml:2: stages: .*no effect.*null"),
        (RUN, "steps: 5\ntokens: 5", "run.yaml:3: tokens: .*not both"),
        (TOP + only("path: a.h5, length: 2"), "length: 8", "run.yaml:2: length: .*no effect"),
        (RUN + "piece_length: {0: 2, 9: 4}", "length: 8", "run.yaml:2: length: .*rows to 4"),
        (
            TOP + only("path: a.h5, eos_id: 0, documents: {where: length > 1}"),
            only("rows: samples"),
            "base.yaml:4: sources.a.(eos_id|documents): this key does not apply",
        ),
    ],
)
def test_an_error_names_the_file_and_the_line_of_its_key(extend, base, child, message):
    with pytest.raises(ValueError, match=re.compile(message, re.S)):
        extend(base, child)


def test_the_remedies_for_inherited_pieces(extend):
    for remedy in ("null", "{20: 8}"):
        config = extend(RUN + "piece_length: {0: 2, 9: 4}", f"length: 8\npiece_length: {remedy}")
        assert config.train[20]["tokens"].shape == (4, 8)


def test_the_limits_hold_for_a_whole_chain(load, tmp_path):
    (tmp_path / "0.yaml").write_text(RUN)
    for n in range(1, 100):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {n - 1}.yaml\nsteps: {n}")
    assert len(jd.load_config(tmp_path / "99.yaml").train) == 99
    with pytest.raises(ValueError, match="100 configs at most"):
        load("extends: 99.yaml")
    many = {"extends": tmp_path / "0.yaml", "skip": np.zeros(199_990, int)}
    with pytest.raises(ValueError, match="200,000 values"):
        jd.load_config(many)

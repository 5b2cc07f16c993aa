"""Each refusal of a config, with the edit that follows its remedy and the ids that then come."""

import re

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import megatron

TOP = "length: 1\nbatch_size: 2\n"
A = "a: {path: a.npy, targets: false, shuffle: false"  # 0 to 3
B = "b: {path: b.npy, targets: false, shuffle: false"  # 10 to 13
WEIGHED = f"sources: {{{A}, weight: 1}}, {B}, weight: 0}}}}\n"
PAGES = "sources: {p: {path: pages, rows: examples, targets: false, shuffle: false, %s}}"
SIDE = "{path: pages, rows: examples, targets: false%s}"
MEGATRON = "sources: {m: {megatron: {%s}}}"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remedies")
    np.save(folder / "a.npy", np.arange(4))
    np.save(folder / "b.npy", np.arange(10, 14))
    pages = [{"text": "a", "n": 1}, {"text": "b"}, {"text": "c", "n": 3}]
    jd.prepare(pages, folder / "pages", "bytes", eos="none", keep="n")
    megatron(folder / "sevens", [[np.full(9, 7)]] * 2)
    jd.prepare(pages[:2], folder / "fewer", "bytes", eos="none")
    (folder / "numbers.txt").write_text("1\n")

    def run(text):
        (folder / "run.yaml").write_text(text)
        return jd.load_config(folder / "run.yaml").train

    return run


def scored(batches):
    """The ids in the first three steps, on the first side where there are several."""
    found = []
    for batch in (batches[step] for step in range(min(3, len(batches)))):
        side = "" if "mask" in batch else "x_"
        found += batch[f"{side}tokens"][batch[f"{side}mask"] == 1].tolist()
    return sorted(found)


def zipped(side, own):
    return f"sources: {{z: {{sides: {{x: {SIDE % side}, y: {SIDE % ''}}}, {own}}}}}"


# The words of the remedy, a file in which «refused¦mended» marks the edit, and the right ids.
# fmt: off
CASES = [
    ("Give it here", "batch_size: 2\nsources: {" + A + "«¦, length: 1»}}", [0, 1, 2, 3]),
    ("Give it here", "batch_size: 2\n«¦length: 1»\n" + MEGATRON % "data_path: sevens, samples: "
     "[6, 0, 0]", [7] * 6),
    ("Keep one", TOP + "«length: 1\n¦»steps: 1\n" + WEIGHED, [0, 1]),
    ("not both", TOP + "steps: 1\n«tokens: 4\n¦»" + WEIGHED, [0, 1]),
    ("Give tokens or steps", TOP + "«¦steps: 2\n»stages: {50%: {b: 1}}\n" + WEIGHED,
     [0, 1, 10, 11]),
    ("with a ramp is written", TOP + "steps: 2\nstages: {1: «{b: 1, ramp: 1 step}¦{weights: {b: 1},"
     " ramp: 0}»}\n" + WEIGHED, [0, 1, 10, 11]),
    ("For a ramp, write", TOP + "steps: 2\nstages: {1: «{b: 1, ramp: 0}¦{weights: {b: 1}, ramp: 0}»"
     "}\n" + WEIGHED, [0, 1, 10, 11]),
    ("Beside sources, write", TOP + "«temperature: 2¦weights: {temperature: 2}»\n"
     f"sources: {{{A}}}, {B}}}}}", [0, 1, 2, 10, 11, 12]),
    ("write rows: packed", TOP + "sources: {" + A + ", eos_id: 3, «pack: true¦rows: packed»}}",
     [0, 1, 2, 3]),
    ("Give it one, or weigh", TOP + "steps: 1\nsources: {" + A + ", weight: 1}, n: {weight: «0¦1», "
     "weights: {unimax: 2}, sources: {" + B + "}}}}", [0, 10]),
    ("Make this mixture a source", TOP + "size: 2\n«cerebras: {}¦»\nsources: {«¦c: {weight: 1, "
     "cerebras: {}, sources: {»" + A + ", weight: 1}«¦}}»}", [0, 1]),
    ("Give block too", TOP + "sources: {a: {path: a.npy, targets: false, window: 2«¦, block: 2»}}",
     [0, 1, 2, 3]),
    ("Give it to each", TOP + "steps: 1\nsources: {n: {«shuffle: false, ¦»sources: {a: {path: "
     "a.npy, targets: false«¦, shuffle: false»}}}}", [0, 1]),
    ("Loosen it", TOP + PAGES % "documents: {where: length > «1¦0»}", [*b"abc"]),
    ("Add missing", TOP + PAGES % "documents: {where: n > 1«¦, missing: keep»}", [*b"bc"]),
    ("give a list", TOP + PAGES % "documents: {where: «n > 1 and n < 4¦[n > 1, n < 4]», missing: "
     "drop}", [*b"c"]),
    ("Leave out the quotes", TOP + PAGES % "documents: {where: n == «'3'¦3», missing: drop}",
     [*b"c"]),
    ("name its source", TOP + "exclude: {0: «numbers.txt¦{p: numbers.txt}»}\n" + PAGES % "",
     [*b"ac"]),
    ("name the source", TOP + "exclude: {0: «[0, numbers.txt]¦{p: [0, numbers.txt]}»}\n"
     + PAGES % "", [*b"c"]),
    ("Move the key up", TOP + zipped("«, documents: {drop: numbers.txt}¦»",
     "«¦documents: {drop: numbers.txt}»"), [*b"ac"]),
    ("Move seed up", TOP + zipped("«, seed: 1¦»", "documents: {shuffle: true}«¦, seed: 1»"),
     [*b"abc"]),
    ("Give it to the zip", TOP + zipped("«, weight: 1¦»", "«¦weight: 1»"), [*b"aabbcc"]),
    ("from the same records", TOP + zipped("", "documents: {drop: numbers.txt}").replace(
     "pages", "«fewer¦pages»", 1), [*b"ac"]),
    ("Remove the aliases that nest", TOP + "steps: 1\n«skip: &s [*s]\n¦»" + WEIGHED, [0, 1]),
    ("Use globs", TOP + "steps: 1\nsources: {a: {targets: false, shuffle: false, path: «["
     + "a.npy, " * 150_000 + "]¦a*.npy»}}", [0, 1]),
    ("interleave: true. Leave it out", TOP + "sources: {c: {cerebras: {«seed: 1¦»}, sources: {" + A
     + ", weight: 1}}}}", [0, 1, 2, 3]),
    ("no effect.*Leave it out", TOP + "sources: {" + A + "«, seed: 1¦»}}", [0, 1, 2, 3]),
    ("pairs also need target", TOP + "sources: {p: {path: pages, rows: pairs, input_length: 1, "
     "target_length: 2, target_prefix: [0], shuffle: false«¦, target: {path: pages}»}}", [0, 0, 0]),
    ("unimax needs rows", TOP + "steps: 1\n" + WEIGHED + "evals: {e: {overlaps_training: true, "
     "size: 4, weights: {unimax: 2«¦, rows: 4»}, sources: {b: {path: b.npy}}}}", [0, 1]),
    ("Mix the zips", TOP + "sources: {z: {«sides: {x: {sources: {m¦sources: {m: {sides: {x»: "
     + SIDE % "" + "}}}}}", [*b"abc"]),
    ("Pass eos_id", TOP + "exclude: {0: [0]}\nsources: {" + A + "«¦, eos_id: 1»}}",
     [2, 3]),
    ("PREFIX …", TOP + MEGATRON % "samples: [6, 0, 0], data_path: '«¦sevens»'", [7] * 6),
    ("leave that prefix out", TOP + MEGATRON % "samples: [6, 0, 0], data_path: 1 sevens« 0 a¦»",
     [7] * 6),
    ("Correct it", TOP + MEGATRON % "samples: [6, 0, 0], data_path: seven«¦s»", [7] * 6),
    ("Give null", TOP + MEGATRON % "samples: [6, 0, 0], data_path: {train: sevens«¦, valid: null, "
     "test: null»}", [7] * 6),
    ("Give every prefix", TOP + MEGATRON % "samples: [6, 0, 0], data_path: 1 sevens «¦1 »sevens",
     [7] * 6),
    ("Give one in samples", TOP + MEGATRON % "samples: [«null¦6», 0, 0], data_path: 1 sevens 1 "
     "sevens", [7] * 6),
    ("larger share in split", TOP + MEGATRON % "samples: [6, 0, 0], data_path: sevens, split: "
     "'1,«9¦1»'", [7] * 6),
    ("Give it data", TOP + MEGATRON % "samples: [6, 6, 0], data_path: sevens, part: valid, split: "
     "'1,«0¦1»'", [7] * 6),
    ("Give eod_id", TOP + MEGATRON % "samples: [6, 0, 0], data_path: sevens, eod_mask_loss: true«¦,"
     " eod_id: 7»", []),
]
# fmt: on


@pytest.mark.parametrize(("words", "text", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_remedy_gives_the_right_data(load, words, text, expected):
    refused, mended = (re.sub("«(.*?)¦(.*?)»", side, text, flags=re.S) for side in (r"\1", r"\2"))
    with pytest.raises(ValueError, match=words):
        load(refused)
    assert scored(load(mended)) == expected


@pytest.mark.parametrize(
    ("words", "before", "refused", "mended", "expected"),
    [
        ("key is batch_size", "batch_size: 1", "batch_size: 2", "batch_size: {0: 1, 1: 2}",
         [[2, 3], [0, 1]]),
        ("key is piece_length", "", "piece_length: 1", "piece_length: {0: 2, 1: 1}",
         [[0], [1], [2], [3]]),
        ("Keep the past skips", "", "skip: [[0, 1]]", "skip: [[1, 2]]", [[0, 1], [2, 3]]),
        ("a stage at step 1", "", "stages: {0: {weights: {b: 1}, ramp: 2}}", "stages: {1: {b: 1}}",
         [[10, 11], [12, 13]]),
    ],
)  # fmt: skip
def test_a_refused_resume_says_how_to_change_the_future(
    load, words, before, refused, mended, expected
):
    def run(keys):
        return load(f"length: 2\n{'' if 'batch' in keys else 'batch_size: 2'}\n{keys}\n{WEIGHED}")

    state = run(before).state(1)
    with pytest.raises(jd.ResumeError, match=words):
        run(refused).check(state)
    assert run(mended).replay(state)[1]["tokens"].tolist() == expected


def test_a_missing_key_is_added(load):
    text = "length: 8\nbatch_size: 1\nsources: {s: {path: sevens.bin, rows: span_corrupted, %s}}"
    with pytest.raises(ValueError, match="needs the key sentinel_id. Add it"):
        load(text % "eos_id: 1")
    row = load(text % "eos_id: 1, sentinel_id: 200")[0]["encoder_tokens"][0].tolist()
    assert [i for i in row if i not in (7, 0)] == [200, 1]

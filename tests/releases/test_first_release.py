"""What users have stored must keep working. Never change a value in this file: add to it."""

import json

import numpy as np
import pytest

import jaxlm_data as jd
from tests.helpers import ROOT, all_documents, counting, documents, ids, megatron, numbered

DOCS = jd.Corpus.from_documents(documents([3, 9, 4, 2, 6, 5, 3, 14]))
TRIO = {"a": numbered(9, 10), "b": numbered(9, 20), "c": numbered(9, 30)}
WEIGHTS = {"a": 0.5, "b": 0.25, "c": 0.25}


def keyed(rows, keys):
    return {"tokens": (keys % np.uint64(1000))[:, None]}


ROWS = {
    "shuffle": lambda: numbered(10).shuffle(1),
    "second epoch": lambda: numbered(5).shuffle(1).repeat(),
    "large shuffle": lambda: numbered(100_000).shuffle(2),
    "blocks": lambda: numbered(23).shuffle(1, block=3, window=2),
    "sample": lambda: numbered(10).sample(1),
    "random windows": lambda: jd.RandomWindows(counting(100), 1, seed=1),
    "map": lambda: numbered(10).map(keyed, seed=1),
    "even": lambda: jd.Mixture(TRIO, WEIGHTS),
    "random": lambda: jd.Mixture(TRIO, WEIGHTS, order="random", seed=1),
    "greedy": lambda: jd.Mixture(TRIO, WEIGHTS, order="greedy", size=10),
    "concat": lambda: jd.Mixture(TRIO, WEIGHTS, order="concat", size=10),
    "stages": lambda: jd.Mixture(TRIO, WEIGHTS, stages_by_row={3: {"b": 1, "c": 2}}),
    "packed": lambda: jd.Packed(DOCS, 4),
    "shortened": lambda: jd.Packed(DOCS, 2, short_prob=0.5, seed=1),
    "masked": lambda: jd.Masked(
        jd.Windows(counting(99), 2, targets=False), mask_id=99, vocab_size=99, seed=1
    ),
    "examples": lambda: jd.Examples(DOCS, 5, long="drop").shuffle(1).repeat(),
    "full first window": lambda: jd.Windows(counting(99), 5, overlap=2, first="full"),
}


def pipeline():
    corpus = jd.Corpus.from_documents(documents(np.arange(500)))
    plain = jd.Windows(corpus, 4, targets=False)
    kinds = [
        jd.Windows(corpus, 4, segments=True).subset("0-0.5").shuffle(0, block=4),
        jd.RandomWindows(corpus, 4, seed=0),
        jd.Packed(corpus, 4).shuffle(1),
        jd.Masked(plain, mask_id=0, vocab_size=9, seed=0).sample(2),
        jd.Pairs(corpus, corpus, 4, 4),
        jd.Samples(ROOT / "tests/stored/rows"),
    ]
    mix = jd.Mixture([rows.map(keyed, seed=0) for rows in kinds], [1] * 6, order="random")
    return jd.Batches(mix, {0: 4, 2: 8}, skip=[range(1, 2)])


ORDERS = {
    "shuffle": [1, 0, 7, 6, 8, 3, 4, 2, 5, 9],
    "second epoch": [4, 3, 2, 1, 0, 4, 1, 2, 0, 3],
    "large shuffle": [26091, 83206, 79421, 22876, 67790, 84914, 74248, 18656, 12515, 10211],
    "blocks": [13, 14, 12, 21, 22, 1, 17, 0, 15, 16],
    "sample": [8, 7, 7, 1, 3, 1, 3, 2, 8, 1],
    "random windows": [16, 87, 48, 32, 13, 0, 94, 95, 82, 92],
    "map": [787, 128, 625, 93, 264, 762, 389, 416, 98, 366],
    "even": [10, 20, 11, 30, 12, 21, 13, 31, 14, 22],
    "random": [10, 20, 11, 30, 12, 13, 31, 14, 21, 15],
    "greedy": [10, 20, 30, 11, 12, 21, 31, 13, 14, 22],
    "concat": [10, 11, 12, 13, 14, 20, 21, 22, 30, 31],
    "stages": [10, 20, 11, 30, 21, 31, 32, 22, 33, 34],
    "packed": [23, 1, 13, 19, 33, 25, 4, 37, 8, 41],
    "shortened": [33, 27, 35, 39, 37, 30, 25, 4, 17, 1],
    "masked": [0, 99, 4, 99, 99, 10, 99, 99, 16, 18],
    "examples": [25, 13, 19, 17, 30, 1, 1, 13, 17, 30],
    "full first window": [0, 3, 6, 9, 12, 15, 18, 21, 24, 27],
}


@pytest.mark.parametrize("name", ROWS)
def test_the_order_of_rows(name):
    assert ROWS[name]().take(range(10))["tokens"][:, 0].tolist() == ORDERS[name]


def test_the_spans_and_the_cuts_of_the_objectives():
    rows = jd.SpanCorrupted(counting(99), 20, sentinel_id=200, eos_id=201, seed=1, density=0.4)
    assert rows.take([0, 0], [0, 1])["targets"].tolist() == [
        [200, 1, 2, 3, 4, 5, 6, 199, 8, 9, 10, 198, 25, 201],
        [200, 8, 9, 10, 11, 12, 199, 14, 15, 16, 198, 24, 25, 201],
    ]
    texts = [f"document {i}" for i in range(4)]
    cut = jd.tokenize(
        texts, "bytes", task="fim", fim_tokens=list("<>|"), fim_rate=0.8, seed=1, eos=";"
    )
    assert bytes(cut[:].tolist()) == b"<documen>|t 0;<do>cument 1|;<doc> 2|ument;<>3|document ;"


def test_the_order_and_the_fingerprint_of_a_view():
    assert DOCS.shuffle(1).document_ids.tolist() == [6, 1, 7, 5, 2, 0, 3, 4]
    many = jd.Corpus.from_documents(np.arange(100_000)[:, None]).shuffle(2)
    assert many[:6].tolist() == [63201, 50374, 25661, 60828, 43483, 17782]
    view = DOCS.drop([1]).shuffle(1).subset("0.1-0.9")
    assert view.fingerprint == "c3f1e7dc4205b866575dc6933d037c6b"


@pytest.mark.parametrize(
    ("words", "samples", "order"),
    [
        ("x", 7, [20, 11, 7, 3, 15, 24, 19, 19, 6, 12, 20, 2]),  # the last epoch is separate
        ("x", 11, [14, 7, 10, 13, 16, 6, 22, 9, 20, 2, 3, 24]),
        ("0.7 x 0.3 x", 10, [20, 15, 11, 7, 3, 3, 15, 7, 24, 19]),
    ],
)
def test_megatrons_order_which_numpy_decides(tmp_path, words, samples, order):
    megatron(tmp_path / "x", [[sequence] for sequence in documents([5, 3, 7, 4, 6])])
    rows, _, _ = jd.from_megatron(words, 4, samples=(samples, 0, 0), split="1", root=tmp_path)
    assert ids(rows) == order


def test_cerebrass_order_which_numpy_decides():
    sources = {"a": numbered(3, 10), "b": numbered(2, 20), "c": numbered(3, 30)}
    plain, dealt = (jd.from_cerebras(sources, WEIGHTS, interleave=i, seed=1) for i in (False, True))
    assert ids(plain) == [10, 11, 12, 10, 11, 12, 20, 21, 20, 30, 31, 32]
    assert ids(dealt) == [20, 30, 10, 21, 11, 12, 10, 31, 11, 32, 20, 12]


def test_a_state_of_version_1_resumes():
    state = json.loads((ROOT / "tests/stored/state.json").read_text())
    batch = next(iter(jd.Loader(pipeline(), state=state)))
    assert batch["tokens"].ravel().tolist() == [295, 355, 200, 680, 544, 771, 927, 456]


@pytest.mark.parametrize("format", ["hdf5", "array_record"])
def test_a_folder_of_version_1_opens(format):
    corpus = jd.Corpus(ROOT / "tests/stored" / format)
    assert all_documents(corpus) == [[1, 2, 300], [], [4]]
    assert corpus.read("loss_mask", slice(None)).tolist() == [0, 1, 1, 1]
    assert corpus.fingerprint == "0371f88b56e9a648d1803597354ddc37"
    assert jd.verify(ROOT / "tests/stored" / format) == []

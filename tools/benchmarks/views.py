"""Views of documents: building them, and reading through them beside the plain corpus."""

import os
import tracemalloc

import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, lengths, line, medians, ours, ratio, seconds, tokens


def _corpus(folder, count, median):
    ends = np.cumsum(lengths(count, median))
    values = np.resize(tokens(1 << 24), ends[-1])
    values[ends - 1] = 50256
    corpus = jd.Corpus(hdf5(folder, values), eos_id=50256)
    assert corpus.num_documents == count
    return corpus


def _makers(corpus):
    chance = np.random.default_rng(0).random(corpus.num_documents)
    few, half = np.flatnonzero(chance < 0.01), chance < 0.5
    return {
        "drop 1%": lambda: corpus.drop(few),
        "select half": lambda: corpus.select(half),
        "shuffle": lambda: corpus.shuffle(0),
    }


def _cache_size():
    found = os.walk(os.environ["JAXLM_DATA_CACHE"])
    return sum(os.path.getsize(f"{folder}/{name}") for folder, _, names in found for name in names)


def _building(name, make, count):
    """Counts what the view adds to the cache, which is mapped, and what it holds besides."""
    before = _cache_size()
    first, again = (seconds(lambda: make().fingerprint) for _ in range(2))
    tracemalloc.start()
    view = make()
    len(view)
    each = (_cache_size() - before + tracemalloc.get_traced_memory()[0]) / count
    tracemalloc.stop()
    result = f"{first:.1f} s, {each:.0f} bytes each; {again:.2f} s"
    line(f"10 million documents, {name}; again", result)


def _reading(title, corpus):
    made = {name: make() for name, make in _makers(corpus).items()}
    os.sync()
    for kind in (jd.Windows, jd.Packed):
        measures = [ours(kind(each, 2048).shuffle(0)) for each in (corpus, *made.values())]
        plain, *rates = medians(*measures, rounds=3)
        for name, mine in zip(made, rates, strict=True):
            ratio(f"{kind.__name__}, {title}, {name}", mine, "the plain corpus", plain)


@case
def views(scratch):
    """Ten million documents of the usual length would take 20 GB, so those are short."""
    short = _corpus(scratch / "short", 10**7, 30)
    for name, make in _makers(short).items():
        _building(name, make, 10**7)
    _reading("10 million documents of 50 tokens", short)
    _reading("250,000 documents of 1,000 tokens", _corpus(scratch / "usual", 250_000, 600))

"""Excluding documents, locating them, and searching for a phrase."""

import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, line, medians, rate, ratio, seconds, tokens
from jaxlm_data.corpus.search import occurrences


def with_short_documents(scratch, count, each):
    values = tokens(count * each)
    values[each - 1 :: each] = 50256
    return jd.Corpus(hdf5(scratch / "data", values), eos_id=50256)


@case
def exclude(scratch):
    """A million of four million documents is the hard case: nearly every row has several holes."""
    corpus = with_short_documents(scratch, 1 << 22, 64)
    rows = jd.Windows(corpus, 2048, segments=True).shuffle(0).repeat()

    def loading(count):
        documents = np.random.default_rng(0).permutation(1 << 22)[:count]
        batches, runs = jd.Batches(rows, 256, exclude={0: documents}), iter(range(99))
        return lambda: rate(jd.Loader(batches, start=next(runs) * 10**6), 256 * 2048)

    plain, *others = medians(*map(loading, (0, 10**4, 10**6)), rounds=9)
    for name, mine in zip(["10,000", "a million"], others, strict=True):
        ratio(f"Excluding {name} of 4 million documents", mine, "none", plain, 0.9)


@case
def locate(scratch):
    """Each source is 10^10 tokens of a sparse file, in documents of 1,000, and half are packed."""
    count, prefix = 10**7, scratch / "large"
    with open(f"{prefix}.ds", "wb") as file:
        file.truncate(2 * 1000 * count)
    (np.arange(1, count + 1, dtype="<u8") * 1000).tofile(f"{prefix}.ds.index")
    corpus = jd.Corpus(f"{prefix}.ds", dtype="uint16")
    kinds = jd.Windows(corpus, 4096, segments=True), jd.Packed(corpus, 4096)
    sources = {f"s{i}": kinds[i % 2].shuffle(i) for i in range(100)}
    mix = jd.Mixture(sources, {name: 50 + i for i, name in enumerate(sources)})
    train = jd.Batches(mix, 1024, steps=10**12 // (1024 * 4096))
    for kind, name in [("windows", "s98"), ("packed rows", "s99")]:
        numbers = iter(range(12_345, count, 99_991))
        (took,) = medians(
            lambda n=name, i=numbers: seconds(lambda: train.locate(n, document=next(i)))
        )
        title = f"Locating a document in {kind}: 10^12 tokens, 100 sources"
        line(title, f"{took * 1000:.0f} ms", "", "", "100 ms", took < 0.1)


@case
def search(scratch):
    corpus = with_short_documents(scratch, 1 << 18, 1024)
    size, rng = len(corpus), np.random.default_rng(0)
    phrases = [corpus[at : at + 13] for at in rng.integers(0, size - 13, 10_000).tolist()]
    in_order = jd.Batches(jd.Windows(corpus, 1 << 16, targets=False), 8)

    def read_in_order():
        for start in range(0, size, 1 << 19):
            corpus[start : start + (1 << 19)]

    one, many, *peers = medians(
        lambda: size / seconds(lambda: corpus.find(phrases[0])),
        lambda: size / seconds(lambda: occurrences(corpus.streams["tokens"], size, phrases)),
        lambda: size / seconds(read_in_order),
        lambda: size / seconds(lambda: sum(1 for _ in jd.Loader(in_order))),
        rounds=3,
    )
    ratio("Searching for a phrase", one, "reading in order", max(peers), 0.5)
    ratio("Searching for 10,000 phrases", many, "reading in order", max(peers))

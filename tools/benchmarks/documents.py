"""Excluding documents, locating them, and searching for a phrase."""

import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, line, medians, rate, ratio, seconds, speed, tokens
from jaxlm_data.corpus.search import occurrences


def with_short_documents(scratch, count, each):
    values = tokens(count * each)
    values[each - 1 :: each] = 50256
    return jd.Corpus(hdf5(scratch / "data", values), eos_id=50256)


def loading(batches):
    runs = iter(range(99))
    return lambda: rate(jd.Loader(batches, start=next(runs) * 10**6), 256 * 2048)


@case
def exclude(scratch):
    """The first corpus ends in a million tiny documents, so that as many can be excluded."""
    long = tokens(250_000 * 1000)
    long[999::1000] = 50256
    values = np.concatenate([long, np.full(10**6, 50256, long.dtype)])
    usual = jd.Corpus(hdf5(scratch / "usual", values), eos_id=50256)
    rng, short = np.random.default_rng(0), with_short_documents(scratch, 4 * 10**6, 64)
    one_in_20 = np.r_[rng.permutation(250_000)[:12_500], 250_000 : 250_000 + 987_500]
    for corpus, documents, which in [
        (usual, one_in_20, "5% of the tokens, in documents of 1,000"),
        (short, rng.permutation(4 * 10**6)[: 10**6], "25% of the tokens, in documents of 64"),
    ]:
        rows = jd.Windows(corpus, 2048, segments=True).shuffle(0).repeat()
        runs = (jd.Batches(rows, 256, exclude=given) for given in ({0: documents}, None))
        mine, plain = medians(*map(loading, runs), rounds=9)
        ratio(f"Excluding a million documents: {which}", mine, "none", plain)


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
        line(title, f"{took * 1000:.0f} ms")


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
    ratio("Searching for a phrase", one, "reading in order", max(peers))
    line("Searching for 10,000 phrases", speed(many))

"""Opening the catalog's corpora and samples at random, and noting what they say of themselves."""

import numpy as np

import jaxlm_data as jd
from comparison.record import array_summary, full_repr

SUBSETS = ["0-0.5", "0.1-0.9", "0.25-1", "0.0-0.2,0.5-0.7", "0.6-1,0-0.33", "0-0.3,0.3-0.8"]
SPLITS = [(1, 1), (7, 3), (0.5, 0.3, 0.2), (2, 1, 1)]
REMOTE_SHARE = 0.03


def some(rng, share, **choices):
    """Draws a value for about `share` of the options, so that defaults are compared too."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < share}


def seed(rng):
    return rng.choice([0, 1, rng.getrandbits(16), rng.getrandbits(62)])


def part_of(rng, whole):
    """Corpora and rows are cut by the same two calls."""
    if rng.random() < 0.5:
        return whole.subset(rng.choice(SUBSETS))
    return rng.choice(whole.split(*rng.choice(SPLITS)))


def in_memory(rng, count, columns):
    draw = np.random.RandomState(rng.getrandbits(32))  # unlike Generator, fixed in all releases
    longest = 160 if count > 1000 else rng.choice([12, 40, 200])
    lengths = draw.randint(0, longest, count)
    tops = {"tokens": rng.choice([200, 50_000, 2**31 - 1]), "labels": 9, "loss_mask": 2}
    values = {
        name: np.split(draw.randint(0, tops[name], lengths.sum()), lengths.cumsum()[:-1])
        for name in ("tokens", *columns)
    }
    return jd.Corpus.from_documents(values.pop("tokens"), **values)


class Sources:
    def __init__(self, rng, catalog, record):
        self.rng, self.catalog, self.record = rng, catalog, record

    def corpus_entry(self, documents=False):
        entries = self.rng.choice(list(self.catalog["corpora"].values()))
        entry = self.rng.choice(entries)
        return entry if entry["documents"] or not documents else self.corpus_entry(documents)

    def partner_entry(self, count):
        """Returns an entry with `count` documents, for the other side of pairs, if there is one."""
        groups = self.catalog["corpora"].values()
        fitting = [entry for group in groups for entry in group if entry["documents"] == count]
        return self.rng.choice(fitting) if fitting else None

    def sample_entries(self, columns, length):
        return [
            entry
            for entry in self.catalog["samples"]
            if entry["length"] == length and set(entry["columns"]) == set(columns)
        ]

    def paths(self, entry):
        """Returns an entry's paths, or now and then their URLs."""
        paths, folder, url = entry["paths"], self.catalog["folder"], self.catalog["url"]
        if not entry["remote"] or self.rng.random() >= REMOTE_SHARE:
            return paths
        if isinstance(paths, list):
            return [path.replace(folder, url) for path in paths]
        return paths.replace(folder, url) + ("" if "*" in paths else "/")

    def open(self, entry):
        return self.noted(jd.Corpus(self.paths(entry), **entry["options"]))

    def corpus(self, documents=False):
        rng = self.rng
        if rng.random() < 0.1:
            columns = [name for name in ("labels", "loss_mask") if rng.random() < 0.3]
            corpus = self.noted(in_memory(rng, rng.choice([5, 40, 40, 200, 200, 1500]), columns))
        else:
            corpus = self.open(self.corpus_entry(documents))
        while len(corpus) > 400 and rng.random() < 0.2:
            corpus = self.noted(part_of(rng, corpus))
        return corpus

    def samples(self, entry):
        rows = jd.Samples(self.paths(entry), **entry["options"])
        self.record.note("fingerprint: samples", {"of": full_repr(rows), "is": rows.fingerprint})
        return rows

    def noted(self, corpus):
        start = self.rng.randrange(len(corpus))
        span = slice(start, start + self.rng.choice([1, 100, 3000]))
        facts = {
            "of": full_repr(corpus),
            "is": corpus.fingerprint,
            "tokens": len(corpus),
            "documents": corpus.num_documents,
            "files": corpus.files,
            "tokenizer": corpus.tokenizer,
            "span": {name: array_summary(corpus.read(name, span)) for name in corpus.columns},
        }
        if corpus.has_documents:
            number = self.rng.randrange(corpus.num_documents)
            facts["document"] = array_summary(corpus.document(number))
        self.record.note("fingerprint: corpus", facts)
        return corpus

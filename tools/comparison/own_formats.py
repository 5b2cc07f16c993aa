"""Inputs in our own formats, which the release writes for both sides to read.

It also adds `documents`, their number or None, to the entry of every corpus.
"""

import itertools
import random
from pathlib import Path

import jaxlm_data as jd
from comparison.sources import in_memory

FORMATS = ("hdf5", "array_record")


def corpus_entries(root, seed, format):
    extras = [(), (), ("loss_mask",), ("labels",), ("labels", "loss_mask")]
    for i, (compress, columns) in enumerate(itertools.product([False, True], extras)):
        folder = root / f"{format}-{i}"
        rng = random.Random(f"{seed} {folder.name}")
        count = 1500 if i % len(extras) == 1 else rng.choice([40, 200])
        corpus = in_memory(rng, count, columns)
        megabytes = len(corpus) * rng.choice([0.6, 10]) / 1e6
        options = {"shard_size": megabytes, "record_tokens": rng.choice([16, 2048])}
        jd.write(corpus, folder, format, compress=compress, **options)
        yield {"paths": str(folder), "options": {}, "remote": True}


def prepared_entries(root, texts):
    """These have a tokenizer in their manifest, so that `show` prints text."""
    for task, format in itertools.product(["text", "chat", "tags"], FORMATS):
        text = next(entry for entry in texts if entry["options"]["task"] == task)
        folder = root / f"prepared-{task}-{format}"
        jd.prepare(text["paths"], folder, "bytes", to=format, **text["options"])
        yield {"paths": str(folder), "options": {}, "remote": True}


def sample_entries(root, seed):
    kinds = ["bare", "windows", "packed", "pairs"]
    for i, (kind, format, compress) in enumerate(itertools.product(kinds, FORMATS, [False, True])):
        rng = random.Random(f"{seed} rows {i}")
        corpus, length = in_memory(rng, 40, ()), rng.choice([8, 24, 64])
        if kind == "pairs":
            rows = jd.Pairs(corpus, corpus, length, length, target_prefix=[1])
        elif kind == "packed":
            rows = jd.Packed(corpus, length)
        else:
            rows = jd.Windows(corpus, length, targets=kind == "windows")
        folder, inverted = root / f"rows-{i}", format == "hdf5" and rng.random() < 0.5
        jd.write(rows, folder, format, shard_size=0.01, compress=compress, inverted_mask=inverted)
        shape = {"columns": list(rows.shapes), "length": length}
        yield {"paths": str(folder), "options": {}, "remote": True} | shape


def count_documents(entries, cache):
    """Uses a cache of its own, so that both sides begin their runs without document ends."""
    for entry in entries:
        corpus = jd.Corpus(entry["paths"], cache=cache, **entry["options"])
        entry["documents"] = corpus.num_documents


def add_own_formats(catalog):
    root, seed = Path(catalog["folder"], "own"), catalog["seed"]
    for format in FORMATS:
        catalog["corpora"][f"own {format}"] = list(corpus_entries(root, seed, format))
    catalog["corpora"]["prepared"] = list(prepared_entries(root, catalog["texts"]))
    catalog["samples"] += sample_entries(root, seed)
    for entries in catalog["corpora"].values():
        count_documents(entries, root / "cache")
    return catalog

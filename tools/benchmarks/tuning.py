"""The case about length buckets: the padding that they leave, and the steps of examples/dpo.py."""

import sys

import jax
import numpy as np

import jaxlm_data as jd
from tests.helpers import ROOT

from .harness import Figure, document_lengths, seconds

SIZE = 8
BUCKETS = [128, 192, 256, 384, 512, 768, 1280, 2048]  # for a median of 300 tokens
DPO_BUCKETS = [48, 64, 80, 112, 144, 192, 288, 512]  # and of 80


def log_normal(count, median, seed):
    return np.random.default_rng(seed).lognormal(np.log(median), 0.8, count).astype(np.int64) + 1


def examples(lengths, length):
    corpus = jd.Corpus.from_documents([np.arange(n + 1) % 256 for n in lengths])
    return jd.Examples(corpus, length, long="truncate")


def padding(batches):
    marks = [v for batch in batches for name, v in batch.items() if name.endswith("segment_ids")]
    return 100 - 100 * sum(map(np.count_nonzero, marks)) / sum(each.size for each in marks)


def with_and_without(rows, buckets):
    grouped = jd.Batches(rows.shuffle(0, group=SIZE), SIZE, buckets=buckets)
    return grouped, jd.Batches(rows.shuffle(0), SIZE)


def length_buckets(bench):
    sys.path.append(str(ROOT / "examples"))
    import dpo

    rows = examples(log_normal(SIZE * bench.scaled(2000), 300, 0), 2048)
    ours, fixed = map(padding, with_and_without(rows, BUCKETS))
    yield Figure("Padding of `Examples`, with eight buckets", ours, "%", "one length", fixed)

    count = SIZE * bench.scaled(32, least=1)
    prompts = log_normal(count, 50, 0)
    sides = (examples(prompts + log_normal(count, 25, seed), 512) for seed in (1, 2))
    runs = with_and_without(jd.Zip(chosen=next(sides), rejected=next(sides)), DPO_BUCKETS)
    ours, fixed = map(padding, runs)
    yield Figure("Padding of DPO's pairs, likewise", ours, "%", "one length", fixed)

    params = dpo.model.init(jax.random.key(0), vocab_size=257)

    def epoch(batches):
        trained, state = params, dpo.optimizer.init(params)
        for batch in jd.Loader(batches):
            trained, state, _ = dpo.step(trained, params, state, batch)
        jax.block_until_ready(trained)

    ours, fixed = (seconds(epoch, each) for each in runs)
    yield Figure("The DPO example's first 32 steps, with compiling", ours, "s", "one length", fixed)
    ours, fixed = (1000 * seconds(epoch, each) / len(each) for each in runs)
    yield Figure("One of its later steps", ours, "ms", "one length", fixed)

    large = jd.Examples(
        bench.sparse_corpus(document_lengths(bench.scaled(10**7))), 2048, long="truncate"
    )
    yield Figure("Sorting 10 million rows by length", seconds(large.shuffle, 0, group=SIZE), "s")

"""Rows for fine-tuning and for T5, beside the same work done row by row."""

import itertools

import grain
import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, hdf5, medians, ours, rate, ratio, with_documents


@case
def examples(scratch):
    """Both sides give the same six columns. The peer has its documents in memory already."""
    values, length = with_documents(1 << 25), 1024
    corpus = jd.Corpus(hdf5(scratch / "data", values), eos_id=50256)
    bounds, slots = corpus.bounds.tolist(), np.arange(length, dtype=np.int32)

    def padded(index):
        document = values[bounds[index] : bounds[index + 1]][: length + 1]
        tokens, targets, mask = np.zeros((3, length), np.int32)
        count = len(document) - 1
        tokens[:count], targets[:count], mask[:count] = document[:-1], document[1:], 1
        row = {"tokens": tokens, "targets": targets, "mask": mask, "segment_ids": mask}
        return row | {"positions": slots * mask, "index": np.int32(index)}

    rows = grain.MapDataset.range(len(bounds) - 1).shuffle(0).repeat().map(padded).batch(256)

    def by_grain(threads):
        options = grain.ReadOptions(threads, prefetch_buffer_size=2 * threads)
        return lambda: rate(rows.to_iter_dataset(options), 256 * length)

    mine = ours(jd.Examples(corpus, length, long="truncate").shuffle(0))
    mine, *peers = medians(mine, by_grain(0), by_grain(2))
    ratio("Examples, 256 x 1024", mine, "grain padding row by row", max(peers))


@case
def span_corruption(scratch):
    """The peer draws T5's uniform cuts with NumPy, and makes the same eight columns."""
    values, rng = with_documents(1 << 25), np.random.default_rng(0)
    raw, noise, spans = 568, 85, 28
    sentinels, ones = 32099 - np.arange(spans), np.ones(512, np.int32)

    def parts(total):
        cuts = np.sort(rng.permutation(total - 1)[: spans - 1]) + 1
        return np.diff(cuts, prepend=0, append=total)

    def side(tokens, is_kept, firsts):
        tokens, is_kept = tokens.astype(np.int32), is_kept.copy()
        tokens[firsts], is_kept[firsts] = sentinels, True
        return np.append(tokens[is_kept], np.int32(1))

    def corrupted(index):
        tokens = values[index * raw : (index + 1) * raw]
        runs = np.stack([parts(raw - noise), parts(noise)], 1).ravel()
        is_noise, starts = (np.arange(2 * spans) % 2 == 1).repeat(runs), runs.cumsum() - runs
        inputs, targets = side(tokens, ~is_noise, starts[1::2]), side(tokens, is_noise, starts[::2])
        shifted, positions = np.append(np.int32(0), targets[:-1]), np.arange(114, dtype=np.int32)
        return inputs, ones, ones, shifted, targets, ones[:114], ones[:114], positions

    def by_loop():
        for _ in itertools.count():
            batch = map(corrupted, rng.integers(0, len(values) // raw, 256).tolist())
            yield [np.stack(column) for column in zip(*batch, strict=True)]

    corpus = jd.Corpus(hdf5(scratch / "data", values))
    rows = jd.SpanCorrupted(corpus, 512, sentinel_id=32099, eos_id=1, seed=0).shuffle(0)
    batches, size = jd.Batches(rows.repeat(), 256), 256 * 512
    mine, peer = medians(
        lambda: rate(map(batches.__getitem__, itertools.count()), size),
        lambda: rate(by_loop(), size),
    )
    ratio("Span corruption, 256 x 512, on one thread", mine, "a NumPy loop over rows", peer)

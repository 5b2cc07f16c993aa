"""Warm reads of each format."""

import io
import itertools

import grain
import h5py
import numpy as np

import jaxlm_data as jd
from benchmarks.common import (
    RESULTS,
    case,
    hdf5,
    medians,
    ours,
    rate,
    ratio,
    tokens,
    with_documents,
)
from tests.helpers import megatron, parsed

TOKENS, BATCH = 1 << 27, 256 * 2048


def plain_copy(values):
    """One thread, in order, from memory, into three arrays. Two sets take turns, as ours do."""
    sets = itertools.cycle(np.zeros((2, 3, BATCH), np.int32))
    for start in itertools.cycle(range(0, len(values) - BATCH, BATCH)):
        tokens, targets, mask = batch = next(sets)
        tokens[:] = values[start : start + BATCH]
        targets[:] = values[start + 1 : start + BATCH + 1]
        mask[:] = 1
        yield batch


def by_numpy(arrays):
    """A hand-written loader: one thread gathers random windows straight from memory maps."""
    views = [np.lib.stride_tricks.sliding_window_view(each, 2049)[::2048] for each in arrays]
    random = np.random.default_rng()
    for inputs, targets, mask in itertools.cycle(np.zeros((2, 3, 256, 2048), np.int32)):
        files, rows = random.integers(0, [[len(views)], [len(views[0])]], (2, 256)).tolist()
        for at, (file, row) in enumerate(zip(files, rows, strict=True)):
            window = views[file][row]
            inputs[at], targets[at] = window[:-1], window[1:]
        mask[:] = 1
        yield inputs, targets, mask


def one_thread(rows, size=256):
    return ours(rows, size, prefetch=0)


def shuffled(path, length=2048, **options):
    return jd.Windows(jd.Corpus(path, **options), length).shuffle(0)


class RowByRow:
    def __init__(self, count, read):
        self.count, self.read = count, read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


def split(windows):
    columns = {"tokens": windows[:, :-1], "targets": windows[:, 1:]}
    batch = {name: np.ascontiguousarray(values, np.int32) for name, values in columns.items()}
    return batch | {"mask": np.ones_like(batch["tokens"])}


def with_grain(count, read):
    """Returns a measurement of grain at its best thread setting. Rows are split after batching."""
    rows = grain.MapDataset.source(RowByRow(count, read)).shuffle(0).repeat().batch(256).map(split)

    def measure(threads):
        return rate(rows.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)), BATCH)

    best = max((0, 1, 2, 4), key=measure)
    return lambda: measure(best)


def over_files(arrays):
    each = (len(arrays[0]) - 1) // 2048
    return with_grain(
        each * len(arrays), lambda i: arrays[i // each][i % each * 2048 : i % each * 2048 + 2049]
    )


@case
def warm(scratch):
    values = tokens(TOKENS, "i4")
    np.empty(31 << 20, np.uint8)  # once this is freed, glibc keeps grain's batches' memory for it
    files = sorted(hdf5(scratch / "i4", values).iterdir())
    datasets = [h5py.File(path)["data"] for path in files]
    maps = [np.memmap(d.file.filename, "i4", "r", d.id.get_offset(), d.shape) for d in datasets]
    maps = [np.asarray(each) for each in maps]  # slicing np.memmap itself is slow
    mine, single, short, copy, by_hand, by_h5py, by_map = medians(
        ours(shuffled(files)),
        one_thread(shuffled(files)),
        one_thread(shuffled(files, 128), 4096),
        lambda: rate(plain_copy(values), BATCH),
        lambda: rate(by_numpy(maps), BATCH),
        over_files(datasets),
        over_files(maps),
    )
    ratio("Warm, 256 x 2048, int32 files", mine, "grain with h5py", by_h5py)
    ratio("The same", mine, "grain over memory maps", by_map)
    ratio("The same, on one thread", single, "NumPy over memory maps", by_hand)
    ratio("The same, on one thread", single, "plain copy", copy)
    ratio("4096 x 128, on one thread", short, "plain copy", copy)
    RESULTS["chart"] = {
        "jaxlm_data, two threads": mine,
        "jaxlm_data, one thread": single,
        "hand-written NumPy over memory maps": by_hand,
        "grain over memory maps": by_map,
        "grain with h5py": by_h5py,
    }


@case
def narrow(scratch):
    """uint16 files, few and many, on one thread. Another corpus of many files is read first."""
    values = tokens(TOKENS)
    earlier = shuffled(hdf5(scratch / "earlier", values[: 1 << 22], 200))
    earlier.take(range(len(earlier)))
    few, many = (shuffled(hdf5(scratch / str(n), values, n)) for n in (16, 1000))
    mine, spread, copy = medians(
        one_thread(few), one_thread(many), lambda: rate(plain_copy(values), BATCH), rounds=9
    )
    ratio("Warm uint16 files, on one thread", mine, "plain copy", copy)
    ratio("The same from 1,000 files", spread, "plain copy", copy)


@case
def own_kind(scratch):
    class Strided(jd.SpanRows):
        def __len__(self):
            return (len(self.corpus) - 1) // self.length

        def spans(self, indices, epochs):
            return jd.Spans(start=indices * self.length, stop=(indices + 1) * self.length + 1)

    corpus = jd.Corpus(hdf5(scratch / "data", tokens(TOKENS)))
    mine, peer = medians(
        *(one_thread(kind(corpus, 2048).shuffle(0)) for kind in (Strided, jd.Windows))
    )
    ratio("A user's own SpanRows", mine, "Windows", peer)


@case
def formats(scratch):
    values = tokens(TOKENS)
    hdf5(scratch / "hdf5", values)
    for name in ("megatron", "flat"):
        (scratch / name).mkdir()
    for i, part in enumerate(np.split(values, 16)):
        megatron(scratch / f"megatron/{i:02}", [[doc] for doc in part.reshape(-1, 4096)])
        np.save(saved := io.BytesIO(), part)  # one write, as for the others
        (scratch / f"flat/{i:02}.npy").write_bytes(saved.getvalue())
    measures = [ours(shuffled(scratch / name)) for name in ("hdf5", "megatron", "flat")]
    mine, pairs, flat = medians(*measures)
    ratio("Megatron files", pairs, "our HDF5", mine)
    ratio("Flat files", flat, "our HDF5", mine)


@case
def mixtures(scratch):
    files = sorted(hdf5(scratch / "data", tokens(TOKENS), 1000).iterdir())
    few = sorted(hdf5(scratch / "few", tokens(TOKENS), 32).iterdir())
    blends = [
        jd.Mixture([shuffled(f) for f in some], list(range(50, 50 + len(some))))
        for some in (few, files)
    ]
    one, some, many = medians(ours(shuffled(few)), *map(ours, blends))
    ratio("A mixture of 32 sources", some, "one source", one)
    ratio("A mixture of 1,000 sources", many, "one source", one)


@case
def gzip(scratch):
    text = tokens(8192 * 2049, "i4").reshape(-1, 2049)
    rows = np.stack([text[:, :-1], np.ones_like(text[:, 1:]), text[:, 1:]], 1)
    folder = hdf5(scratch / "data", rows, 4, chunks=(1, 3, 2048), compression="gzip")
    datasets = [h5py.File(path)["data"] for path in sorted(folder.iterdir())]

    def by_h5py():
        for order in itertools.cycle(np.random.default_rng(0).permutation(8192).reshape(-1, 256)):
            yield np.stack([datasets[i // 2048][i % 2048] for i in order.tolist()])

    mine, peer = medians(
        ours(jd.Samples(folder).shuffle(0), threads=2), lambda: rate(by_h5py(), BATCH)
    )
    ratio("gzip [n,3,L], on two threads", mine, "h5py row by row", peer)


@case
def array_record(scratch):
    corpus = jd.Corpus(hdf5(scratch / "data", with_documents(1 << 25)), eos_id=50256)
    for compress in (False, True):
        jd.write(corpus, folder := scratch / str(compress), compress=compress, shard_size=16)
        source = grain.sources.ArrayRecordDataSource(
            sorted(map(str, folder.glob("*.array_record")))
        )
        starts = np.cumsum([0, *(len(parsed(source[i])) for i in range(len(source)))])

        def window(index, source=source, starts=starts):
            first, last = starts.searchsorted([index * 2048, index * 2048 + 2048], "right") - 1
            records = [np.array(parsed(source[i]), np.int32) for i in range(first, last + 1)]
            return np.concatenate(records)[index * 2048 - starts[first] :][:2049]

        mine, peer = medians(
            ours(shuffled(folder)), with_grain(len(corpus) // 2049, window), rounds=3
        )
        ratio(f"ArrayRecord windows{', zstd' * compress}", mine, "grain with protobuf", peer)

"""The other readers, each as a good user would write and tune it.

Every one gives what `Windows` gives: `tokens`, `targets` and `mask`, as int32. Inputs are split
from targets after batching, which is the faster way.
"""

import contextlib
import functools
import itertools
import os
import time

import grain
import h5py
import numpy as np

import jaxlm_data as jd
from tests.helpers import array_record, assert_same, parsed

from .harness import BATCH, LENGTH, ROWS

WORKER_BUFFER = 4  # batches


def split_windows(windows):
    columns = {"tokens": windows[:, :-1], "targets": windows[:, 1:]}
    batch = {name: np.ascontiguousarray(values, np.int32) for name, values in columns.items()}
    return batch | {"mask": np.ones_like(batch["tokens"])}


def windows_of(array):
    return np.lib.stride_tricks.sliding_window_view(array, LENGTH + 1)[::LENGTH]


def check_reader(read, paths, **options):
    """A comparison means nothing unless both sides read the same tokens."""
    ours = jd.Windows(jd.Corpus(paths, **options), LENGTH).take(range(4))
    assert_same(ours, split_windows(np.stack([read(index) for index in range(4)])))


def batch_checker(path):
    """Returns a check for peers with an order of their own. It knows a row by its first ids."""
    ours, windows = jd.Windows(jd.Corpus(path), LENGTH), windows_of(memory_map(path))
    index_of = {tuple(ids): index for index, ids in enumerate(windows[:, :16].tolist())}

    def check(batch, size):
        indices = [index_of[tuple(ids)] for ids in batch["tokens"][:, :16].tolist()]
        assert len(indices) == size and indices != sorted(indices)
        assert_same(batch, ours.take(indices))

    return check


def fastest(bench, stack, makers, size, check):
    """Tries the iterator that each of `makers` gives, and returns a measure of the fastest.

    Workers take seconds to start, so the iterators stay open until `stack` closes. A turn first
    uses up what they have read ahead, and afterwards waits for them to be idle again.
    """

    def measure(batches):
        for _ in range(bench.scaled(6 * WORKER_BUFFER * ROWS // size)):
            next(batches)
        rate = bench.rate((batch for batch in batches), size * LENGTH)
        time.sleep(0.2 * bench.scale)
        return rate

    iterators = []
    for make in makers[: bench.scaled(len(makers), 1)]:
        iterators.append(stack.enter_context(contextlib.closing(iter(make()))))
        check(next(iterators[-1]), size)
    return functools.partial(measure, max(iterators, key=measure))


# NumPy. None of these loops has epochs that can be resumed, or checks what it reads.


def keep_freed_memory():
    """Once a large array is freed, glibc reuses batches' memory, and need not fault it in anew."""
    np.empty(31 << 20, np.uint8)


def memory_map(path):
    with h5py.File(path) as file:
        data = file["data"]
        mapped = np.memmap(path, data.dtype, "r", data.id.get_offset(), data.shape)
    return np.asarray(mapped)  # slicing np.memmap itself is slow


def _shuffled_batches(count, size):
    order = np.random.default_rng(0).permutation(count)
    return itertools.cycle(order[: count - count % size].reshape(-1, size))


def numpy_row_by_row(array, size):
    """The usual hand-written loader."""
    windows = windows_of(array)
    for indices in _shuffled_batches(len(windows), size):
        tokens, targets = np.empty((2, size, LENGTH), np.int32)
        for at, index in enumerate(indices.tolist()):
            window = windows[index]
            tokens[at], targets[at] = window[:-1], window[1:]
        yield {"tokens": tokens, "targets": targets, "mask": np.ones_like(tokens)}


def numpy_at_once(array, size):
    """Takes a batch with one index array, which works only while the corpus is one file."""
    windows = windows_of(array)
    for indices in _shuffled_batches(len(windows), size):
        yield split_windows(windows[indices])


def plain_copy(array):
    """No loader, but what memory allows one: it fills the same three arrays, without a shuffle."""
    tokens, targets, mask = np.zeros((3, BATCH), np.int32)
    for start in itertools.cycle(range(0, len(array) - BATCH, BATCH)):
        tokens[:], targets[:], mask[:] = array[start:][:BATCH], array[start + 1 :][:BATCH], 1
        yield {"tokens": tokens, "targets": targets, "mask": mask}


# grain.


def grain_batches(count, read):
    return (
        grain.MapDataset.range(count).shuffle(0).repeat().map(read).batch(ROWS).map(split_windows)
    )


def loading_with_grain(bench, count, read):
    """Returns a measure of grain's rate at its best number of threads, over `read(index)`."""
    batches = grain_batches(count, read)

    def measure(threads):
        return bench.rate(batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

    return functools.partial(measure, max((0, 1, 2, 4), key=measure))


def window_reader(arrays):
    """Returns the number of windows in some arrays of one size, and a function that reads one."""
    each = (len(arrays[0]) - 1) // LENGTH

    def read(index):
        start = index % each * LENGTH
        return arrays[index // each][start : start + LENGTH + 1]

    return each * len(arrays), read


def record_reader(folder):
    """As `window_reader`, for ArrayRecord files, which protobuf parses."""
    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.glob("*.array_record"))))
    starts = np.cumsum([0, *(len(parsed(source[i])) for i in range(len(source)))])

    def read(index):
        start = index * LENGTH
        first, last = starts.searchsorted([start, start + LENGTH], "right") - 1
        records = [np.array(parsed(source[i]), np.int32) for i in range(first, last + 1)]
        return np.concatenate(records)[start - starts[first] :][: LENGTH + 1]

    return int(starts[-1] - 1) // LENGTH, read


def write_for_grain(folder, values):
    """grain's fastest ArrayRecord: each row is a record, in a group of its own, as raw bytes."""
    rows = (row.tobytes() for row in windows_of(values))
    return array_record(folder / "rows.array_record", rows, "group_size:1,uncompressed")


def _join_records(records):
    return np.frombuffer(b"".join(records), "u2").reshape(len(records), -1)


def grain_on_records(path, size, *, workers=0, threads=0):
    """Workers send uint16 rows, 256 at a time, since each message and each byte of it is dear."""
    read = ROWS if workers else size
    source = grain.sources.ArrayRecordDataSource([str(path)])
    batches = grain.MapDataset.source(source).shuffle(0).repeat()
    batches = batches.batch(read, batch_fn=_join_records)
    batches = batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers, WORKER_BUFFER))
    with contextlib.closing(iter(batches)) as iterator:
        for windows in iterator:
            for start in range(0, read, size):
                yield split_windows(windows[start : start + size])


# litdata, which only `make benchmark` installs.


def _rows_for_litdata(path, first):
    return windows_of(memory_map(path))[first : first + ROWS].ravel()


def write_for_litdata(folder, path):
    """Writes the windows of an HDF5 file end to end, in chunks of the size that its manual uses."""
    os.environ.update(
        LITDATA_DISABLE_VERSION_CHECK="1",  # which would ask PyPI
        LITDATA_CACHE_DIR=str(folder / "cache"),
        DATA_OPTIMIZER_CACHE_FOLDER=str(folder / "chunks"),  # it empties these two folders
        DATA_OPTIMIZER_DATA_CACHE_FOLDER=str(folder / "data"),
    )
    import litdata

    litdata.optimize(
        functools.partial(_rows_for_litdata, path),
        list(range(0, len(windows_of(memory_map(path))), ROWS)),
        str(folder / "rows"),
        chunk_size=8192 * (LENGTH + 1),
        item_loader=litdata.TokensLoader(),
        num_workers=1,
        verbose=False,
    )
    return folder / "rows"


def _collate(rows):
    return split_windows(np.array(rows))


def litdata_batches(folder, size, **options):
    """Its default shuffle stays within 256 neighbouring rows, so its reads are near sequential."""
    import litdata

    rows = litdata.StreamingDataset(
        str(folder), item_loader=litdata.TokensLoader(LENGTH + 1), shuffle=True, drop_last=True
    )
    # Collating in NumPy is faster than in torch, but only tensors go through shared memory.
    in_processes = options.get("backend") == "process"
    loader = litdata.StreamingDataLoader(
        rows, batch_size=size, collate_fn=None if in_processes else _collate, **options
    )
    while True:
        for batch in loader:
            yield split_windows(batch.numpy()) if in_processes else batch

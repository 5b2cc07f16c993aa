"""Measures jaxlm_data beside its peers, and prints the table of docs/reference/performance.md.

    python tools/benchmark.py [CASE ...] [--scale 0.1] [--chart docs/reference/speed.png]

Each case backs a claim in the manual, or guards a fast path. The cases use only documented names,
so this one file can measure any version: put that version's checkout on PYTHONPATH. Two runs print
the same lines in the same units.

Timings on a shared machine drift. So the sides of a comparison take turns, each figure is a median,
and each case has a process of its own. Use an idle machine, with TMPDIR on a real disk.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# For the tests' file writers and servers. It goes last, so that PYTHONPATH picks the package.
sys.path.append(str(Path(__file__).parent.parent))

import grain
import h5py
import numpy as np

import jaxlm_data as jd
from tests import table_writers
from tests.helpers import assert_same, megatron, parsed, shards
from tests.servers import Gcs, serve

ROWS, LENGTH, EOS = 256, 2048, 50256
BATCH = ROWS * LENGTH
TEXT_TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADER = "| Case | What is measured | jaxlm_data | Beside | Ratio |\n|---|---|---|---|---|"
CASES = {}


def case(function):
    """Lists a case: a function that takes a `Bench`, and yields `Figure`s."""
    CASES[function.__name__] = function
    return function


class Figure(NamedTuple):
    """A line of the table. A rate, in "M/s", is in millions of tokens a second."""

    name: str
    value: float
    unit: str = "M/s"
    peer: str = ""
    peer_value: float = 0.0

    def format(self, case_name):
        beside = ratio = ""
        if self.peer:
            beside = f"{self.peer}: {digits(self.peer_value)} {self.unit}"
            ratio = digits(self.value / self.peer_value, 2)
        return (
            f"| {case_name} | {self.name} | {digits(self.value)} {self.unit} | {beside} | {ratio} |"
        )


def digits(value, count=3):
    return np.format_float_positional(value, count, fractional=False, trim="-")


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


class Bench:
    """A case's scratch folder, and its ways to measure. `scale` shrinks data and effort alike."""

    def __init__(self, folder, scale):
        self.folder, self.scale = folder, scale

    def scaled(self, count, least=2):
        return max(least, round(count * self.scale))

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def tokens(self, count, dtype="u2"):
        """Ids with a word-like spread: small ones are common. None is EOS."""
        count = self.scaled(count // BATCH, 1) * BATCH
        values = EOS ** np.random.default_rng(0).random(count, np.float32) - 1
        return values.clip(0, EOS - 1).astype(dtype)

    def hdf5(self, values, count=16, **options):
        return sorted(shards(self.new_folder(), values, count, **options).iterdir())

    def documents(self, count):
        """A corpus of `count` tokens, in documents of about 1,000."""
        values = self.tokens(count)
        values[document_ends(len(values)) - 1] = EOS
        return jd.Corpus(self.hdf5(values), eos_id=EOS)

    def sparse_corpus(self, lengths):
        """A datatrove file whose tokens take no disk, for work that never reads them."""
        path = self.new_folder() / "sparse.ds"
        np.cumsum(lengths).astype("<u8").tofile(f"{path}.index")
        with open(path, "wb") as file:
            file.truncate(2 * int(lengths.sum()))
        return jd.Corpus(path, dtype="uint16")

    def rate(self, batches, size=BATCH, period=0.4):
        """Reads batches of `size` tokens for `period` seconds, and returns their rate."""
        with contextlib.closing(iter(batches)) as batches:
            next(batches)
            count, began = 0, time.perf_counter()
            while time.perf_counter() - began < period * self.scale or count < self.scaled(8):
                next(batches)
                count += 1
            return count * size / (time.perf_counter() - began) / 1e6

    def loading(self, batches, period=0.4, **options):
        """Returns a measure of `Loader`'s rate. Each call goes on to steps that it has not read."""
        if isinstance(batches, jd.Rows):
            batches = jd.Batches(batches, ROWS)
        first, starts = batches[0], itertools.count(0, 10**6)
        size = first.get("encoder_tokens", first["tokens"]).size
        return lambda: self.rate(jd.Loader(batches, start=next(starts), **options), size, period)

    def loading_with_grain(self, count, read):
        """Returns a measure of grain's rate at its best number of threads, over `read(index)`."""
        batches = grain_batches(count, read)

        def measure(threads):
            return self.rate(batches.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)))

        return functools.partial(measure, max((0, 1, 2, 4), key=measure))

    def medians(self, *measures, rounds=5):
        """The measures take turns, so that a noisy neighbour slows all alike."""
        os.sync()  # or writing the data back would run during the measurement
        warm_up = 1 if self.scale >= 1 else 0
        turns = range(warm_up + self.scaled(rounds, 1))
        results = [[measure() for measure in measures] for _ in turns][warm_up:]
        return [statistics.median(column) for column in zip(*results, strict=True)]

    def median_seconds(self, function, rounds=3):
        return self.medians(lambda: seconds(function), rounds=rounds)[0]


def document_lengths(count, median=600):
    return np.random.default_rng(0).lognormal(np.log(median), 1, count).astype(np.int64) + 2


def document_ends(tokens, median=600):
    ends = np.cumsum(document_lengths(tokens // median, median))
    return np.append(ends[ends < tokens], tokens)


def endless(rows):
    return rows.shuffle(0).repeat()


def shuffled_windows(paths, length=LENGTH, **options):
    return endless(jd.Windows(jd.Corpus(paths, **options), length))


def blend(paths):
    sources = [jd.Windows(jd.Corpus(path), LENGTH).shuffle(0) for path in paths]
    return jd.Mixture(sources, list(range(50, 50 + len(sources))))


# The peers.


def split_windows(windows):
    columns = {"tokens": windows[:, :-1], "targets": windows[:, 1:]}
    batch = {name: np.ascontiguousarray(values, np.int32) for name, values in columns.items()}
    return batch | {"mask": np.ones_like(batch["tokens"])}


def grain_batches(count, read):
    """Inputs are split from targets after batching, which is the faster way."""
    return (
        grain.MapDataset.range(count).shuffle(0).repeat().map(read).batch(ROWS).map(split_windows)
    )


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


def numpy_batches(arrays):
    """A hand-written loader, which copies random windows into two sets of arrays in turn."""
    views = [np.lib.stride_tricks.sliding_window_view(a, LENGTH + 1)[::LENGTH] for a in arrays]
    random = np.random.default_rng(0)
    for tokens, targets, mask in itertools.cycle(np.zeros((2, 3, ROWS, LENGTH), np.int32)):
        files, rows = random.integers(0, [[len(views)], [len(views[0])]], (2, ROWS)).tolist()
        for at, (file, row) in enumerate(zip(files, rows, strict=True)):
            window = views[file][row]
            tokens[at], targets[at] = window[:-1], window[1:]
        mask[:] = 1
        yield {"tokens": tokens, "targets": targets, "mask": mask}


def check_reader(read, paths, **options):
    """A comparison means nothing unless both sides read the same tokens."""
    ours = jd.Windows(jd.Corpus(paths, **options), LENGTH).take(range(4))
    assert_same(ours, split_windows(np.stack([read(index) for index in range(4)])))


# The cases, in the order of the table.

FIRST_BATCH = """
import sys, jaxlm_data as jd
rows = jd.Windows(jd.Corpus(sys.argv[1]), 2048).shuffle(0)
with iter(jd.Loader(jd.Batches(rows, 256))) as batches:
    next(batches)
"""
FIRST_BATCH_WITH_GRAIN = """
import sys, grain, h5py
data = h5py.File(sys.argv[1])["data"]
rows = grain.MapDataset.range((len(data) - 1) // 2048).shuffle(0)
rows.map(lambda i: data[i * 2048 : i * 2048 + 2049]).batch(256)[0]
"""


@case
def start_up(bench):
    values = bench.tokens(1 << 24)
    (path,) = bench.hdf5(values, 1)

    def run(script):
        empty = bench.new_folder()
        settings = {"JAXLM_DATA_CACHE": str(empty), "PYTHONPATH": str(Path(jd.__file__).parents[1])}
        command = [sys.executable, "-c", script, path]
        return seconds(subprocess.run, command, cwd=empty, env=os.environ | settings, check=True)

    ours, peer = bench.medians(
        lambda: run(FIRST_BATCH), lambda: run(FIRST_BATCH_WITH_GRAIN), rounds=3
    )
    yield Figure("From starting Python to the first batch", ours, "s", "grain with h5py", peer)

    files = bench.hdf5(values, bench.scaled(40))
    took = bench.median_seconds(lambda: jd.Batches(blend(files), ROWS)[10**12])
    yield Figure("Opening 40 sources, and reading step 10^12", took, "s")


@case
def windows(bench):
    files = bench.hdf5(bench.tokens(1 << 27, "i4"))
    np.empty(31 << 20, np.uint8)  # once this is freed, glibc keeps grain's batches' memory for it
    datasets = [h5py.File(path)["data"] for path in files]
    maps = [np.memmap(d.file.filename, "i4", "r", d.id.get_offset(), d.shape) for d in datasets]
    maps = [np.asarray(each) for each in maps]  # slicing np.memmap itself is slow
    readers = window_reader(datasets), window_reader(maps)
    for _, read in readers:
        check_reader(read, files)
    ours, one_thread, short, by_hand, by_h5py, by_maps = bench.medians(
        bench.loading(shuffled_windows(files)),
        bench.loading(shuffled_windows(files), prefetch=0),
        bench.loading(jd.Batches(shuffled_windows(files, 128), 4096), prefetch=0),
        lambda: bench.rate(numpy_batches(maps)),
        *(bench.loading_with_grain(*reader) for reader in readers),
    )
    yield Figure("int32 HDF5", ours, "M/s", "grain with h5py", by_h5py)
    yield Figure("The same", ours, "M/s", "grain over memory maps", by_maps)
    yield Figure("The same, on one thread", one_thread, "M/s", "hand-written NumPy", by_hand)
    yield Figure("The same, on one thread, in 4,096 rows of 128", short)


@case
def checksums(bench):
    """Our own folder beside the same tokens in files that h5py wrote, which have none."""
    corpus = jd.Corpus(bench.hdf5(bench.tokens(1 << 27)))
    checked, shard_size = bench.new_folder(), len(corpus) * 2e-6 / 15.9
    jd.write(corpus, checked, "hdf5", shard_size=shard_size)
    plain = corpus.files
    os.sync()
    for path in (*plain, *checked.glob("*.h5")) if sys.platform == "linux" else ():
        # The size of a writer's calls decides that of the cached pages, and so a tenth of the rate.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(1 << 20):
                pass
    sides = [
        bench.loading(jd.Batches(shuffled_windows(paths, length), BATCH // length), **options)
        for length, options in ((LENGTH, {}), (LENGTH, {"prefetch": 0}), (128, {"prefetch": 0}))
        for paths in (checked, plain)
    ]
    rates = bench.medians(*sides, rounds=9)
    names = "Our own uint16 HDF5", "The same, on one thread", "The same, in 4,096 rows of 128"
    for name, ours, unchecked in zip(names, rates[::2], rates[1::2], strict=True):
        yield Figure(name, ours, "M/s", "unchecked", unchecked)


@case
def many_files(bench):
    values = bench.tokens(1 << 27)
    few, many = bench.hdf5(values), bench.hdf5(values, bench.scaled(5000))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 128, limits[1]))
    try:
        from_few = bench.loading(shuffled_windows(few))
        first, again = (seconds(jd.Corpus, many[0].parent) for _ in range(2))
        ours, peer = bench.medians(bench.loading(shuffled_windows(many)), from_few)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield Figure("Opening 5,000 files", first, "s")
    yield Figure("The same, once cached", again, "s")
    yield Figure("Reading them, with 128 descriptors", ours, "M/s", "16 files", peer)


@case
def pod(bench):
    """A host's share of a batch is so small that the cost of each step outweighs the copying."""
    files = bench.hdf5(bench.tokens(1 << 25), bench.scaled(100))
    one, mixed = (
        jd.Batches(rows, 8192).shard(517, 1024) for rows in (shuffled_windows(files), blend(files))
    )
    directly, loaded, loaded_alone = bench.medians(
        lambda: bench.rate((mixed[step] for step in itertools.count(10**6)), 8 * LENGTH),
        bench.loading(mixed),
        bench.loading(one),
    )
    yield Figure("One of 1,024 hosts: 8 rows from 100 sources, by `batches[step]`", directly)
    yield Figure("The same, through `Loader`", loaded)
    yield Figure("The same, from one source", loaded_alone)


@case
def mixtures(bench):
    values = bench.tokens(1 << 27)
    few, many = (bench.hdf5(values, bench.scaled(count)) for count in (32, 1000))
    one, of_few, of_many = bench.medians(
        *map(bench.loading, (shuffled_windows(few), blend(few), blend(many)))
    )
    yield Figure("32 sources", of_few, "M/s", "one source", one)
    yield Figure("1,000 sources", of_many, "M/s", "one source", one)


@case
def stages(bench):
    rows = jd.Windows(jd.Corpus(bench.hdf5(bench.tokens(1 << 25))), LENGTH)
    random = np.random.default_rng(0)

    def mix(count, *, ramp):
        first, last = random.dirichlet(np.ones(count), 2)
        stages = {0: jd.Ramp(last, 10**12)} if ramp else None
        return jd.Mixture([rows.shuffle(i) for i in range(count)], first, stages_by_row=stages)

    count = bench.scaled(200)
    took = bench.median_seconds(lambda: jd.Batches(mix(count, ramp=True), ROWS, tokens="2T"))
    yield Figure("Building 200 sources with a ramp", took, "s")
    within, without = bench.medians(*(bench.loading(mix(20, ramp=on)) for on in (True, False)))
    yield Figure("20 sources during a ramp", within, "M/s", "without one", without)

    train, times = jd.Batches(mix(20, ramp=False), ROWS), []
    with iter(jd.Loader(train)) as batches:
        for weights in random.dirichlet(np.ones(20), bench.scaled(1000)):
            next(batches)
            times.append(1000 * seconds(batches.reweight, weights))
        state = batches.get_state()
    yield Figure("A `reweight` of them, after 900 others", statistics.median(times[-100:]), "ms")
    yield Figure("Replaying a state with 1,000 of those", seconds(train.replay, state), "s")


@case
def packing(bench):
    large = bench.sparse_corpus(document_lengths(bench.scaled(10**7)))
    jd.Packed(large, 100)  # which finds the documents' lengths
    took = max(seconds(jd.Packed, large, length) for length in (512, 8192, 131_072))
    yield Figure("Packing 10 million documents, at the slowest of three lengths", took, "s")

    corpus = bench.documents(1 << 23)
    rows = jd.Packed(corpus, LENGTH)
    pieces = [
        document[start : start + LENGTH + 1]
        for document in map(corpus.document, range(corpus.num_documents))
        for start in range(0, len(document) - 1, LENGTH)
    ]
    source = grain.MapDataset.source([{"tokens": p[:-1], "targets": p[1:]} for p in pieces])
    real_slots, grain_rows = sum(len(piece) - 1 for piece in pieces), []
    assert rows.take(range(len(rows)))["mask"].sum() == real_slots

    def pack_with_grain():
        packed = grain.experimental.BestFitPackIterDataset(
            source.to_iter_dataset(grain.ReadOptions(0, 0)),
            length_struct={"tokens": LENGTH, "targets": LENGTH},
            num_packing_bins=ROWS,
        )
        grain_rows.append(sum(len(batch["tokens"]) for batch in packed.batch(ROWS)))

    ours, peer = bench.medians(
        bench.loading(endless(rows)), lambda: real_slots / seconds(pack_with_grain) / 1e6, rounds=3
    )
    full, grain_full = (real_slots / (count * LENGTH) for count in (len(rows), grain_rows[0]))
    yield Figure("`Packed`, without its padding", ours * full, "M/s", "grain's best fit", peer)
    yield Figure("Its padding", 100 * (1 - full), "%", "grain's best fit", 100 * (1 - grain_full))


class OwnWindows(jd.SpanRows):
    """`Windows`, as a user would write it."""

    def __len__(self):
        return (len(self.corpus) - 1) // self.length

    def spans(self, indices, epochs):
        return jd.Spans(start=indices * self.length, stop=(indices + 1) * self.length + 1)


@case
def other_rows(bench):
    corpus = bench.documents(1 << 26)
    own, built_in = OwnWindows(corpus, LENGTH), jd.Windows(corpus, LENGTH)
    assert_same(own.take(range(4)), built_in.take(range(4)))
    corrupted = jd.SpanCorrupted(corpus, 512, sentinel_id=EOS + 100, eos_id=EOS, seed=0)
    documents = np.split(corpus[:], document_ends(len(corpus))[:-1])
    prefix = megatron(bench.folder / "run", [[document] for document in documents])
    train, _, _ = jd.from_megatron(str(prefix), LENGTH, samples=(bench.scaled(50_000), 1, 1))
    *on_one_thread, examples = bench.medians(
        *(bench.loading(endless(rows), prefetch=0) for rows in (own, built_in, corrupted)),
        bench.loading(train.repeat(), prefetch=0),
        bench.loading(endless(jd.Examples(corpus, 1024, long="truncate"))),
    )
    own, built_in, corrupted, train = on_one_thread
    yield Figure("A `SpanRows` of your own, on one thread", own, "M/s", "`Windows`", built_in)
    yield Figure("`SpanCorrupted`, in rows of 512, on one thread", corrupted)
    yield Figure("A Megatron run's own samples, on one thread", train)
    yield Figure("`Examples`, in rows of 1,024", examples)


@case
def documents(bench):
    values = bench.tokens(1 << 27)
    values[49::50] = EOS
    corpus = jd.Corpus(bench.hdf5(values), eos_id=EOS)
    count, random = corpus.num_documents, np.random.default_rng(0)
    views = corpus, corpus.select(random.random(count) < 0.5), corpus.shuffle(0)
    segmented = endless(jd.Windows(corpus, LENGTH, segments=True))
    quarter = {0: random.permutation(count)[: count // 4]}
    plain, selected, shuffled, excluding, not_excluding = bench.medians(
        *(bench.loading(endless(jd.Windows(view, LENGTH))) for view in views),
        *(bench.loading(jd.Batches(segmented, ROWS, exclude=each)) for each in (quarter, None)),
    )
    yield Figure("Half of the documents, of 50 tokens each", selected, "M/s", "all", plain)
    yield Figure("All of them, shuffled", shuffled, "M/s", "in order", plain)
    yield Figure("Excluding a quarter of them", excluding, "M/s", "none", not_excluding)
    took = bench.median_seconds(lambda: corpus.find(values[1000:1013]))
    yield Figure("Searching for a phrase", len(values) / took / 1e6)

    def split_by_content():
        fresh = jd.Corpus(corpus.files, eos_id=EOS, cache=bench.new_folder())
        fresh.document_bounds([0])  # which finds the documents
        return len(values) / seconds(fresh.split, 95, 5, by="content") / 1e6

    yield Figure("The first split by content", *bench.medians(split_by_content))

    large = bench.sparse_corpus(np.full(bench.scaled(10**7), 1000))
    kinds = jd.Windows(large, 4096, segments=True), jd.Packed(large, 4096)
    sources = {str(i): kinds[i % 2].shuffle(i) for i in range(100)}
    mix = jd.Mixture(sources, {name: 50 + int(name) for name in sources})
    train = jd.Batches(mix, 1024, steps=bench.scaled(10**12 // (1024 * 4096)))

    def locate(source):  # a new document each time
        return 1000 * seconds(train.locate, source, document=random.integers(large.num_documents))

    in_windows, in_packed = bench.medians(lambda: locate("98"), lambda: locate("99"))
    yield Figure("`locate` in 10^12 tokens from 100 sources, under `Windows`", in_windows, "ms")
    yield Figure("The same, under `Packed`", in_packed, "ms")


@case
def phases(bench):
    """Each run is halfway through its epoch, where the unread rest is in the most pieces."""
    corpus = bench.documents(1 << 27)
    for name, kind in (("windows", jd.Windows), ("packed rows", jd.Packed)):
        short, long = (endless(kind(corpus, length)) for length in (LENGTH, 4 * LENGTH))
        seen = jd.Batches(short, 1).seen(len(corpus) // LENGTH // 2)
        rest = jd.Batches(long, ROWS // 4, after=seen)
        in_rest = max(len(corpus) // BATCH // 2 - 1, 1)

        def rate(batches, first, steps=in_rest):
            run = functools.partial(jd.Loader, batches, start=first)
            return bench.rate(b for _ in itertools.count() for b in first_of(run(), steps))

        later, plain = bench.medians(
            functools.partial(rate, rest, seen.step),
            functools.partial(rate, jd.Batches(long, ROWS // 4), 0),
        )
        label = f"The unread rest, as {name} of four times the length"
        yield Figure(label, later, "M/s", "a first phase", plain)

    folder, sources = bench.new_folder(), {}
    for i in range(bench.scaled(100)):
        with open(folder / f"{i}.bin", "wb") as file:
            file.write(np.full(2, 1000 + i, "u2"))
            file.truncate(2 * bench.scaled(10**10))
        sources[f"s{i}"] = {"path": f"{i}.bin", "dtype": "uint16", "weight": 1}
    steps = len(sources) * bench.scaled(10**10) // (1024 * 4096)
    run = {"length": 4096, "batch_size": 1024, "steps": steps, "sources": sources}
    longer = {"extends": "run.yaml", "after": "seen", "length": 32768, "batch_size": 128}
    (folder / "run.yaml").write_text(json.dumps(run))
    (folder / "long.yaml").write_text(json.dumps(longer))
    state = jd.load_config(folder / "run.yaml").train.state(steps // 2)
    (folder / "state.json").write_text(json.dumps(state))
    command = "-m jaxlm_data seen run.yaml --state state.json --out seen".split()  # noqa: SIM905
    took, memory = in_new_process(folder, *command)
    yield Figure("`seen` for 10^12 tokens from 100 sources, in windows of 4,096", took, "s")
    yield Figure("Its peak memory", memory, "MB")
    yield Figure("Its file", (folder / "seen").stat().st_size / 1e6, "MB")
    first = "import jaxlm_data as jd; next(iter(jd.Loader(jd.load_config('{}.yaml').train)))"
    cold, warm, plain = (
        in_new_process(folder, "-c", first.format(name))[0] for name in ("long", "long", "run")
    )
    yield Figure("From starting Python to the next phase's first batch", cold, "s")
    yield Figure("The same, once cached", warm, "s", "a first phase", plain)


def first_of(loader, count):
    with iter(loader) as iterator:
        yield from itertools.islice(iterator, count)


def in_new_process(folder, *arguments):
    """Returns Python's seconds, and its peak memory in MB.

    A process inherits its parent's peak, so a small one stands between this one and that.
    """
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", between, sys.executable, *arguments]
    path = os.pathsep.join([str(Path(jd.__file__).parent.parent), *sys.path])
    began = time.perf_counter()
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": path})
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, int(output.split()[-1]) * unit / 1e6


@case
def gzip_hdf5(bench):
    tokens = bench.tokens(1 << 24, "i4").reshape(-1, LENGTH)
    stored = np.stack([tokens, np.ones_like(tokens), np.roll(tokens, -1, 1)], 1)
    files = bench.hdf5(stored, 4, chunks=(1, 3, LENGTH), compression="gzip")
    datasets, rows = [h5py.File(path)["data"] for path in files], jd.Samples(files)
    each = len(stored) // 4

    def read(indices):
        batch = np.stack([datasets[i // each][i % each] for i in indices.tolist()])
        return {"tokens": batch[:, 0], "mask": batch[:, 1], "targets": batch[:, 2]}

    order = np.random.default_rng(0).permutation(len(stored)).reshape(-1, ROWS)
    assert_same(rows.take(order[0]), read(order[0]))
    ours, peer = bench.medians(
        bench.loading(endless(rows), threads=2),
        lambda: bench.rate(read(indices) for indices in itertools.cycle(order)),
    )
    yield Figure("Ready-made rows in gzip HDF5", ours, "M/s", "h5py, row by row", peer)


@case
def array_record(bench):
    corpus = bench.documents(1 << 24)
    for name, compress in [("ArrayRecord", False), ("ArrayRecord with zstd", True)]:
        write = functools.partial(jd.write, corpus, compress=compress, shard_size=16)
        took = bench.median_seconds(lambda write=write: write(bench.new_folder()))
        yield Figure(f"Writing {name}", len(corpus) / took / 1e6)
        write(folder := bench.new_folder())
        count, read = record_reader(folder)
        check_reader(read, folder)
        ours, peer = bench.medians(
            bench.loading(shuffled_windows(folder)), bench.loading_with_grain(count, read), rounds=3
        )
        yield Figure(f"Reading {name}", ours, "M/s", "grain with protobuf", peer)


@case
def tables(bench):
    """The ids are int32, as these formats' users store them."""
    values = bench.tokens(1 << 24, "i4")
    parts = [np.split(part, document_ends(len(part))[:-1]) for part in np.split(values, 4)]

    def write(suffix, writer, **options):
        folder = bench.new_folder()
        return [
            writer(folder / f"{i}.{suffix}", **options, input_ids=p) for i, p in enumerate(parts)
        ]

    in_hdf5 = bench.loading(shuffled_windows(bench.hdf5(values, 4)), prefetch=0)
    for name, paths in {
        "Arrow": write("arrow", table_writers.arrow, rows=1000),
        "MDS": write("mds", table_writers.mds),
        "TFRecord": write("tfrecord", table_writers.tfrecord),
    }.items():
        assert np.array_equal(jd.Corpus(paths)[:], values)
        ours, peer = bench.medians(bench.loading(shuffled_windows(paths), prefetch=0), in_hdf5)
        yield Figure(f"{name}, on one thread", ours, "M/s", "HDF5", peer)

    for name, paths in {
        "Parquet": write("parquet", table_writers.parquet, rows=1000),
        "zstd MDS": write("mds.zstd", table_writers.mds),
        "gzip TFRecord": write("tfrecord.gz", table_writers.tfrecord),
    }.items():
        took = bench.median_seconds(lambda paths=paths: jd.Corpus(paths, cache=bench.new_folder()))
        yield Figure(f"{name}: the first opening", len(values) / took / 1e6)
        corpus = jd.Corpus(paths)
        assert np.array_equal(corpus[:], values)
        rows = jd.Windows(corpus, LENGTH).shuffle(0, block=4096).repeat()
        (rate,) = bench.medians(bench.loading(rows, prefetch=0), rounds=3)
        yield Figure(f"{name}: a block shuffle, once decoded, on one thread", rate)


@case
def remote(bench):
    # Without these, gcsfs may ask a metadata service who it is.
    os.environ.update(
        GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
    )
    import fsspec

    files = bench.hdf5(bench.tokens(1 << 27))
    bucket = files[0].parent
    with serve(bucket, delay=0.03 * bench.scale) as server:
        urls = [f"{server.url}/{path.name}" for path in files]
        with contextlib.ExitStack() as stack:  # h5py must let go of them while the server runs
            opened = [stack.enter_context(fsspec.open(url, cache_type="none")) for url in urls]
            count, read = window_reader([stack.enter_context(h5py.File(f))["data"] for f in opened])
            check_reader(read, urls)
            order = np.random.default_rng(0).permutation(count).tolist()
            ours, peer = bench.medians(
                bench.loading(shuffled_windows(urls)),
                lambda: bench.rate((read(i) for i in itertools.cycle(order)), LENGTH),
                rounds=2,
            )
    yield Figure("HTTP, at 30 ms for each request", ours, "M/s", "h5py over fsspec", peer)

    with serve(bench.folder, delay=0.05 * bench.scale, kind=Gcs) as server:
        options = {"token": "anon", "endpoint_url": server.url}
        rows = shuffled_windows(f"gs://{bucket.name}", storage_options=options)
        assert_same(rows.take(range(4)), shuffled_windows(files).take(range(4)))
        ours, peer = bench.medians(
            bench.loading(jd.Batches(rows, 8), period=2),
            bench.loading(jd.Batches(rows, 1), prefetch=0),
            rounds=2,
        )
    yield Figure("A mock of GCS at 50 ms, 8 rows a step", ours, "M/s", "one row at a time", peer)


@case
def prepare(bench):
    """The text is Python's own source. The two tokenizers come from the Hugging Face hub."""
    import huggingface_hub
    import tokenizers

    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = " ".join("".join(path.read_text(errors="replace") for path in paths).split())
    pages = [source[start : start + 3000].strip() for start in range(0, len(source), 3000)]
    texts = list(itertools.islice(itertools.cycle(pages), bench.scaled(100_000_000 // 3000)))
    starts = np.random.default_rng(0).integers(0, len(source) - 400, (bench.scaled(10_000), 6))
    turns = [("user", 130), ("assistant", 400)] * 3
    chats = [
        [
            {"role": role, "content": source[i : i + n]}
            for (role, n), i in zip(turns, row, strict=True)
        ]
        for row in starts.tolist()
    ]
    for name, lines in {
        "pages.txt": texts,
        "pages.jsonl": (json.dumps({"text": text}) for text in texts),
        "chats.jsonl": (json.dumps({"messages": chat}) for chat in chats),
    }.items():
        (bench.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def measure(name, tokenizer, **options):
        out = bench.new_folder()
        took = seconds(jd.prepare, bench.folder / name, out, tokenizer, **options)
        counts[name] = len(jd.Corpus(out))
        return counts[name] / took / 1e6

    def measure_bare():
        began, counts["bare"] = time.perf_counter(), len(texts)  # we add an EOS to each
        for start in range(0, len(texts), 1000):
            encoded = bare.encode_batch(texts[start : start + 1000], add_special_tokens=False)
            counts["bare"] += sum(map(len, encoded))
        return counts["bare"] / (time.perf_counter() - began) / 1e6

    counts, tokenizer = {}, jd.load_tokenizer(TEXT_TOKENIZER)
    path = huggingface_hub.hf_hub_download(TEXT_TOKENIZER, "tokenizer.json")
    bare = tokenizers.Tokenizer.from_file(path)
    bare = bare if tokenizers.__version__.startswith("0.") else bare.compile()
    plain, as_json, peer = bench.medians(
        lambda: measure("pages.txt", tokenizer, documents="line"),
        lambda: measure("pages.jsonl", tokenizer),
        measure_bare,
        rounds=3,
    )
    assert len(set(counts.values())) == 1, counts
    yield Figure("Tokenizing text", plain, "M/s", "a bare `encode_batch`", peer)
    yield Figure("The same, as JSON Lines", as_json, "M/s", "a bare `encode_batch`", peer)

    tokenizer = jd.load_tokenizer(CHAT_TOKENIZER)
    (rate,) = bench.medians(
        lambda: measure("chats.jsonl", tokenizer, task="chat", workers=2), rounds=2
    )
    yield Figure("Chats with their masks, on two workers", rate)


def draw_chart(figures, path):
    """Draws the figures of the case `windows`."""
    import matplotlib.figure

    rates = {figure.peer: figure.peer_value for figure in figures[:3]}
    rates |= {
        "jaxlm_data, one thread": figures[2].value,
        "jaxlm_data, two threads": figures[0].value,
    }
    names = sorted(rates, key=rates.get)
    chart = matplotlib.figure.Figure((7.5, 2.8), layout="constrained")
    axes = chart.subplots()
    colours = ["#1f6feb" if name.startswith("jaxlm") else "#9aa4af" for name in names]
    bars = axes.barh(names, [rates[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(xlabel=f"million tokens a second, in batches of {ROWS} x {LENGTH}")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, dpi=130)


def run_case(name, scale, chart):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAXLM_DATA_CACHE"] = f"{folder}/cache"
        figures = list(CASES[name](Bench(Path(folder), scale)))
    print(*(figure.format(name) for figure in figures), sep="\n", flush=True)
    if chart and name == "windows":
        draw_chart(figures, chart)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the cases, for a quick try")
    parser.add_argument("--chart", metavar="FILE", help="draws the case `windows` into this file")
    options = parser.parse_args()
    names = options.cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if options.chart and "windows" not in names:
        parser.error("--chart needs the case 'windows'")
    print(f"Measuring {Path(jd.__file__).parent}", file=sys.stderr)
    print(HEADER, flush=True)
    for name in names:
        process = multiprocessing.get_context("spawn").Process(
            target=run_case, args=(name, options.scale, options.chart)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The case {name} failed.")


if __name__ == "__main__":
    main()

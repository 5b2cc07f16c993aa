"""Cases about what decides the rows: stages, packing, other kinds, views and phases."""

import functools
import itertools
import json
import statistics

import grain
import numpy as np

import jaxlm_data as jd
from tests.helpers import assert_same, megatron

from .harness import (
    BATCH,
    EOS,
    LENGTH,
    ROWS,
    Figure,
    document_ends,
    document_lengths,
    endless,
    in_new_process,
    seconds,
)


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

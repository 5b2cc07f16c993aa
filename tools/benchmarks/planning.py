"""Packing, and Megatron's blend."""

import importlib.machinery
import importlib.util
import tempfile
import time
import tracemalloc

import grain
import numpy as np

import jaxlm_data as jd
from benchmarks.common import (
    case,
    hdf5,
    lengths,
    line,
    medians,
    ours,
    ratio,
    seconds,
    with_documents,
)
from jaxlm_data.order.blend import Greedy


def sparse_corpus(path, count):
    """Documents of a datatrove file whose tokens take no disk, since planning never reads them."""
    ends = np.cumsum(lengths(count)).astype("<u8")
    ends.tofile(f"{path}.index")
    with open(path, "wb") as file:
        file.truncate(2 * int(ends[-1]))
    corpus = jd.Corpus(path)
    assert corpus.num_documents == count
    return corpus


@case
def packing_plan(scratch):
    small, large = (sparse_corpus(scratch / f"{n}.ds", n) for n in (10**6, 10**7))
    jd.Packed(small, 100)
    times = [
        [seconds(lambda c=c, n=n: jd.Packed(c, n)) for c in (small, large)]
        for n in (512, 8192, 131_072)
    ]
    tracemalloc.start()
    jd.Packed(large, 2048)
    each = tracemalloc.get_traced_memory()[1] / 10**7
    tracemalloc.stop()
    worst, growth = max(b for _, b in times), max(b / a for a, b in times)
    result = f"{worst:.1f} s, {each:.0f} bytes each"
    line(
        "Packing 10 million documents, worst length",
        result,
        "1 million",
        f"{growth:.0f} times the time",
    )


@case
def packing(scratch):
    corpus = jd.Corpus(hdf5(scratch / "data", with_documents(1 << 23)), eos_id=50256)
    rows, docs = jd.Packed(corpus, 2048), map(corpus.document, range(corpus.num_documents))
    pieces = [doc[i : i + 2049] for doc in docs for i in range(0, len(doc) - 1, 2048)]
    source = grain.MapDataset.source([{"tokens": p[:-1], "targets": p[1:]} for p in pieces])
    for name in ("FirstFit", "BestFit"):
        packer = getattr(grain.experimental, f"{name}PackIterDataset")
        counts = []

        def by_grain(packer=packer, counts=counts):
            examples = source.to_iter_dataset(grain.ReadOptions(0, 0))
            packed = packer(
                examples, length_struct={"tokens": 2048, "targets": 2048}, num_packing_bins=256
            )
            began = time.perf_counter()
            counts.append(sum(len(batch["tokens"]) for batch in packed.batch(256)))
            return rows.stats.real_slots / (time.perf_counter() - began)

        mine, peer = medians(ours(rows.shuffle(0)), by_grain, rounds=3)
        ratio("Packed rows", mine * (1 - rows.stats.padding), f"grain's {name}", peer)
        padding = 1 - rows.stats.real_slots / (counts[0] * 2048)
        line("Their padding", f"{rows.stats.padding:.2%}", f"grain's {name}: {padding:.2%}")


def megatron_helpers():
    """Loads megatron-core's C++ alone, which needs no PyTorch."""
    package = importlib.util.find_spec("megatron")
    folders = [
        f"{path}/core/datasets" for path in (package.submodule_search_locations if package else ())
    ]
    spec = importlib.machinery.PathFinder.find_spec("helpers_cpp", folders)
    if spec:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


@case
def greedy(scratch):
    if not (helpers := megatron_helpers()):
        return line("Megatron's order", "", "megatron-core is not installed")
    for count, size in [(3, 30_000_000), (32, 10_000_000), (1000, 500_000)]:
        weights = np.random.default_rng(0).dirichlet(np.ones(count))

        def by_us(weights=weights, size=size):
            Greedy(weights, size, None, tempfile.mkdtemp(dir=scratch))

        def by_cpp(weights=weights, size=size):
            tables = np.zeros(size, np.int16), np.zeros(size, np.int64)
            helpers.build_blending_indices(*tables, weights, len(weights), size, False)

        mine, peer = (
            t / size * 1e9
            for t in medians(lambda: seconds(by_us), lambda: seconds(by_cpp), rounds=3)
        )
        line(
            f"Megatron's order, {count:,} sources",
            f"{mine:.0f} ns a row",
            f"its C++: {peer:.0f} ns",
            f"{mine / peer:.1f} times the time",
        )

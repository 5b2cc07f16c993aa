"""What each process runs in `test_hosts.py`."""

import os
import tempfile

import jax
import launch
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlm_data as jd

launch.join()
devices, hosts, me = np.array(jax.devices()), jax.process_count(), jax.process_index()
corpus = jd.Corpus.from_documents([np.arange(2001)])
mix = jd.Mixture([jd.Windows(corpus, 8).shuffle(0), jd.Windows(corpus, 8)], [2, 1])
by_rows = NamedSharding(Mesh(devices, ("data",)), P("data"))
square, across = (
    Mesh(d, ("data", "model")) for d in (devices.reshape(-1, 2), devices.reshape(-1, 2).T)
)
cases = [
    (by_rows, {}),
    (by_rows, {"size": {0: 8, 1: 16}, "length": {0: 4, 2: 8}}),
    (NamedSharding(Mesh(devices[::-1], ("data",)), P("data")), {}),
    (NamedSharding(Mesh(np.r_[devices[::2], devices[1::2]], ("data",)), P("data")), {}),
    (NamedSharding(square, P("data")), {}),
    (NamedSharding(across, P("data")), {}),
    (NamedSharding(across, P("data", "model")), {}),
    (NamedSharding(across, P(("data", "model"))), {}),
    (NamedSharding(square, P(None, "model")), {}),
    (NamedSharding(square, P()), {}),
    (NamedSharding(square, P(None, "data", "model")), {"microbatches": 2}),
    (NamedSharding(square, P("model", "data")), {"microbatches": 2}),
]
for sharding, options in cases:
    options, seen = {"size": 16, "steps": 3} | options, []
    watched = mix.map(lambda rows, seen=seen: seen.append(len(rows["tokens"])) or rows)
    loader = jd.Loader(jd.Batches(watched, **options), sharding, prefetch=0)
    for step, batch in enumerate(loader):
        for name, expected in jd.Batches(mix, **options)[step].items():
            assert batch[name].shape == expected.shape
            for shard in batch[name].addressable_shards:
                np.testing.assert_array_equal(shard.data, expected[shard.index])
        assert batch["tokens"].sharding == sharding
    held = np.zeros(batch["source"].shape, bool)
    for shard in batch["source"].addressable_shards:
        held[shard.index] = True
    assert seen[-1] == held.sum(), "a process reads only the rows that it holds"

total = jax.jit(lambda batch: (batch["targets"] * batch["mask"]).sum())
for tokens in (4, 301):  # fewer rows than hosts; a last batch that is not full
    valid = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(tokens)]), 8, overlap=2), 8)
    assert sum(int(total(b)) for b in jd.Loader(valid, by_rows)) == sum(range(tokens))

with iter(jd.Loader(jd.Batches(mix, 8), by_rows)) as batches:
    next(batches)
    multihost_utils.assert_equal(np.frombuffer(repr(batches.get_state()).encode(), np.uint8))

# With `pad`, any size will do, and the real rows stay where they were.
for sharding, options in [
    (by_rows, {"size": {0: 3, 1: 9}, "length": {0: 4, 2: 8}}),
    (NamedSharding(across, P("data", "model")), {"size": 5}),
    (NamedSharding(square, P("model", "data")), {"size": 6, "microbatches": 2}),
]:
    plain = jd.Batches(mix, steps=3, **options)
    with iter(jd.Loader(plain, sharding, pad=True)) as batches:
        for step, batch in enumerate(batches):
            real = tuple(map(slice, plain[step]["source"].shape))
            gathered = multihost_utils.process_allgather(batch, tiled=True)
            for name, expected in plain[step].items():
                np.testing.assert_array_equal(gathered[name][real], expected)
            assert gathered["mask"].sum() == plain[step]["mask"].sum()
            assert batches.get_state() == plain.state(step + 1)

# The first host has no device in these, and reads nothing.
for owners in (devices[2:], devices[-1:]) if hosts > 1 else ():
    sharding, plain = (
        NamedSharding(Mesh(owners, ("data",)), P("data")),
        jd.Batches(mix, 6, length=4),
    )
    with iter(jd.Loader(plain, sharding)) as batches:
        for step in range(3):
            for name, column in next(batches).items():
                expected = batches.batches[step][name]
                assert (column.shape, column.dtype) == (expected.shape, expected.dtype)
                assert len(column.addressable_shards) == len(sharding.addressable_devices)
                for shard in column.addressable_shards:
                    np.testing.assert_array_equal(shard.data, expected[shard.index])
            batches.reweight([1, step])
        assert (batches.metrics()["rows"] > 0) == bool(sharding.addressable_devices)

# All hosts cut a step to one bucket, also where they hold only its short rows, or none.
uneven = jd.Examples(jd.Corpus.from_documents([range(2 + n % 15) for n in range(43)]), 16)
cut = jd.Batches(uneven.shuffle(0, group=8), 8, epochs=2, buckets=[4, 8, 12])
last_only = NamedSharding(Mesh(devices[-1:], ("data",)), P("data"))
for sharding in (by_rows, NamedSharding(across, P("data", "model")), last_only):
    for step, batch in enumerate(jd.Loader(cut, sharding)):
        assert batch["tokens"].shape == cut[step]["tokens"].shape
        for shard in batch["tokens"].addressable_shards:
            np.testing.assert_array_equal(shard.data, cut[step]["tokens"][shard.index])
labelled = jd.tokenize([{"text": "a", "n": 10 * n} for n in range(8)], "bytes", keep="n")
index = next(iter(jd.Loader(jd.Batches(jd.Examples(labelled, 2), 8), by_rows)))["index"]
if hosts > 1:
    with pytest.raises(ValueError, match="process_allgather.*addressable_shards"):
        labelled.metadata_of(index)
for part in (multihost_utils.process_allgather(index, tiled=True), index.addressable_data(0)):
    np.testing.assert_array_equal(labelled.metadata_of(part)["n"], 10 * part)
with pytest.raises(ValueError, match="length 5.*multiple of 2"):
    jd.Loader(jd.Batches(uneven, 8, buckets=[5]), NamedSharding(square, P("data", "model")))
if hosts > 1:
    with pytest.raises(jd.DataError, match="buckets of Loader"):
        jd.Loader(jd.Batches(uneven, 8, buckets=[4 + me]), by_rows)

with pytest.raises(ValueError, match="does not divide"):  # only `pad` turns padding on
    iter(jd.Loader(jd.Batches(mix, 8), by_rows)).batches.shard(2, 3)

whole, micro = jd.Batches(mix, 8), jd.Batches(mix, 24, microbatches=3)
both = NamedSharding(square, P("data", "model"))
for words, refused, (batches, sharding) in [
    (
        f"multiple of {2 * hosts}, such as 8 or.*pad=True",
        (jd.Batches(mix, 9), by_rows),
        (whole, by_rows),
    ),
    ("length 7.*multiple of 2", (jd.Batches(jd.Windows(corpus, 7), 8), both), (whole, both)),
    (r"use P\(None, 'data'\)", (micro, by_rows), (micro, by_rows.update(spec=P(None, "data")))),
]:
    with pytest.raises(ValueError, match=words):
        jd.Loader(*refused)
    for shard in next(iter(jd.Loader(batches, sharding, prefetch=0)))["tokens"].addressable_shards:
        np.testing.assert_array_equal(shard.data, batches[0]["tokens"][shard.index])

explicit = jax.make_mesh((hosts, 2), ("data", "seq"), (jax.sharding.AxisType.Explicit,) * 2)
segmented = jd.Batches(jd.Windows(corpus, 8, segments=True, overlap=3), 8)
expected = jd.causal_mask(segmented[0]["segment_ids"])
for prefetch in (0, 2):
    with jax.transfer_guard("disallow"):
        loader = jd.Loader(segmented, NamedSharding(explicit, P("data", "seq")), prefetch=prefetch)
        ids = next(iter(loader))["segment_ids"]
with jax.set_mesh(explicit):
    masks = [jd.causal_mask(ids), jax.jit(jd.causal_mask)(ids)]
for mask in [*masks, jax.jit(jd.causal_mask)(ids), jd.causal_mask(ids)]:
    for shard in mask.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])

odd = me == hosts - 1
for cause, half_synced, seed, start in [
    ("data of source 'web'", odd, 0, 0),
    ("seed", 0, odd, 0),
    ("start", 0, 0, odd),
]:
    web = jd.Windows(corpus.subset("0-0.5" if half_synced else "0-1"), 8).shuffle(int(seed))
    if hosts > 1:
        with (
            jax.transfer_guard("disallow"),
            pytest.raises(jd.DataError, match=f"{cause}.*host {hosts - 1}"),
        ):
            jd.Loader(
                jd.Batches(jd.Mixture({"web": web}, {"web": 1}), 8), by_rows, start=int(start)
            )

# Each host may have its own copy of a corpus, in any shards, but not with another token in it.
tokens = np.arange(200_000)
with tempfile.TemporaryDirectory() as folder:
    jd.write(jd.Corpus.from_documents([tokens]), folder, "hdf5", shard_size=0.3 / (1 + me))
    jd.Loader(jd.Batches(jd.Windows(jd.Corpus(folder), 8), 8), by_rows)
tokens[2000] += odd
edited = jd.Batches(jd.Windows(jd.Corpus.from_documents([tokens]), 8), 8)
if hosts > 1:
    with pytest.raises(jd.DataError, match="other content in its tokens"):
        jd.Loader(edited, by_rows)
os.write(1, b"passed\n")

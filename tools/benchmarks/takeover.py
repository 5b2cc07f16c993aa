"""A Megatron run, beside megatron-core: building its indexes, and reading its samples."""

import itertools
import shutil
import struct
import types
import warnings

import numpy as np

import jaxlm_data as jd
from benchmarks.common import case, lengths, line, medians, ours, rate, ratio, seconds, tokens

NAME = "Megatron's indexes"


def sparse_prefix(prefix, count):
    """Writes a whole index, and a .bin that takes no room: no token is read."""
    sizes = lengths(count)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        for table in (sizes.astype("<i4"), 2 * (sizes.cumsum() - sizes), np.arange(count + 1)):
            table.tofile(index)
    with open(f"{prefix}.bin", "wb") as data:
        data.truncate(2 * int(sizes.sum()))
    return int(sizes.sum())


def megatrons_builder():
    try:
        with warnings.catch_warnings(action="ignore"):
            from megatron.core.datasets import blended_megatron_dataset_builder, gpt_dataset
    except ImportError:
        return None

    def build(prefix, samples, folder):
        config = gpt_dataset.GPTDatasetConfig(
            random_seed=1234,
            sequence_length=2048,
            blend=([prefix], None),
            split="969,30,1",
            path_to_cache=str(folder),
            tokenizer=types.SimpleNamespace(vocab_size=50257, eod=50256, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        builder = blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder
        return builder(gpt_dataset.GPTDataset, samples, lambda: True, config).build()

    return build


def our_builder(prefix, samples, folder):
    return jd.from_megatron(prefix, 2048, samples=samples, cache=folder)


@case
def megatron_indexes(scratch):
    if not (their_builder := megatrons_builder()):
        return line(NAME, "", "megatron-core with PyTorch is not installed")
    for count, epochs in [(1_000_000, 0.9), (10_000_000, 0.9), (2_000_000, 4.5)]:
        prefix = str(scratch / str(count))
        samples = [int(sparse_prefix(prefix, count) * epochs / 2048), 1000, 100]

        def timed(build, prefix=prefix, samples=samples):
            shutil.rmtree(scratch / "indexes", ignore_errors=True)
            return seconds(lambda: build(prefix, samples, scratch / "indexes"))

        mine, peer = medians(lambda: timed(our_builder), lambda: timed(their_builder), rounds=3)
        line(
            f"{NAME}, {count:,} sequences, {epochs} epochs",
            f"{mine:.2f} s",
            f"megatron-core: {peer:.2f} s",
            f"{mine / peer:.1f} times the time",
        )


@case
def megatron_samples(scratch):
    """Both sides give the same samples in the same order, on one thread."""
    if not (their_builder := megatrons_builder()):
        return line("Megatron's samples", "", "megatron-core with PyTorch is not installed")
    from torch.utils.data import DataLoader

    prefix, samples = str(scratch / "data"), [50_000, 100, 100]
    tokens(sparse_prefix(prefix, 130_000)).tofile(f"{prefix}.bin")
    rows = our_builder(prefix, samples, scratch / "ours")[0]
    theirs = their_builder(prefix, samples, scratch / "theirs")[0]
    assert np.array_equal(rows[7]["tokens"], theirs[7]["tokens"])

    def by_megatron():
        epochs = itertools.repeat(DataLoader(theirs, batch_size=256, drop_last=True))
        return rate(itertools.chain.from_iterable(epochs), 256 * 2048)

    mine, peer = medians(ours(rows, prefetch=0), by_megatron)
    ratio("Megatron's samples, on one thread", mine, "megatron-core's GPTDataset", peer)

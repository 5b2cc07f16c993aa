"""Seeded damage for each parser of ours. `make sanitize` runs many more rounds."""

import contextlib
import os
import struct
import types
from pathlib import Path

import _jaxlm_data_core
import numpy as np
import pytest
from google.protobuf.message import DecodeError

import jaxlm_data as jd
from jaxlm_data import core
from jaxlm_data.formats.base import Blocks
from jaxlm_data.formats.records import array_record as riegeli
from jaxlm_data.formats.records import example as wire
from jaxlm_data.formats.records import framing
from tests.helpers import array_record, example, megatron, parsed
from tests.table_writers import frame

ROUNDS = int(os.environ.get("JAXLM_DATA_FUZZ_ROUNDS", 2000))
EXTREMES = [0, 1, -1, 2, 63, 64, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]


def test_the_sanitized_core_is_the_one_in_use():
    is_sanitized = b"__asan_init" in Path(_jaxlm_data_core.__file__).read_bytes()
    assert is_sanitized == ("libasan" in os.environ.get("LD_PRELOAD", ""))


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(data) + 1))
        match rng.integers(4):
            case 0:
                data[at : at + 1] = rng.bytes(1)
            case 1:
                data[at : at + 8] = struct.pack("<q", rng.choice(EXTREMES))
            case 2:
                del data[at : at + int(rng.integers(1, 99))]
            case 3:
                data[at:at] = b"\xff" * int(rng.integers(1, 12))
    return bytes(data)


def test_an_example_is_read_as_protobuf_reads_it_or_refused():
    rng, accepted = np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        values = rng.integers(0, 2 ** rng.integers(1, 32), rng.integers(200))
        record = damaged(rng, example(text=values, url=b"abc"))
        core.sign_examples(record, np.array([len(record)]), np.empty(1, np.int64))
        with contextlib.suppress(wire.BadExample):
            for feature in (wire.features(record) or {}).values():
                wire.contents_of(feature)
        with contextlib.suppress(wire.BadExample):
            ours, _ = wire.decode(record, np.array([len(record)]), "text", len(record))
            with contextlib.suppress(DecodeError):  # which may lie in a feature that we do not read
                assert ours.tolist() == list(parsed(record))
                accepted += 1
    assert accepted > ROUNDS // 50


@pytest.mark.parametrize("compression", ["uncompressed", "zstd:1"])
def test_a_chunk_gives_its_record_or_is_refused(tmp_path, compression):
    rng = np.random.default_rng(0)
    records = [rng.bytes(n) for n in [*range(1, 70), 70_000]]
    path = array_record(tmp_path / "a", records, f"group_size:1,{compression}")
    data, bounds = path.read_bytes(), riegeli.chunk_bounds(str(path), len(records))

    def record_in(chunk, i):
        record, (end,) = riegeli.records_in(
            Blocks(chunk, np.array([len(chunk)]), bounds[i : i + 1], None)
        )
        return bytes(record[:end])

    for i in rng.integers(len(records), size=ROUNDS):
        chunk = data[bounds[i] : bounds[i + 1]]
        assert record_in(chunk, i) == records[i]
        with contextlib.suppress(ValueError):
            assert record_in(damaged(rng, chunk), i) == records[i]
        found = np.full(99, 64)
        count = core.chunk_bounds(damaged(rng, data[:4000]), 0, found)
        assert (np.diff(found[: count + 1]) > 0).all()


def test_a_damaged_index_or_header_is_a_data_error(tmp_path):
    rng, tokens = np.random.default_rng(0), np.arange(6, dtype="u2")
    megatron(tmp_path / "m", [[[1, 2], [3]], [[4, 5, 6]]])
    np.save(tmp_path / "n.npy", tokens)
    tokens.tofile(tmp_path / "d.ds")
    np.array([2, 6]).tofile(tmp_path / "d.ds.index")
    (tmp_path / "c.bin").write_bytes(struct.pack("<3i", 20240520, 1, 6).ljust(1036, b"\0"))
    for name, side in {"m.bin": "m.idx", "d.ds": "d.ds.index", "n.npy": 0, "c.bin": 0}.items():
        target = tmp_path / (side or name)
        whole = target.read_bytes()
        for _ in range(ROUNDS // 20):
            target.write_bytes(damaged(rng, whole[:128]) + whole[128:])
            with contextlib.suppress(jd.DataError):
                corpus = jd.Corpus(tmp_path / name, eos_id=0)
                documents = map(corpus.document, range(corpus.num_documents))
                assert sum(map(len, documents)) == len(corpus[:]) <= 6


def test_tfrecords_checksum_is_the_crc_32c_of_a_plain_loop():
    data, crc = np.random.default_rng(0).bytes(999), 0xFFFFFFFF
    for size, byte in enumerate(data):
        plain = crc ^ 0xFFFFFFFF
        masked = ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF
        assert core.record_checksum(data[:size]) == masked
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78


def test_damaged_frames_give_only_true_records():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        records = [rng.bytes(int(size)) for size in rng.integers(1, 40, 4)]
        data = np.frombuffer(damaged(rng, b"".join(map(frame, records))), np.uint8).copy()
        try:
            joined, ends = framing.unwrap(data.data)
        except wire.BadExample:
            refused += 1
        else:
            assert {part.tobytes() for part in np.split(joined, ends)[:-1]} <= set(records)
    assert refused > ROUNDS // 2


def test_any_range_of_a_tfrecord_file_is_what_its_scan_parsed(tmp_path):
    """The damaged records have true checksums, so that they reach the parser."""
    rng, records, expected = np.random.default_rng(0), [example(text=[1])] * 4, [[1]] * 4
    for _ in range(ROUNDS):
        values = rng.integers(0, 2 ** rng.integers(1, 32), rng.integers(600))
        record = damaged(rng, example(text=values, url=b"abc"))
        with contextlib.suppress(wire.BadExample):
            ids, _ = wire.decode(record, np.array([len(record)]), "text", len(record))
            if ids.min(initial=0) >= 0:
                expected.append(ids)
                records.append(record)
    (tmp_path / "a.tfrecord").write_bytes(b"".join(map(frame, records)))
    corpus, ids = jd.Corpus(tmp_path), np.concatenate(expected)
    assert np.array_equal(corpus[:], ids)
    for start, size in rng.integers(0, (len(ids), 999), (ROUNDS, 2)).tolist():
        assert np.array_equal(corpus[start : start + size], ids[start : start + size])


def spoiled(rng, value):
    """Changes one number somewhere in nested arguments, or the size of an array."""
    if isinstance(value, tuple) and value:
        at = rng.integers(len(value))
        return (*value[:at], spoiled(rng, value[at]), *value[at + 1 :])
    if isinstance(value, int):
        return int(rng.choice(EXTREMES))
    if isinstance(value, np.ndarray) and value.size:
        value = value.copy()
        value.flat[rng.integers(value.size)] = np.array(rng.choice(EXTREMES)).astype(value.dtype)
        return value if rng.integers(4) else value[:-1].copy()
    return value


def calls(path):
    def ints(*values):
        return np.array(values, np.int64)

    def gather(stream, layout, batches, *spans):
        handle, out = (
            core.open_stream(*stream, -(2**31)),
            [np.empty(16, np.int32) for _ in range(6)],
        )
        rows, edges, awaited = batches
        plan = core.plan((((handle, handle, handle, *layout), *spans),), rows)
        return core.gather(out * 2, plan, edges, awaited)

    def blank(stream, layout, spans, *holes):
        handle, out = core.open_stream(*stream, 0), [np.empty(16, np.int32) for _ in range(6)]
        return core.blank(out, ((handle, handle, handle, *layout), *spans), *holes)

    def scatter(*arrays):
        return core.scatter([np.empty(8, np.int32)], [bytes(16)], "<u2", 0, *arrays)

    def encode(*arguments):
        return core.encode_examples([b"a"], *arguments)

    def open_file(path, checksums=None):
        facts = path.stat()
        times = facts.st_mtime_ns, facts.st_ctime_ns
        return core.open_file(bytes(path), facts.st_size, *times, 0, checksums)

    def fetch_checked(place, *ranges):
        return core.fetch((open_file(path, (open_file(sums), *place)),), *ranges, awaited)

    np.arange(40, dtype="u2").tofile(path)
    awaited = np.zeros(len(bytes(path)) + 2, np.uint8)
    batches = 2, ints(0, 1, 2), awaited
    sums = path.with_suffix(".sums")
    sums.write_bytes(core.crc32c(path.read_bytes(), 7).to_bytes(4, "little"))
    yield fetch_checked, ((0, 80, 7), ints(2), ints(8), ints(0), np.empty(8, np.uint8))
    file, checked = open_file(path), open_file(path, (open_file(sums), 0, 80, 7))
    ranges, blocks = ints(0, 2, 10, 20, 30, 0), ints(0, 0, 40, 0, 20, 40, 40, 0, 40, 0, 0, 0)
    layout = ints(0, 5, 9, 30), np.int32([7]), np.int32([8]), 8, 0, 1, 0, 1
    spans = np.arange(6), ints(1, 0), ints(2, 1), ints(0, 8, 20), ints(3, 12, 27), ints(0, 1, 2)
    for source, memory in ((file, b""), (checked, b""), (None, bytes(80)), (None, b"")):
        yield (
            gather,
            ((0, ranges, blocks, ((source, "<u2", 0, b""),), memory), layout, batches, *spans),
        )
    framed = path.with_suffix(".tfrecord")
    half = framed.write_bytes(frame(example(a=range(100, 120))) * 2) // 2
    file_of_frames = open_file(framed)
    records = ints(0, 0, half, 0, 20, half, half, 0, 40, 0, 0, 0)
    yield (
        gather,
        ((0, ranges, records, ((file_of_frames, "<i4", 1, b"a"),), b""), layout, batches, *spans),
    )
    yield (
        blank,
        (
            (0, ranges, blocks, ((None, "<u2", 0, b""),), b""),
            layout,
            spans,
            ints(1, 9),
            ints(2, 22),
        ),
    )
    values, sums = np.arange(300), np.empty(12, np.uint8)
    core.sum_blocks(values, 0, sums)
    checks = values, sums, np.zeros(1, np.uint8), lambda block: None
    yield core.check_rows, (checks, (8, 16, 8, 150), ints(0, -1, 70, 150))

    def lazy(values):
        sums = np.empty(4, np.uint8)
        core.sum_blocks(values, 0, sums)
        checks = values, sums, np.zeros(1, np.uint8), lambda block: None
        return types.SimpleNamespace(for_core=(values, checks))

    def gather_lazily(ranges, blocks, memory, bounds, spans):
        stream = 0, lazy(ranges), lazy(blocks), ((None, "<u2", 0, b""),), lazy(memory)
        return gather(stream, (lazy(bounds), *layout[1:]), batches, *spans)

    yield gather_lazily, (ranges, blocks, values[:10], layout[0], spans)
    yield scatter, (ints(0, 0, 0, 0, 0, 8, 2, 4, 0, 1), ints(0), ints(2))
    yield core.fetch, ((file,), ints(2), ints(8), ints(0), np.empty(8, np.uint8), awaited)
    yield encode, (np.int32([1, -2, 3]), ints(1, 3), np.empty(200, np.uint8), ints(0, 0, 0))
    frames = np.frombuffer(frame(b"abc") * 2, np.uint8)
    yield core.unwrap_records, (frames, np.empty(len(frames), np.uint8), ints(0, 0))
    yield core.permute, (ints(0, 4), ints(0, 1), 5, 1, 1, 1, ints(0, 0))
    yield core.permute_blocks, (ints(0, 9), ints(0, 1), 10, 1, 1, 3, 2, 1, ints(0, 0))
    yield core.swap_places, (ints(5, 6), ints(0), ints(1))
    yield core.sum_pieces, (np.arange(9, dtype=np.uint8), ints(2, 2, 9), ints(0, 0, 0))
    yield core.pick_slots, (np.array([1, 0, 1, 1], bool), ints(5, 6), ints(1, 2), ints(0, 0, 0))
    yield core.even_locate, (ints(0, 1, 2**62, 0), 2, 2, ints(7), ints(0), ints(0))
    yield core.even_counts, (ints(0, 1, 2**62, 0), 2, 2, 7, ints(0, 0, 0))
    yield (
        lambda *arrays: core.greedy_locate(np.ones(2) / 2, arrays[0], 4, *arrays[1:]),
        (ints(9, 9), ints(0, 0, 2, 2), ints(1, 6), ints(0, 0), ints(0, 0)),
    )
    yield (
        lambda sizes, *rest: core.pack_bins(sizes, 5, *rest),
        (np.int32([3, 0, 2]), 2, *(np.empty(n, np.int32) for n in (4, 2, 3))),
    )


def test_bad_indices_and_sizes_are_refused_and_never_crash(tmp_path):
    rng = np.random.default_rng(0)
    for function, arguments in calls(tmp_path / "a"):
        function(*arguments)
        refused = 0
        for _ in range(ROUNDS):
            try:
                function(*spoiled(rng, spoiled(rng, arguments)))
            except (ValueError, TypeError):
                refused += 1
        assert 0 < refused < ROUNDS, function

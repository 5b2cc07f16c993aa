"""Reads that are checked against the checksums of our own files.

A shard has a CRC-32C for each block of 1 KiB, so that a read of one row can be checked at little
more than its own cost. The core does that for rows in local files (core/checked.c), and
`read_checked` for everything else. A file that is only ever read whole needs just its SHA-256.
"""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator, Sequence

from jaxlm_data import core
from jaxlm_data.errors import DataError
from jaxlm_data.io.files import File, System, truncation_error

BLOCK = core.CHECKED_BLOCK
MEND = "Restore it, or delete it and run the command that wrote its folder again."
# Bytes of a remote row's read that are worth a second request, for its checksums.
LEAST_CHECKED = contextvars.ContextVar("least_checked", default=1 << 19)


@contextlib.contextmanager
def checking_every_read() -> Iterator[None]:
    token = LEAST_CHECKED.set(0)
    try:
        yield
    finally:
        LEAST_CHECKED.reset(token)


class Mismatch(Exception):
    """In request `number`, the block that begins at byte `offset` of the file fails."""

    def __init__(self, number: int, offset: int) -> None:
        self.number, self.offset = number, offset


def read_checked(
    system: System, requests: Sequence[tuple[File, int, int]], least: int = 0
) -> Sequence[memoryview]:
    """As `system.read_many`, but raises `Mismatch` for damage to a file that has checksums.

    Args:
        least: Reads of fewer bytes than this are not checked.
    """
    wide, of_sums, seeds = list(requests), [], {}
    for number, (file, offset, size) in enumerate(requests):
        if (sums := file.checksums) and size >= least:
            if offset + size > sums.size:
                raise truncation_error(file.path)
            first, stop = offset // BLOCK, -(-(offset + size) // BLOCK)
            wide[number] = file, first * BLOCK, min(stop * BLOCK, sums.size) - first * BLOCK
            of_sums.append((sums.home or file, sums.offset + 4 * first, 4 * (stop - first)))
            seeds[number] = sums.seed
    replies = system.read_many([*wide, *of_sums])
    for (number, seed), stored in zip(seeds.items(), replies[len(wide) :], strict=True):
        if (block := core.find_damage(replies[number], seed, stored)) >= 0:
            raise Mismatch(number, wide[number][1] + block * BLOCK)
    return [
        memoryview(reply)[offset - start :][:size]
        for (_, offset, size), (_, start, _), reply in zip(requests, wide, replies, strict=False)
    ]


def mismatch_error(file: File, what: str) -> DataError:
    """`what` says which of the file's values failed, as in "its tokens 0 to 511"."""
    home = file.checksums and file.checksums.home
    where, remedy = "", MEND
    if home:
        where = f" in {home.path}"
        remedy = "Restore both, or delete them and run the command that wrote their folder again."
    if not file.system.local:
        remedy += " Then open it again."
    if file.system.has_local_bytes and not file.system.local:
        remedy += " If the store's own copy is sound, empty cache_storage instead."
    return DataError(
        f"{file.path} is damaged or was replaced: {what} do not match their checksums{where}. "
        f"{remedy}{file.last_resort}"
    )


def checked_chunks(file: File, sha256: str | None, size: int = 1 << 22) -> Iterator[bytes]:
    """Yields a whole file, and then raises if it does not have the hash that its manifest gives."""
    total = hashlib.sha256()
    for chunk in file.chunks(size):
        if sha256:
            total.update(chunk)
        yield chunk
    if sha256 and total.hexdigest() != sha256:
        raise _unlike_manifest(file, MEND)


def check_whole(file: File, sha256: str, remedy: str = MEND) -> None:
    """As `checked_chunks`, for a caller that does not want the bytes."""
    if file.digest() != sha256:
        raise _unlike_manifest(file, remedy)


def _unlike_manifest(file: File, remedy: str) -> DataError:
    return DataError(f"{file.path} is damaged: it fails the manifest's checksum. {remedy}")

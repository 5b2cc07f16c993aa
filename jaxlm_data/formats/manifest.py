"""`manifest.json`, which marks a folder of ours as finished and lists what it must hold.

A folder that has lost a shard looks like a smaller corpus, so the manifest is written last, and the
folder is held to it. Other tools use the same name, and theirs are passed over.

Since version 2 it is also the folder's index: each HDF5 file's entry has its layout (see
hdf5/layout.py). A wrong offset there would give wrong tokens, so it has a checksum of its own.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm_data import core
from jaxlm_data.errors import DataError, adding_remedy
from jaxlm_data.formats import foreign, metadata
from jaxlm_data.formats.base import Shard, check_version
from jaxlm_data.io.checksums import MEND, checked_chunks
from jaxlm_data.io.files import File, System, file_at, require_file
from jaxlm_data.io.text import picking_apart, try_json

NAME, MARK, VERSION = "manifest.json", "jaxlm_data.manifest", 2
JOB = ".job"  # a hidden folder with the job's description, and a receipt for each finished shard
# The flag belongs to that command, and not to whoever opens the folder, so `spell` does not serve.
_REMEDY = (
    "Restore it; or delete it and run the command that wrote it again, with --overwrite if "
    f"{JOB} has gone or is an older release's."
)
_REMEDY_OF_OLD = (
    f"Restore it, and the {NAME} beside it, whose version cannot show its own damage; or run the "
    "command that wrote them again, with --overwrite."
)
SHARD = re.compile(r".*/shard-\d{5,}-of-\d{5,}\.(h5|array_record|jsonl|tsv)")  # as we name them
CONTENT_STRIDE = 1 << 21  # tokens between the CRCs in a shard's "content_so_far"
CROSSING = "crossing_documents"  # the start and the stop of each that lies in several shards
_LARGEST = 1 << 30  # bytes, enough for about a million shards
_COUNTS = ("tokens", "documents", "rows", "skipped_bad", "skipped_empty")
_CRCS = {
    "content": re.compile("[0-9a-f]{8}"),
    "content_so_far": re.compile("[0-9a-f]{8}( [0-9a-f]{8})*"),
}
_FILE_NAME = re.compile(r"[^/\0]*[^/\0.]")

Manifest = dict[str, Any]


def read(system: System, folder: str, expected: bool = False) -> Manifest | None:
    """Returns the folder's manifest, or None if it has none of ours.

    Args:
        expected: The folder seems to be ours, so a garbled file is taken for our manifest.
    """
    path = f"{folder}/{NAME}"
    file = file_at(system, path)
    if file is None or file.size > _LARGEST:
        return None
    data = file.head(file.size)
    if MARK.encode() not in data:
        foreign.refuse_stand_in(path, data)
        if expected and is_garbled(data):
            raise damage_error(folder, "it is not recognizable")
        return None
    with picking_apart(path, _REMEDY):
        manifest = json.loads(data)
        check_version(path, _field(manifest, "version", int), VERSION)
        _check(manifest)
        if (manifest["version"] != 1 or "checksum" in manifest) and sealed(manifest) != manifest:
            raise ValueError("it fails its own checksum, so it was damaged or edited")
    return manifest


def is_garbled(data: bytes) -> bool:
    """Whether a file may have lost our mark to damage. Other tools' are JSON or JSON Lines."""
    content = try_json(data, default=...)
    if content is ...:
        return not isinstance(try_json(data.partition(b"\n")[0]), dict)
    return isinstance(content, dict) and {"assets", "shards"} <= content.keys()


def sealed(manifest: Manifest) -> Manifest:
    """Adds the manifest's own checksum. Its blanks and the order of its keys do not count."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"), check_circular=False)
    return {**content, "checksum": hashlib.sha256(text.encode()).hexdigest()}


def damage_error(folder: str, fault: str) -> DataError:
    return DataError(f"{folder}/{NAME} is damaged ({fault}). {_REMEDY}")


def _field(record: object, key: str, *kinds: type) -> Any:
    value = record.get(key) if isinstance(record, dict) else None
    if type(value) not in kinds or (type(value) is int and value < 0):
        raise ValueError(f"{key!r} is missing" if value is None else f"{key!r} is {value!r:.40}")
    return value


def _check(manifest: Manifest) -> None:
    """Raises `ValueError` unless all that we take from a manifest is there, and adds up."""
    _field(manifest, "files", str)
    shards, listed = _field(manifest, "shards", list), list(_field(manifest, "assets", list))
    if not shards or not all(_field(shard, "files", list) for shard in shards):
        raise ValueError("it has no shards, or a shard without files")
    listed += [file for shard in shards for file in shard["files"]]
    names = set()
    for file in listed:
        name = _field(file, "name", str)
        if name in names or not _FILE_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is listed twice, or is not a file in the folder")
        names.add(name)
        _field(file, "bytes", int)
        _field(file, "sha256", str)
    _field(manifest, "rows" if "rows" in shards[0] else "tokens", int)
    for key in _COUNTS:
        if key in manifest or key in shards[0]:
            total = sum(_field(shard, key, int) for shard in shards)
            if total != _field(manifest, key, int):
                raise ValueError(f"it has {manifest[key]} {key}, but its shards have {total}")
    for shard, key in itertools.product(shards, _CRCS):
        for name in _field(shard, key, dict) if key in shard else ():
            if not _CRCS[key].fullmatch(_field(shard[key], name, str)):
                raise ValueError(f"a shard's {key} is {shard[key]!r:.60}")
    if "metadata" in manifest:
        if not all(isinstance(name, str) for name in _field(manifest, "metadata", list)):
            raise ValueError("its metadata are not names")
        if not all(f"{shard['files'][0]['name']}{metadata.SUFFIX}" in names for shard in shards):
            raise ValueError("a shard has no metadata file")
    if "tokenizer" in manifest:
        tokenizer = _field(manifest, "tokenizer", dict)
        _field(tokenizer, "kind", str)
        _field(tokenizer, "vocab_size", int, type(None))
        if not all(isinstance(name, str) for name in _field(tokenizer, "files", list)):
            raise ValueError("the tokenizer's files are not names")


def check_counts(folder: str, manifest: Manifest, shards: Mapping[str, Shard]) -> None:
    """Raises unless the folder's shards, which are among `shards`, hold what it says."""
    unit = "rows" if "rows" in manifest else "tokens"
    for listed in manifest["shards"]:
        name = listed["files"][0]["name"]
        if shard := shards.get(f"{folder}/{name}"):
            count = next(iter(shard.arrays.values())).shape[0]
            if count != listed[unit]:
                raise damage_error(
                    folder, f"it gives {name} {listed[unit]} {unit}, but that has {count}"
                )


def read_asset(system: System, folder: str, name: str) -> bytes:
    """Reads a small file that a manifest lists beside its shards, such as a tokenizer's."""
    file = require_file(system, f"{folder}/{name}", "The manifest lists it. Restore it.")
    manifest = read(system, folder)
    listed = entries(manifest, assets=True) if manifest and manifest["version"] > 1 else {}
    return b"".join(checked_chunks(file, listed.get(name, {}).get("sha256")))


def read_finished(system: System, folder: str) -> Manifest | None:
    """As `read`, but raises for a folder of ours that a job has not finished."""
    manifest = read(system, folder)
    if manifest is None and system.stamp(f"{folder}/{JOB}/job.json"):
        raise unfinished_error(folder)
    return manifest


def check_shard(system: System, folder: str, shard: Mapping[str, Any]) -> File:
    """Returns a shard's data file, if each of its files is there and passes `check_file`."""
    files = []
    try:
        for listed in shard["files"]:
            remedy = f"{NAME} lists it. {remedy_for(listed, is_missing=True)}"
            files.append(require_file(system, f"{folder}/{listed['name']}", remedy))
            check_file(files[-1], listed)
    except DataError:
        with adding_remedy(steps_without(shard)):
            raise
    return files[0]


def steps_without(shard: Mapping[str, Any]) -> str:
    """Says how a run goes on without a shard. There is no way for one of ready-made rows."""
    if "tokens" not in shard:
        return ""
    return (
        " To go on without the shard, move it out of the folder if it is still there; run "
        "`jaxlm-data seen run.yaml --state STATE.json --out PATH` with the config as it ran; then "
        f"add `after: PATH`, and `lost: [{shard['files'][0]['name']}]` to each source that reads "
        "it, with any names that are there already. See docs/guides/resume.md."
    )


def check_file(file: File, listed: Mapping[str, Any]) -> None:
    """Raises unless a file is as its entry says, as far as that shows without reading it."""
    if file.size != listed["bytes"]:
        file.head(1)  # raises if its store has compressed it, which S3's listing does not show
        state = "truncated" if file.size < listed["bytes"] else "changed"
        sizes = f"{file.size} bytes, not {listed['bytes']}"
        raise DataError(f"{file.path} is {state}: {sizes}. {remedy_for(listed)}")
    for kind, checksum in file.system.checksums(file.path).items():
        if checksum != listed.get(kind, checksum):
            raise DataError(
                f"{file.path} is damaged or was replaced: its store lists the {kind} {checksum}, "
                f"but {NAME} has {listed[kind]}. Upload the folder again."
            )


def locates_all(listed: Mapping[str, Any]) -> bool:
    """Whether a file's entry says where all its values lie, so that opening it takes no read."""
    datasets = listed["layout"]["datasets"].values() if "layout" in listed else [{}]
    return all("offset" in facts for facts in datasets)


def remedy_for(listed: Mapping[str, Any], is_missing: bool = False) -> str:
    """Takes a file's entry. One without a CRC is of version 1, which a job cannot mend."""
    if "crc32c" not in listed:
        return _REMEDY_OF_OLD
    return "Restore it, or run the command that wrote the folder again." if is_missing else MEND


def shards_by_name(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Returns each shard's entry, by the name of its data file."""
    return {shard["files"][0]["name"]: shard for shard in manifest["shards"]}


def entries(manifest: Manifest, assets: bool = False) -> dict[str, dict[str, Any]]:
    """Returns what it says of every shard's files, and perhaps of the others, by name."""
    listed = [file for shard in manifest["shards"] for file in shard["files"]]
    return {file["name"]: file for file in listed + (manifest["assets"] if assets else [])}


def unfinished_error(folder: str) -> DataError:
    return DataError(
        f"{folder} is unfinished: it has no valid {NAME}. Run the command that wrote it again, "
        f"which keeps the finished shards; or with --overwrite, if {JOB} has gone or is an older "
        "release's. To read a part on purpose, list its files."
    )


def entry(path: Path) -> dict[str, Any]:
    """Describes a file that has just been written. Its CRC-32C is what Google's store lists."""
    total, crc = hashlib.sha256(), 0
    with open(path, "rb") as file:
        while data := file.read(1 << 18):
            total.update(data)
            crc = core.crc32c(data, crc)
    size = path.stat().st_size
    return {"name": path.name, "bytes": size, "sha256": total.hexdigest(), "crc32c": f"{crc:08x}"}

"""`manifest.json`, which marks a folder of ours as finished and lists what it must hold."""

import hashlib
import json
from pathlib import Path
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.formats.base import check_version
from jaxlm_data.io.files import System, existing, file_at

NAME, MARK, VERSION = "manifest.json", "jaxlm_data.manifest", 1
JOB = ".job"  # a hidden folder with the job's description, and a receipt for each finished shard
_LARGEST = 1 << 28

Manifest = dict[str, Any]


def read(system: System, folder: str) -> Manifest | None:
    """Returns the folder's manifest, or None if it has none of ours."""
    path = f"{folder}/{NAME}"
    file = file_at(system, path)
    if file is None or file.size > _LARGEST:
        return None
    data = file.head(file.size)
    if MARK.encode() not in data:
        return None
    try:
        manifest = json.loads(data)
        check_version(path, manifest["version"], VERSION)
        files(manifest, assets=True)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(
            f"{path} is damaged ({error}). Delete it, and run the command that wrote it again."
        ) from error
    return manifest


def read_whole(system: System, folder: str) -> Manifest | None:
    """As `read`, but raises unless a folder of ours is finished and has all its shards."""
    manifest = read(system, folder)
    if manifest is None:
        if system.stamp(f"{folder}/{JOB}/job.json"):
            raise unfinished(folder)
        return None
    remedy = "Restore it, or run the command that wrote the folder again."
    for name, (size, _) in files(manifest).items():
        file = existing(system, f"{folder}/{name}", f"{NAME} lists it. {remedy}")
        if file.size != size:
            state = "truncated" if file.size < size else "changed"
            raise DataError(f"{file.path} is {state}: {file.size} bytes, not {size}. {remedy}")
    return manifest


def files(manifest: Manifest, assets: bool = False) -> dict[str, tuple[int, str]]:
    """Returns the size and checksum of every shard's files, and perhaps the others, by name."""
    listed = [file for shard in manifest["shards"] for file in shard["files"]]
    listed += manifest["assets"] if assets else []
    return {file["name"]: (file["bytes"], file["sha256"]) for file in listed}


def unfinished(folder: str) -> DataError:
    return DataError(
        f"{folder} is unfinished: it has no valid {NAME}. Run the command that wrote it again, "
        "which keeps the finished shards. To read a part on purpose, list its files."
    )


def entry(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"name": path.name, "bytes": path.stat().st_size, "sha256": checksum}

"""`manifest.json`, which marks a folder of ours as finished and lists what it must hold."""

import hashlib
import json
from pathlib import Path
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.storage.files import File, System, atomic
from jaxlm_data.storage.shard import check_version

NAME, MARK, VERSION = "manifest.json", "jaxlm_data.manifest", 1
JOB = ".job"  # a hidden folder with the job's description, and a receipt for each finished shard
_LARGEST = 1 << 28


def read(system: System, folder: str) -> dict[str, Any] | None:
    """Returns the folder's manifest, or None if it has none of ours."""
    path = f"{folder}/{NAME}"
    stamp = system.stamp(path)
    if stamp is None or stamp[0] > _LARGEST:
        return None
    data = File(system, path, stamp).head(stamp[0])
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


def files(manifest: dict[str, Any], assets: bool = False) -> dict[str, tuple[int, str]]:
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


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")

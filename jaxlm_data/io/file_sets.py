"""Refuses files that a folder or a glob finds together, but that are not one set of data.

A wildcard also finds the held-out split, the shards of an earlier run and the archive that a file
was unpacked from, and training on them raises no error later. Only names are looked at. Each path
is judged by itself, so the way to join such files on purpose is to give several paths.
"""

import fnmatch
import glob
import itertools
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from jaxlm_data.checks import how_to_ignore, is_ignored_file
from jaxlm_data.errors import DataError
from jaxlm_data.io.files import System

COMPRESSED = re.compile(r"\.(gz|zstd?|xz|bz2|lz4|zlib|zip)$")
TFDS_SHARD = re.compile(r"(.*)-(\w+)\.(?:tfrecord|array_record|parquet)-\d+-of-\d+")

_HASH = r"[0-9a-f]{16}"  # of a shard's content, in the names that the Hub gives
_OF_N = re.compile(rf"(.*\D)(\d+)(-of-|_of_)(\d+)([-_]{_HASH})?(\D*|\.[^/]*)")
_SPLIT = re.compile(
    r"(?i)(?<![a-z])(train(?:ing)?|val|valid|validation|dev|eval|test|h[eo]ld[-_]?out)"
    r"(?:set|data)?(?![a-z])"
)
_ONLY_HELD_OUT = re.compile(
    r"(?i)(val|valid|validation|eval|test|h[eo]ld[-_]?out)([-_.]\d.*|\..*)?"
)
_HELD_OUT_SUFFIX = re.compile(r"(?i)[-_.](val|valid|validation|h[eo]ld[-_]?out)(?=\.[^/]*$)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_METADATA = re.compile(
    r"(?i:readme)([-_.].*)?|(LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG)([-_.].*)?|\..*"
    r"|dataset_(infos?|dict)\.json|(data_params\w*|croissant)\.json|md(-\d+)?\.yml"
    r"|_(SUCCESS|metadata|common_metadata|(started|committed)_\d+)|(MD5|SHA\d+)SUMS(\.txt)?"
    r"|.*\.(md5|sha1|sha256|crc|lock)|Thumbs\.db"
)
# Among other JSON files, these may be records that happen to have such a name.
_USUAL_JSON = re.compile(r"(manifest|meta|metadata|index|info|state|stats|config|features)\.json")
_STORES = {"shard_ledger.json": "a Levanter cache"}
_STORES |= dict.fromkeys(["zarr.json", ".zarray", ".zgroup"], "a Zarr store")
_MOST_NAMES, _MOST_GAPS = 8, 100_000  # that an error lists; and that are looked for


class ShardName(NamedTuple):
    """The parts of a name such as train-00003-of-00008.parquet or train_3_of_8.bin."""

    before: str
    number: str
    separator: str
    total: str
    hash: str | None
    after: str

    @classmethod
    def of(cls, path: str) -> "ShardName | None":
        parts = ("-of-" in path or "_of_" in path) and _OF_N.fullmatch(path)
        return cls(*parts.groups()) if parts else None

    def sibling(self, number: int) -> str:
        """Returns the path of another shard of the set, with a wildcard for its hash."""
        hash = f"{self.hash[0]}*" if self.hash else ""
        digits = f"{number:0{len(self.number)}}"
        return f"{self.before}{digits}{self.separator}{self.total}{hash}{self.after}"


def without_metadata(paths: Sequence[str]) -> list[str]:
    """Leaves out the well-known files that describe data, such as a README."""
    rest = [path for path in paths if not _METADATA.fullmatch(path.rpartition("/")[2])]
    usual = {path for path in rest if _USUAL_JSON.fullmatch(path.rpartition("/")[2])}
    others = [path for path in rest if path not in usual]
    return others if others and not any(path.endswith(".json") for path in others) else rest


def check_together(
    system: System, where: str, paths: Sequence[str], ignore: Sequence[str], ignored: Set[str]
) -> None:
    """Raises unless the files of one folder or glob are one whole set of data.

    Args:
        ignored: The files that were found too, but that `ignore` names.
    """
    _check_library_splits(system, where, paths)
    _check_held_out(where, paths)
    _check_copies(where, paths)
    shards = {path: name for path in paths if (name := ShardName.of(path))}
    _check_one_set(where, paths, shards)
    _check_gaps(where, shards, ignore, ignored)


def refuse_other_stores(paths: Sequence[str]) -> None:
    """Names a store that we do not read, whose JSON files would otherwise pass for its data."""
    for path in sorted(paths, key=lambda path: path.count("/")):
        folder, _, name = path.rpartition("/")
        if name in _STORES:
            raise DataError(
                f"{folder} is {_STORES[name]}, which is not read. Load its ids with its own "
                "library, and pass them to Corpus.from_documents."
            )


def how_to_pass_over(unwanted: Iterable[str], wanted: Sequence[str]) -> str:
    """Spells an `ignore=` that names some files, briefly, and none of the others."""
    unwanted = sorted(unwanted)
    start = _shared_folder([*unwanted, *wanted])
    names = [path[start:] for path in unwanted]
    if any(is_ignored_file(path, names[:_MOST_NAMES]) for path in wanted):  # deeper namesakes
        names = [path.lstrip("/") for path in unwanted]
    if len(names) > 2:
        for varying in (
            rf"{_HASH}|\d+(?=-of-|_of_)",
            rf"{_HASH}|\d+(?=.*\.)",
            r"[^/]+(?=\.[^/]*$)",
        ):
            patterns = sorted({re.sub(varying, "*", glob.escape(name)) for name in names})
            if len(patterns) <= _MOST_NAMES and not any(
                is_ignored_file(path, patterns) for path in wanted
            ):
                return how_to_ignore(*patterns)
    return how_to_ignore(*names[:_MOST_NAMES])


def _shared_folder(paths: Sequence[str]) -> int:
    """Returns the length of the folder that all paths begin with."""
    return posixpath.commonprefix(list(paths)).rfind("/") + 1


def _check_library_splits(system: System, where: str, paths: Sequence[str]) -> None:
    """TFDS and Hugging Face's `DatasetDict` mark their splits, which may have any names."""
    tfds: dict[str, set[tuple[str, str]]] = {}
    saved: dict[str, set[str]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if shard := TFDS_SHARD.fullmatch(name):
            tfds.setdefault(shard[1], set()).add((folder, name[: name.rindex(".")]))
        elif name.endswith(".arrow"):
            saved.setdefault(posixpath.dirname(folder), set()).add(folder)
    for splits in tfds.values():
        if len(splits) > 1 and system.stamp(f"{min(splits)[0]}/dataset_info.json"):
            folder, stem = max(splits, key=lambda split: (split[1].endswith("-train"), split))
            raise DataError(
                f"{where} holds {len(splits)} splits or versions of a TFDS data set. Choose one "
                f"with a glob, such as '{folder}/{stem}.*'."
            )
    for parent, folders in saved.items():
        if len(folders) > 1 and system.stamp(f"{parent}/dataset_dict.json"):
            names = sorted(map(posixpath.basename, folders))
            raise DataError(
                f"{where} holds the splits {names}. Give the folder of one, such as "
                f"{parent}/{'train' if 'train' in names else names[0]}."
            )


def _check_held_out(where: str, paths: Sequence[str]) -> None:
    """Raises if the names show both training data and validation or test data."""
    start = _shared_folder(paths)
    splits = {path: _split_of(path[start:]) for path in paths}
    held_out = [path for path, split in splits.items() if split not in (None, "train")]
    training = [path for path, split in splits.items() if split == "train"]
    if not training:  # files without a split's name are for training if others have only that
        held_out = [
            path
            for path in held_out
            if _ONLY_HELD_OUT.fullmatch(path[start:].partition("/")[0])
            or splits.get(_HELD_OUT_SUFFIX.sub("", path), "") is None  # wiki_val beside wiki
        ]
        training = [path for path, split in splits.items() if split is None]
    if training and held_out:
        rest = sorted(set(paths) - set(held_out))
        raise DataError(
            f"{where} holds both training files and held-out files, such as {min(training)} and "
            f"{min(held_out)}. To read only those for training, "
            f"{how_to_pass_over(held_out, rest)}. Separate globs are joined as they are given."
        )


def _split_of(path: str) -> str | None:
    """Returns the split that a path names, if any.

    The outermost folder or file with such a word decides, by its last: train_mix_val.bin is "val".
    """
    names = _CAMEL_CASE.sub("_", path).split("/")
    words = next(filter(None, map(_SPLIT.findall, names)), None)
    return words[-1].lower().removesuffix("ing") if words else None


def _check_copies(where: str, paths: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for path in sorted(paths):
        first.setdefault(COMPRESSED.sub("", path), path)
    if copies := set(paths) - set(first.values()):
        copy = min(copies)
        raise DataError(
            f"{where} holds both {first[COMPRESSED.sub('', copy)]} and its compressed copy {copy}. "
            f"To read the data once, {how_to_pass_over(copies, list(first.values()))}."
        )


def _check_one_set(where: str, paths: Sequence[str], shards: Mapping[str, ShardName]) -> None:
    """Raises for two sets of the same shards.

    Writing a split again with another count of shards, or other hashes, replaces no file.
    """
    sets: dict[tuple[str, str], dict[str, ShardName]] = {}
    for path, name in shards.items():
        sets.setdefault((name.before, COMPRESSED.sub("", name.after)), {})[path] = name
    for names in sets.values():
        by_number: dict[int, str] = {}
        first, first_name = min(names.items())
        for path, name in sorted(names.items()):
            twin = by_number.setdefault(int(name.number), path)
            if int(name.total) != int(first_name.total):
                stale = [p for p, each in names.items() if each.total == first_name.total]
            elif twin != path:
                first, stale = twin, [twin]
            else:
                continue
            remedy = how_to_pass_over(stale, sorted(set(paths) - set(stale)))
            raise DataError(
                f"{where} holds two sets of the same shards, such as {first} and {path}. Pass over "
                f"the stale set: if that is the first, {remedy}."
            )


def _check_gaps(
    where: str, shards: Mapping[str, ShardName], ignore: Sequence[str], ignored: Set[str]
) -> None:
    """Raises if a set such as 3-of-8 lacks a shard that the glob would have matched.

    Sets may count from 0 or from 1.
    """
    sets: dict[tuple[str, str, str], dict[int, ShardName]] = {}
    for name in shards.values():
        key = name.before, name.total, COMPRESSED.sub("", name.after)
        sets.setdefault(key, {})[int(name.number)] = name
    wanted = "*" if all(path.startswith(where) for path in shards) else where.replace("**/", "*")
    passed_over = {
        name.sibling(int(name.number)) for name in filter(None, map(ShardName.of, ignored))
    }
    for names in sets.values():
        name = names[min(names)]
        first = int(int(name.total) in names)
        gaps = (n for n in range(first, first + int(name.total)) if n not in names)
        missing = [
            path
            for path in map(name.sibling, itertools.islice(gaps, _MOST_GAPS))
            if fnmatch.fnmatchcase(path, wanted) or fnmatch.fnmatchcase(path, f"{wanted}/*")
            if path not in passed_over and not is_ignored_file(path, ignore)
        ]
        if missing:
            raise DataError(
                f"{', '.join(missing[:20])}: missing from a set of {int(name.total)}. Restore the "
                f"set. To read only a part, {how_to_pass_over(missing, list(shards))}."
            )

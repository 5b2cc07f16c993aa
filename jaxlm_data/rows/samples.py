"""`Samples`: rows that are stored ready-made.

Each stored column is read as if it were a corpus of its own, in which a row is one span. So these
rows take the same single pass through the core as any others. `corpus/stored_rows.py` works out
which array holds which column.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np

from jaxlm_data import cache as caching
from jaxlm_data.arrays import Batch, Ints
from jaxlm_data.cache import Folder
from jaxlm_data.checks import Ignore, ignored_names
from jaxlm_data.corpus import content, labels
from jaxlm_data.corpus.corpus import Corpus, corpus_of_array, corpus_of_tokens
from jaxlm_data.corpus.fingerprint import sample_starts
from jaxlm_data.corpus.gather import Place
from jaxlm_data.corpus.layout import Layout, Spans
from jaxlm_data.corpus.stored_rows import ColumnNames, Field, RowColumns, StoredRows
from jaxlm_data.errors import DataError
from jaxlm_data.formats.hdf5 import cerebras
from jaxlm_data.io.finding import Paths, StorageOptions
from jaxlm_data.lazy import cached_property
from jaxlm_data.order.ranges import Ranges
from jaxlm_data.reprs import call_text
from jaxlm_data.rows.base import Settings
from jaxlm_data.rows.columns import Column, Columns, assign_sides, is_encoder, sides_in
from jaxlm_data.rows.span_rows import Reach, SpanRows

_SAMPLED = 32  # rows that a fingerprint reads; part of the state format


class Samples(SpanRows):
    """Rows that are stored already cut, padded and masked, by Cerebras's tools, mead or `write`, or
    in any HDF5, .npy or JSON Lines files.

    The files are read in place. An array of shape [rows, length] holds tokens. One of [rows, 3,
    length] or [rows, 5, length] is read in Cerebras's layout: tokens, mask and targets, and then
    `attention_span` and `positions`. Arrays beside the tokens that are no column of a row, such as
    `attention_mask` and `labels`, are honoured or refused.

    >>> manifest = jd.write(jd.Windows(jd.Corpus.from_documents([range(9)]), 4), "rows")
    >>> jd.Samples("rows")[1]["targets"].tolist()
    [5, 6, 7, 8]

    Args:
        paths: A file, folder, glob or URL, or a list of these.
        columns: Names the columns of any other layout. A list names the entries along the second
            axis of the dataset `data`, with None to skip one. A dict maps each name to such an
            entry's index, to another dataset, or to (dataset, index). In JSON Lines it maps to a
            key. Beside `input_ids.npy`, which is `data`, "labels" means `labels.npy`.
        inverted_mask: Whether 1 in the stored mask means "ignore". By default, what
            `data_params.json` says.
        ignore: Names of columns or files to pass over, and neither honour nor refuse.
        cache: The cache folder or URL; by default the user's cache.
        storage_options: Passed to fsspec for URLs.

    Raises:
        TypeError: `paths` holds something other than paths.
        ValueError: `columns` is malformed, or `inverted_mask` is set for rows without a mask.
        DataError: A file is missing or damaged, holds a corpus and not rows, does not fit
            `columns`, or has an array beside its tokens that is not understood.
        ImportError: The format or the URL needs an extra that is not installed.
    """

    stores_padding = True

    def __init__(
        self,
        paths: Paths,
        *,
        columns: ColumnNames | None = None,
        inverted_mask: bool | None = None,
        ignore: Ignore = None,
        cache: Folder = None,
        storage_options: StorageOptions = None,
    ) -> None:
        ignored, folder = ignored_names(ignore), caching.absolute(cache)
        self._stored = stored = StoredRows(paths, columns, ignored, folder, storage_options)
        self._arrays = {name: corpus_of_array(stored.store, name) for name in stored.store.columns}
        self._main = stored.fields.get("tokens") or next(iter(stored.fields.values()))
        first = stored.store.shards[0].path
        if inverted_mask and "mask" not in stored.fields:
            raise ValueError(f"inverted_mask needs a stored mask, but {first} gives none.")
        self._inverted = stored.is_mask_inverted() if inverted_mask is None else bool(inverted_mask)
        if inverted_mask is None and self._inverted and stored.lacks_segment_ids:
            self._check_inverted_once()
        self.honoured = self._derived.honoured

    @cached_property
    def _derived(self) -> RowColumns:
        return RowColumns(self._stored, self._inverted)

    @cached_property
    def _fields(self) -> dict[str, Field]:
        """Where each column that is read lies: in a stored array, or else in a derived one."""
        fields = {name: field for name, field in self._stored.fields.items() if field.size}
        like_tokens = Field("", self._main.size, 0, self._main.shape)
        if self._derived.shifts:
            fields["targets"] = self._main  # which `_finish_rows` shifts
        return fields | dict.fromkeys(self._derived.values, like_tokens)

    @cached_property
    def layouts(self) -> list[Layout]:
        layouts, derived = [], self._derived.values
        for name, field in self._fields.items():
            corpus = (
                corpus_of_tokens(derived[name]) if name in derived else self._arrays[field.array]
            )
            has_full_mask = self._stored.has_full_mask and not derived
            names = {"tokens": name} | ({"mask": "mask"} if has_full_mask else {})
            layouts.append(Layout(corpus, field.size, names))
        return layouts

    def _are_alike(self, *names: str) -> bool:
        fields = self._fields
        return fields.keys() >= set(names) and len({fields[name].shape for name in names}) == 1

    def _check_inverted_once(self) -> None:
        sampled = self._stored.read(
            self._stored.fields["mask"], np.arange(min(len(self), _SAMPLED))
        )
        if len(self) and sampled.all():
            raise DataError(
                f"{self._stored.store.shards[-1].path} is said to have an inverted mask, but it is "
                "all ones, as when Cerebras's VSL writer inverts twice. Preprocess again without "
                "inverted_mask."
            )

    def __len__(self) -> int:
        return self._stored.length

    def __repr__(self) -> str:
        shards = self._stored.store.shards
        settings = {"files": len(shards), "rows": len(self), "columns": list(self._stored.fields)}
        return call_text(Samples, repr(shards[0].path), **settings, inverted_mask=self._inverted)

    @property
    def corpora(self) -> list[Corpus]:
        return [self._arrays[self._main.array]]

    @cached_property
    def _filled_columns(self) -> Columns:
        fields = self._stored.fields | self._fields
        columns = {name: Column(field.shape) for name, field in fields.items()}
        if self._stored.has_full_mask:
            columns["mask"] = columns["tokens"]
        if self._stored.lacks_segment_ids:
            columns["segment_ids"] = columns["tokens"]
        return assign_sides(columns, {})

    def spans(self, indices: Ints, epochs: Ints) -> list[Spans]:
        starts = [indices * field.stride + field.offset for field in self._fields.values()]
        return [Spans(at, at + side.length) for at, side in zip(starts, self.layouts, strict=True)]

    def _finish_rows(self, batch: Batch, places: Ints) -> None:
        if self._derived.shifts:
            batch["targets"][places] = np.pad(batch["targets"][places, 1:], [(0, 0), (0, 1)])
        if self._inverted and not self._derived.values:
            batch["mask"][places] = batch["mask"][places] == 0
        if self._stored.lacks_segment_ids:
            given = (batch[name][places] for name in ("attention_span", "positions", "mask"))
            batch["segment_ids"][places] = cerebras.segment_ids(*given)
        if self._are_alike("targets", "mask"):
            labels.unscore_negative(batch["targets"], batch["mask"], places)

    def filler(self) -> dict[str, int]:
        """Rows that were written from one of our kinds get the filler that those have."""
        cleared = super().filler()
        for side in sides_in(self._filled_columns):
            if not is_encoder(side):
                cleared[f"{side}mask"] = 0
                if self.shapes.get(f"{side}index") == ():
                    cleared[f"{side}index"] = -1
                if self.shapes.get(f"{side}document") == self.shapes[f"{side}tokens"]:
                    cleared[f"{side}document"] = -1
        return cleared

    def _trace_files(self, index: int, epoch: int, slots: range) -> list[Place]:
        """The ranges count each file's rows, and not its tokens."""
        stride, stream = self._main.stride, self.corpora[0].streams["tokens"]
        places = stream.places(index * stride, (index + 1) * stride)
        return [(path, first // stride, last // stride) for path, first, last in places]

    def _tokens_reached(self, ranges: Ranges) -> Iterator[Reach]:
        stride, size = self._main.stride, self._main.size  # other columns may lie between
        for start, stop in ranges:
            yield Reach(self.corpora[0], start * stride, stop * stride, (stop - start) * size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the number of rows and of a sample of them. It does not depend on paths, file
        formats or sharding.

        >>> rows = jd.Windows(jd.Corpus.from_documents([range(9)]), 4)
        >>> manifests = jd.write(rows, "a", "hdf5"), jd.write(rows, "b", "array_record")
        >>> jd.Samples("a").fingerprint == jd.Samples("b").fingerprint
        True
        """
        sampled = self._sampled_rows()
        rows, total = self.take(sampled), hashlib.sha256(str(len(self)).encode())
        changed = self._derived.changed
        if np.array_equal(changed.searchsorted(sampled), changed.searchsorted(sampled, "right")):
            total.update(changed[:].data)  # since the sample would pass for unchanged
        for name in sorted(rows):
            total.update(name.encode() + rows[name].astype("<i4").tobytes())
        return total.hexdigest()[:32]

    def _sampled_rows(self) -> Ints:
        n = len(self)
        return np.arange(n) if n <= _SAMPLED else sample_starts(n, _SAMPLED, 1)

    def settings(self) -> Settings:
        shapes = {name: list(shape) for name, shape in sorted(self.shapes.items())}
        return {"kind": "Samples", "columns": shapes}

    def _describe_data(self) -> Settings:
        return {"rows": len(self), "content": self.fingerprint}

    def _describe_in_full(self) -> list[Settings]:
        store, digests = self._stored.store, {}
        shards = content.listed_shards(store, "rows") if self._stored.keeps_names else []
        for name in self._columns_as_written() if shards else ():
            if all(name in shard["content"] for shard in shards):
                size = self._stored.fields[name].size
                parts = ((int(each["content"][name], 16), each["rows"] * size) for each in shards)
                digests[name] = content.join(parts)
        return [{"shards": len(store.shards), "content": digests}]

    def _columns_as_written(self) -> list[str]:
        """Leaves out those that reading changes, since a copy of these rows stores them changed."""
        stored, changed = self._stored, set(self._derived.values)
        if self._derived.shifts:
            changed.add("targets")
        if self._inverted != stored.is_mask_inverted():
            changed.add("mask")
        if self._are_alike("targets", "mask") and "mask" not in changed:
            targets = stored.read(stored.fields["targets"], self._sampled_rows())
            changed |= {"mask"} if (targets < 0).any() else set()
        return [name for name in stored.fields if name not in changed]

"""Tagged text, as words and the spans that label them, and mead-baseline's folders of it.

CoNLL, JSON and mead each write tags in their own way, so all are brought to spans of words, and one
function makes IOBES labels of those. A word has only one label, so spans that overlap are refused.
mead keeps words, spans and both vocabularies in separate files, which must be matched up by name.
"""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from jaxlm_data.errors import DataError
from jaxlm_data.text.inputs import base
from jaxlm_data.text.inputs.base import BadRecord, Piece, Record, Records
from jaxlm_data.text.tokenizers.subword import RESERVED

TaggedSpan = tuple[int, int, str]
_Lines = list[tuple[int, str]]  # each with its number


def label_ids(kinds: Iterable[str]) -> dict[str, int]:
    """Numbers labels as mead does: four reserved, B, I, E and S for each kind, and O last."""
    names = [*RESERVED, *(f"{part}-{kind}" for kind in kinds for part in "BIES"), "O"]
    return {name: i for i, name in enumerate(names)}


def parse_spans(spans: object, words: int) -> list[TaggedSpan]:
    """Reads [start, end, label] lists or dicts, in words, with the end exclusive."""
    if not isinstance(spans, list):
        raise BadRecord(f"spans must be a list, but is {spans!r:.60}.")
    result = []
    for span in spans:
        parts = [span.get(k) for k in ("start", "end", "label")] if isinstance(span, dict) else span
        if not isinstance(parts, list | tuple) or list(map(type, parts)) != [int, int, str]:
            raise BadRecord(f"a span must be [start, end, label], but one is {span!r:.60}.")
        if not 0 <= parts[0] < parts[1] <= words:
            raise BadRecord(f"the span {span} is empty, or out of range for {words} words.")
        result.append((parts[0], parts[1], parts[2]))
    result.sort()
    for a, b in itertools.pairwise(result):
        if a[1] > b[0]:
            raise BadRecord(f"the spans {list(a)} and {list(b)} overlap. Keep one.")
    return result


def word_labels(spans: Sequence[TaggedSpan], words: int, ids: Mapping[str, int]) -> list[int]:
    labels = [ids["O"]] * words
    for start, end, kind in spans:
        if f"S-{kind}" not in ids:
            raise BadRecord(f"the label {kind!r} is not in the list of labels. Add it.")
        parts = "S" if end - start == 1 else "B" + "I" * (end - start - 2) + "E"
        labels[start:end] = [ids[f"{part}-{kind}"] for part in parts]
    return labels


class Mead:
    """A folder of documents as word numbers, and one of annotation files with the same names."""

    def __init__(self, documents: str, annotations: str) -> None:
        self.annotations = annotations
        homes = [documents, annotations, os.path.dirname(documents), os.path.dirname(annotations)]
        self.vocabularies = [_find(homes, name) for name in ("document.vocab", "label.vocab")]
        self.words, self.kinds = map(_read_vocabulary, self.vocabularies)

    def _notes(self, piece: Piece) -> str:
        return os.path.join(self.annotations, os.path.basename(piece.path))

    def files(self, pieces: Sequence[Piece]) -> list[str]:
        """Returns the other files that these documents depend on."""
        return [*self.vocabularies, *filter(os.path.exists, map(self._notes, pieces))]

    def read(self, piece: Piece, encoding: str) -> Records:
        notes = Piece(self._notes(piece), "text", 0)
        annotated = {key: rows for key, _, rows in _read_sections(notes, encoding)}
        for key, number, rows in _read_sections(piece, encoding):
            if key in annotated:
                try:
                    yield number, self._document(piece, rows, notes, annotated.pop(key))
                except BadRecord as error:
                    yield number, error
            else:  # without annotations, its labels are unknown
                yield number, None
        for key in annotated:
            raise DataError(
                f"{notes.path} annotates document {key!r}, which {piece.path} lacks. Remove that "
                "annotation."
            )

    def _document(self, piece: Piece, sentences: _Lines, notes: Piece, marks: _Lines) -> Record:
        words: list[str] = []
        starts = []
        for number, line in sentences:
            ids = _parse_integers(piece, number, line)
            if not all(i < len(self.words) for i in ids):
                raise BadRecord(f"{piece.place(number)} has a word number past document.vocab.")
            starts.append(len(words))
            words += [self.words[i] for i in ids]
        starts.append(len(words))
        spans: list[TaggedSpan] = []
        for number, line in marks:
            where, fields = notes.place(number), _parse_integers(notes, number, line)
            if len(fields) != 4 or fields[0] >= len(sentences) or fields[3] >= len(self.kinds):
                raise BadRecord(f"{where} must be 'sentence start end label', each in range.")
            at, length = starts[fields[0]], starts[fields[0] + 1] - starts[fields[0]]
            if not fields[1] < fields[2] <= length:
                raise BadRecord(f"{where}: the span is empty, or out of range for {length} words.")
            span = at + fields[1], at + fields[2], self.kinds[fields[3]]
            if any(start < span[1] and span[0] < end for start, end, _ in spans):
                raise BadRecord(f"{where}: this span overlaps an earlier one. Keep one.")
            spans.append(span)
        return {"words": words, "spans": spans}


def _read_vocabulary(path: str) -> list[str]:
    return [(line.split() or [""])[0] for line in base.whole_text(path).rstrip().split("\n")]


def _find(homes: Sequence[str], name: str) -> str:
    for home in homes:
        if os.path.isfile(path := os.path.join(home, name)):
            return path
    raise DataError(f"{name} is missing. Put it in {homes[0]} or {homes[1]}, or beside them.")


def _parse_integers(piece: Piece, number: int, line: str) -> list[int]:
    if not all(field.isdecimal() and len(field) < 19 for field in line.split()):
        raise BadRecord(f"{piece.place(number)} must hold only whole numbers.")
    return [int(field) for field in line.split()]


def _read_sections(piece: Piece, encoding: str) -> list[tuple[str, int, _Lines]]:
    """Returns each document's key, first line and other lines. A line `ID … key` opens one."""
    sections: list[tuple[str, int, _Lines]] = []
    for number, line in base.lines(piece, encoding):
        if isinstance(line, BadRecord):
            raise DataError(f"{piece.place(number)}: {line}")
        if line.startswith("ID"):
            sections.append((line.split()[-1], number, []))
        elif line.strip():
            if not sections:
                raise DataError(f"{piece.place(number)}: a line 'ID key' must come first.")
            sections[-1][2].append((number, line))
    return sections

"""CoNLL: a word a line, with its tag, and a blank line after each sentence.

Its dialects differ in their columns and comments, and none says which it is. The columns are told
from a file's first sentences, and a file is refused where more than one could hold the tags.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlm_data.errors import DataError
from jaxlm_data.text.inputs import base, plain
from jaxlm_data.text.inputs.base import BadRecord, Piece, Records
from jaxlm_data.text.inputs.records import ReadOptions
from jaxlm_data.text.inputs.tagging import TaggedSpan

_SAMPLED = 200  # sentences that tell a file's columns
_TAG = re.compile(r"O-?|[BIESLU]-.+", re.DOTALL)
_METADATA = re.compile(r"# ?\w[\w .:]* = ")  # as in "# text = …"
_NUMBER = re.compile(r"[0-9]{1,9}")
_NOT_A_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # CoNLL-U's ranges of words, and its empty nodes


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]

    @property
    def shape(self) -> tuple[bool, int]:
        return "\t" in self.text, len(self.cells)


class _Columns(NamedTuple):
    word: int  # 1 if the lines are numbered
    tag: int


def _is_comment(line: _Line, shapes: set[tuple[bool, int]], is_leading: bool) -> bool:
    """A word may begin with # too, but then its line is like the sentence's others."""
    if _METADATA.match(line.text):
        return True
    is_remark = is_leading and line.text.startswith("# ")
    if len(line.cells) > 1 and _TAG.fullmatch(line.cells[-1]):
        return is_remark and bool(shapes) and len(line.cells) > max(width for _, width in shapes)
    return is_remark or line.shape not in shapes


def _word_lines(first: int, texts: Sequence[str]) -> list[_Line]:
    """Returns a paragraph's lines without its comments."""
    lines = []
    for number, text in enumerate(map(str.strip, texts), first):
        if not text.startswith("-DOCSTART-"):
            cells = list(map(str.strip, text.split("\t"))) if "\t" in text else text.split()
            lines.append(_Line(number, text, cells))
    if not any(line.text.startswith("#") for line in lines):
        return lines
    others = [line for line in lines if not line.text.startswith("#")]
    if _counts_up([line.cells for line in others]):  # so a line without a number is no word
        shapes = set()
    else:
        shapes = {line.shape for line in others}
    kept: list[_Line] = []
    for line in lines:
        if not line.text.startswith("#") or not _is_comment(line, shapes, is_leading=not kept):
            kept.append(line)
    return kept


def _sample(piece: Piece, encoding: str) -> Iterator[list[list[str]]]:
    """Yields the cells of the file's first sentences, so that all of its pieces are read alike."""
    whole = dataclasses.replace(piece, start=0, stop=None)
    for first, texts in itertools.islice(plain.paragraphs(whole, encoding), _SAMPLED):
        if not isinstance(texts, BadRecord):
            lines = _word_lines(first, texts)
            yield [line.cells for line in lines if not _NOT_A_WORD.fullmatch(line.cells[0])]


def _counts_up(sentence: list[list[str]]) -> bool:
    if not all(len(cells) > 2 and _NUMBER.fullmatch(cells[0]) for cells in sentence):
        return False
    return all(int(b[0]) == int(a[0]) + 1 for a, b in itertools.pairwise(sentence))


def _find_columns(piece: Piece, encoding: str) -> _Columns:
    sentences = [sentence for sentence in _sample(piece, encoding) if len(sentence) > 1]
    numbered = list(filter(_counts_up, sentences))
    if 2 * len(numbered) <= len(sentences) or int(numbered[0][0][0]) > _SAMPLED:
        return _Columns(0, -1)
    rows = [cells for sentence in numbered for cells in sentence]
    tags = {}
    for column in range(2, max(map(len, rows))):
        found = [cells[column] for cells in rows if len(cells) > column]
        if 2 * len(list(filter(_TAG.fullmatch, found))) > len(rows):
            tags[column] = [tag for tag in found if tag != "O"]
    if len(tags) == 1 or (list(tags) == [2, 3] and _are_nested(tags[2], tags[3])):
        return _Columns(1, min(tags))
    places = " and ".join(str(column + 1) for column in tags)
    fault = (
        f"columns {places} each hold tags" if tags else "no column holds tags such as B-PER or O"
    )
    raise DataError(
        f"{piece.path} numbers its words, but {fault}, so the labels are unknown. Keep only the "
        "column of words and one of tags, as `cut -f2,4` does."
    )


def _are_nested(outer: list[str], inner: list[str]) -> bool:
    """Whether two columns are GermEval's outer and inner names, and not chunks and names."""
    return len(outer) >= len(inner) and not {"NP", "VP", "PP"} & {tag[2:] for tag in outer}


def _read_sentence(first: int, lines: Sequence[_Line], columns: _Columns) -> Records:
    """Takes tags in IOB1, IOB2 or IOBES."""
    words: list[str] = []
    spans: list[TaggedSpan] = []
    open_kind = None
    for number, text, cells in lines:
        tag = cells[columns.tag] if len(cells) > max(1, columns.tag) else ""
        if columns.word and not _NUMBER.fullmatch(cells[0]):
            if _NOT_A_WORD.fullmatch(cells[0]) and tag in ("_", "O"):
                continue
            yield number, BadRecord(f"a line of this file needs its word's number: {text!r:.60}.")
            return
        if not _TAG.fullmatch(tag):
            rule = "a line needs a word, and a tag such as B-PER or O"
            yield number, BadRecord(f"{rule}: {text!r:.60}.")
            return
        part, _, kind = tag.partition("-")
        if part in "IEL" and kind == open_kind:
            spans[-1] = (spans[-1][0], len(words) + 1, kind)
        elif part != "O":
            spans.append((len(words), len(words) + 1, kind))
        open_kind = kind if part in "BI" else None
        words.append(cells[columns.word])
    if words:
        yield first, {"words": words, "spans": [list(span) for span in spans]}


def read(piece: Piece, options: ReadOptions) -> Records:
    columns = _find_columns(piece, options.encoding)
    for first, texts in plain.paragraphs(piece, options.encoding):
        if isinstance(texts, BadRecord):
            yield first, texts
        else:
            yield from _read_sentence(first, _word_lines(first, texts), columns)


def cut(file: Piece, size: int, options: ReadOptions) -> list[Piece]:
    return base.cut_text(file, size, options.encoding, at_blank_lines=True)

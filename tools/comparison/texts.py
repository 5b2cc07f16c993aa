"""Seeded text for each task of `prepare`, in each input format that the task reads.

A catalog entry has the `paths`, and the `options` without which they cannot be read.
"""

import gzip
import json
import random

import pyarrow
import pyarrow.parquet
import zstandard

from tests import helpers

WORDS = "the a Quick brown fox Jumps over dog , . 12 naïve Straße İ 東京 😀 <EOS>".split()  # noqa: SIM905
ROLES = {"system": ["[S]", "\n"], "user": ["[U]", "\n"], "assistant": ["[A]", "[/A]\n"]}
KINDS = ["PER", "LOC", "ORG"]
RECORDS = 60


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 25)))


def tagged(rng):
    words = rng.choices(WORDS, k=rng.randint(4, 12))
    starts = [start for start in range(0, len(words) - 2, 3) if rng.random() < 0.6]
    spans = [[start, start + rng.randint(1, 3), rng.choice(KINDS)] for start in starts]
    return {"words": words, "spans": spans}


def record(rng, task):
    if task == "text":
        return {"text": sentence(rng) if rng.random() < 0.9 else ""}
    if task == "pairs":
        return {"input": f"{sentence(rng)} <EOU> {sentence(rng)}", "target": sentence(rng)}
    if task == "completion":
        return {"prompt": sentence(rng), "completion": sentence(rng)}
    if task == "chat":
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 3)
        return {"messages": [{"role": role, "content": sentence(rng)} for role in roles]}
    return tagged(rng)


def json_lines(records):
    return "".join(json.dumps(values, ensure_ascii=False) + "\n" for values in records).encode()


def with_named_spans(values):
    """Parquet has no lists of mixed types."""
    spans = [dict(zip(("start", "end", "label"), span, strict=True)) for span in values["spans"]]
    return values | {"spans": spans}


def structured(folder, task, records):
    """Yields the formats that hold fields, each as its path and options."""
    lines = json_lines(records)
    yield put(folder / "plain.jsonl", lines), {}
    yield put(folder / "gzip.jsonl.gz", gzip.compress(lines)), {}
    yield put(folder / "zstd.jsonl.zst", zstandard.compress(lines)), {}
    yield put(folder / "bad.jsonl", b"{oops\n" + lines + b"[]\n"), {"skip_bad": True}
    put(folder / "many" / "a.jsonl", json_lines(records[:20]))
    put(folder / "many" / "deeper" / "b.jsonl", json_lines(records[20:]))
    yield folder / "many", {}
    table = [with_named_spans(values) for values in records] if task == "tags" else records
    path = folder / "table.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), path, row_group_size=16)
    yield path, {}
    if task in ("text", "pairs", "completion"):
        features = [{name: text.encode() for name, text in values.items()} for values in records]
        examples = [helpers.example(**values) for values in features]
        yield helpers.array_record(folder / "examples.array_record", examples), {}


def plain_text(folder, records):
    lines = [values["text"] for values in records]
    text = "\n".join(lines)
    for documents in ("line", "paragraph", "file"):
        yield put(folder / f"{documents}.txt", text.encode()), {"documents": documents}
    yield put(folder / "windows.txt", text.replace("\n", "\r\n").encode("utf-8-sig")), {}
    yield put(folder / "wide.txt", text.encode("utf-16")), {}
    yield put(folder / "latin.txt", text.encode("latin-1", "replace")), {"encoding": "latin-1"}
    yield put(folder / "text.txt.gz", gzip.compress(text.encode())), {}
    renamed = json_lines({"body": line} for line in lines)
    yield put(folder / "renamed.dat", renamed), {"format": "jsonl", "field": "body"}
    raw = [line.encode() for line in lines if line]
    yield helpers.array_record(folder / "raw.array_record", raw, "group_size:8,zstd"), {}


def tabbed(folder, records):
    text = "".join(f"{values['input']}\t{values['target']}\n" for values in records)
    yield put(folder / "pairs.tsv", text.encode()), {}


def conll(folder, records):
    lines = []
    for values in records:
        tags = ["O"] * len(values["words"])
        for start, end, kind in values["spans"]:
            tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
        lines += [f"{word} X {tag}" for word, tag in zip(values["words"], tags, strict=True)]
        lines.append("")
    yield put(folder / "tags.conll", "\n".join(lines).encode()), {}


def mead(folder, records):
    documents, notes = [], []
    for i, values in enumerate(records):
        documents += [f"ID {i}", " ".join(str(WORDS.index(word)) for word in values["words"])]
        notes.append(f"ID {i}")
        notes += [f"0 {start} {end} {KINDS.index(kind)}" for start, end, kind in values["spans"]]
    files = {"documents/0": documents, "notes/0": notes}
    files |= {"document.vocab": WORDS, "label.vocab": KINDS}
    for name, lines in files.items():
        put(folder / "mead" / name, "\n".join(lines).encode())
    yield folder / "mead" / "documents", {"annotations": str(folder / "mead" / "notes")}


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


OTHER_FORMATS = {
    "text": [plain_text],
    "pairs": [tabbed],
    "completion": [],
    "chat": [],
    "tags": [conll, mead],
}


def write_all(root, seed):
    entries = []
    for task, writers in OTHER_FORMATS.items():
        rng = random.Random(f"{seed} {task}")
        records = [record(rng, task) for _ in range(RECORDS)]
        files = list(structured(root / task, task, records))
        for write in writers:
            files += write(root / task, records)
        needed = {"task": task, "roles": ROLES} if task == "chat" else {"task": task}
        entries += [{"paths": str(path), "options": needed | options} for path, options in files]
    return entries

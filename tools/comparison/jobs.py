"""Random calls of `write`, `prepare`, `info` and `verify`."""

import math

import jaxlm_data as jd
from comparison import custom, pipelines
from comparison.record import folder_summary, full_repr, without_additions
from comparison.sources import some

MOST_ROWS = 300


def note_folder(record, call, folder, manifest):
    files = folder_summary(folder)
    record.note(f"folder: {call}", {"files": files, "returned": without_additions(manifest)})


def note_contents(record, paths, vocab_size=None, **options):
    record.observe(f"fact: info({paths})", jd.info, paths, **options)
    record.observe(f"fact: verify({paths})", jd.verify, paths, vocab_size=vocab_size, **options)


def shard_size(rng, values):
    """Returns megabytes that give one shard or a few."""
    return rng.choice([256, max(values, 100) / 1e6, max(values, 100) * 3 / 1e6])


def write_corpus(sources, folder):
    rng, corpus = sources.rng, sources.corpus()
    format = rng.choice(["hdf5", "array_record"])
    options = {"compress": rng.random() < 0.5, "shard_size": shard_size(rng, len(corpus))}
    options |= some(rng, 0.5, record_tokens=[7, 64, 500])
    manifest = jd.write(corpus, folder, format, **options)
    note_folder(
        sources.record, f"write({full_repr(corpus)}, {format}, {options})", folder, manifest
    )
    note_contents(sources.record, str(folder))
    sources.noted(jd.Corpus(folder))


def few_rows(sources):
    rows = pipelines.random_rows(sources)
    if len(rows) > MOST_ROWS:
        return jd.Mixture([rows], [1], size=sources.rng.randint(1, MOST_ROWS))
    return rows


def write_rows(sources, folder):
    rng, rows = sources.rng, few_rows(sources)
    format = rng.choice(["hdf5", "hdf5", "array_record", "array_record", "jsonl", "tsv"])
    values = len(rows) * sum(math.prod(shape) for shape in rows.shapes.values())
    options = {"shard_size": shard_size(rng, values)}
    readable = format in ("hdf5", "array_record")
    if readable:
        options["compress"] = rng.random() < 0.5
    else:
        options |= some(rng, 0.4, tokenizer=["bytes"])
    if format == "hdf5":
        options |= some(rng, 0.3, inverted_mask=[True])
    manifest = jd.write(rows, folder, format, **options)
    note_folder(sources.record, f"write({full_repr(rows)}, {format}, {options})", folder, manifest)
    if readable:
        note_contents(sources.record, str(folder))
        sources.samples({"paths": str(folder), "options": {}, "remote": False})


def task_options(rng, task, tokenizer):
    if task == "pairs":
        return some(rng, 0.5, last_turn=["<EOU>"])
    if task == "chat":
        return some(rng, 0.4, train_on=[["user", "assistant"], ["system"]])
    if task == "tags":
        return some(rng, 0.4, labels=[["ORG", "PER", "MISC", "LOC"]])
    if task == "completion" and tokenizer == "bytes":
        return some(rng, 0.25, function=[custom.score_the_end])
    return {}


def prepare(sources, folder):
    rng = sources.rng
    entry, tokenizer = rng.choice(sources.catalog["texts"]), rng.choice(["bytes", "characters"])
    options = entry["options"] | task_options(rng, entry["options"]["task"], tokenizer)
    if "function" in options:
        del options["task"]  # a function takes the place of one
    options |= {"to": rng.choice(["hdf5", "array_record"]), "compress": rng.random() < 0.5}
    options |= some(rng, 0.3, lowercase=[True], shard_size=[0.002, 0.005], record_tokens=[16, 100])
    options["eos"] = rng.choice(
        [None, None, "none", 300] if tokenizer == "bytes" else ["none", "¶"]
    )
    manifest = jd.prepare(entry["paths"], folder, tokenizer, **options)
    shown = {name: getattr(value, "__name__", value) for name, value in options.items()}
    call = f"prepare({entry['paths']}, {tokenizer}, {shown})"
    note_folder(sources.record, call, folder, manifest)
    for path in sorted(folder.rglob("manifest.json")):
        note_contents(sources.record, str(path.parent))
        sources.noted(jd.Corpus(path.parent))


def inspect(sources, _):
    rng = sources.rng
    if rng.random() < 0.75:
        entry = sources.corpus_entry()
    else:
        entry = rng.choice([e for e in sources.catalog["samples"] if not e["options"]])
    vocab_size = rng.choice([None, 100, 60_000])
    note_contents(sources.record, sources.paths(entry), vocab_size, **entry["options"])

"""Random YAML configs, with what `load_config`, `plan` and `show` make of them."""

import re

import yaml

import jaxlm_data as jd
from comparison import options
from comparison.reading import state_as_json
from comparison.record import batch_summary, full_repr
from comparison.sources import SPLITS, SUBSETS, seed, some

LENGTHS = [8, 24, 64]  # those of the stored samples
FAMILIES = {
    "plain": ["windows", "windows", "random_windows", "samples"],
    "segments": ["packed", "packed", "windows"],
    "masked": ["windows"],
    "pairs": ["pairs"],
}


def files(sources, entry):
    return {"path": sources.paths(entry)} | entry["options"]


def kind_keys(sources, kind, length):
    rng = sources.rng
    if kind == "samples":
        entries = sources.sample_entries(["tokens", "targets", "mask"], length)
        return files(sources, rng.choice(entries))
    entry = sources.corpus_entry(documents=kind in ("packed", "pairs"))
    if kind == "pairs":
        target = files(sources, sources.partner_entry(entry["documents"]))
        return files(sources, entry) | {"target": target} | options.pairs(rng, length)
    if kind == "packed":
        keys = options.packed(rng) | {"long": rng.choice(["fold", "truncate"])}
        return files(sources, entry) | keys
    return files(sources, entry) | options.windows(rng, length)


def leaf(sources, family, length, finite=False):
    rng = sources.rng
    kind = rng.choice([k for k in FAMILIES[family] if not (finite and k == "random_windows")])
    keys = {"rows": kind} | kind_keys(sources, kind, length)
    if family == "segments" and kind == "windows":
        keys["segments"] = True
    if family == "masked":
        keys |= {"targets": False, "masked": options.masked(rng)}
    split = {"weights": list(rng.choice(SPLITS)), "part": rng.randrange(2)}
    keys |= some(rng, 0.15, subset=SUBSETS, split=[split], seed=[seed(rng)])
    keys |= some(rng, 0.1, map=[{"function": "comparison.custom:salt", "seed": seed(rng)}])
    if kind != "random_windows":
        orders = [{}, {}, {"shuffle": False}, options.blocks(rng), {"repeat": 2}]
        keys |= rng.choice(orders if finite else [*orders, {"sample": True}])
    return keys


def blend(sources, family, length, nests):
    rng, parts = sources.rng, {}
    names = rng.sample(["web", "code", "no", "math"], rng.randint(1, 3))
    for name, weight in zip(names, options.weights(rng, len(names)), strict=True):
        if nests and rng.random() < 0.15:
            parts[name] = blend(sources, family, length, nests=False)
        else:
            parts[name] = leaf(sources, family, length)
        parts[name]["weight"] = weight
    keys = {"sources": parts, "order": rng.choice(["even", "even", "random", "greedy", "concat"])}
    if keys["order"] in ("greedy", "concat"):
        keys["size"] = rng.choice([2000, 5000])
    return keys


def random_config(sources):
    rng = sources.rng
    family, length = rng.choice(["plain", "segments", *FAMILIES]), rng.choice(LENGTHS)
    keys = {"length": length, "steps": rng.randint(10, 100)}
    keys["batch_size"] = rng.choice([2, 4, 8, {0: 2, 5: 6}])
    keys |= blend(sources, family, length, nests=True)
    keys |= some(rng, 0.3, seed=[seed(rng)], microbatches=[2], skip=[options.skips(rng)])
    keys |= some(rng, 0.15, tokenizer=["bytes"], max_epochs=[500, 1e4], remainder=["drop"])
    if family != "pairs":
        keys |= some(rng, 0.2, piece_length=[options.piece_lengths(rng, length)])
    if "size" not in keys and rng.random() < 0.5:
        weights = options.weights(rng, len(keys["sources"]))
        keys["stages"] = {rng.randint(1, 9): dict(zip(keys["sources"], weights, strict=True))}
    if rng.random() < 0.5:
        keys["evals"] = {"held": leaf(sources, family, length, finite=True)}
    return keys


def shown(*arguments, **options):
    """Leaves out the line that a later release has added."""
    return re.sub(r"\n  documents?: .*", "", jd.show(*arguments, **options))


def review(sources, folder):
    rng, record, path = sources.rng, sources.record, folder / "run.yaml"
    folder.mkdir(parents=True)
    path.write_text(yaml.safe_dump(random_config(sources), sort_keys=False))
    config = jd.load_config(path, allow_code=True)
    train, step = config.train, rng.randrange(len(config.train))
    name = full_repr(train)  # in each label, since it is not the pipeline that the report prints
    record.note(f"fact: config {name}", {"len": len(train), "vocab_size": config.vocab_size})
    record.observe(f"batch: {step} of {name}", lambda: batch_summary(train[step]))
    state = record.observe(f"state: {step} of {name}", state_as_json, train, step)
    chosen = some(rng, 0.5, hosts=[1, 2, 3], resume=[state])
    record.observe(f"plan: {name}", jd.plan, config, **chosen)
    row, ids = rng.choice([None, 0, 1]), rng.random() < 0.3
    record.observe(f"show: {step} of {name}", shown, config, step, row, ids=ids)
    for key, held in config.evals.items():
        record.observe(f"show: 0 of {full_repr(held)}", shown, config, 0, evaluation=key)

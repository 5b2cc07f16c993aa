"""Random rows: leaves that agree in their columns, the views of them, and mixtures."""

import dataclasses
import sys

import jaxlm_data as jd
from comparison import custom, options
from comparison.record import full_repr
from comparison.sources import part_of, seed, some

ENDLESS = sys.maxsize
SEGMENTS = ["segment_ids", "positions"]
ENCODER = ["encoder_tokens", "encoder_mask", "encoder_segment_ids"]
NAMES = ["web", "code", "math", "books", "de", "Zh", "a/b", "é", "10", "9"]


@dataclasses.dataclass
class Form:
    """What all leaves of one pipeline share, so that they can be mixed."""

    columns: list[str]
    length: int
    input_length: int

    def shapes(self):
        special = dict.fromkeys(ENCODER, (self.input_length,)) | {"next": ()}
        return {name: special.get(name, (self.length,)) for name in self.columns}


def random_form(sources):
    rng = sources.rng
    if rng.random() < 0.12:
        entry = rng.choice(sources.catalog["samples"])
        return Form(entry["columns"], entry["length"], entry["length"])
    length = rng.choice(options.LENGTHS)
    if rng.random() < 0.13:
        columns = ["tokens", "targets", "mask", *SEGMENTS, *ENCODER]
        return Form(columns, length, length + rng.choice([0, 3, 20]))
    columns = ["tokens", "targets", "mask"] if rng.random() < 0.7 else ["tokens", "mask"]
    columns += rng.choice([[], [], SEGMENTS, SEGMENTS, SEGMENTS, [*SEGMENTS, "attention_span"]])
    return Form(columns, length, length)


def window_options(rng, form):
    shape = {"targets": "targets" in form.columns, "segments": "positions" in form.columns}
    return shape | options.windows(rng, form.length)


def windows(sources, form):
    chosen = window_options(sources.rng, form) | some(sources.rng, 0.3, remainder=["pad", "drop"])
    return jd.Windows(sources.corpus(), form.length, **chosen)


def random_windows(sources, form):
    chosen = window_options(sources.rng, form)
    return jd.RandomWindows(sources.corpus(), form.length, seed=seed(sources.rng), **chosen)


def packed(sources, form):
    corpus, chosen = sources.corpus(documents=True), options.packed(sources.rng)
    if "loss_mask" in corpus.columns and sources.rng.random() < 0.95:
        chosen.setdefault("long", "fold")
    chosen["targets"] = "targets" in form.columns
    chosen["attention_span"] = "attention_span" in form.columns
    rows = jd.Packed(corpus, form.length, **chosen)
    stats = {"of": full_repr(rows), "is": repr(rows.stats), "padding": rows.stats.padding}
    sources.record.note("fact: packing", stats)
    return rows


def pairs(sources, form):
    inputs = targets = sources.corpus(documents=True)
    partner = sources.partner_entry(inputs.num_documents)
    if partner and sources.rng.random() < 0.7:
        targets = sources.open(partner)
    chosen = options.pairs(sources.rng, form.length)
    return jd.Pairs(inputs, targets, form.input_length, form.length, **chosen)


def samples(sources, form):
    return sources.samples(sources.rng.choice(sources.sample_entries(form.columns, form.length)))


def subclass(sources, form):
    return custom.Counting(sources.rng.choice([1, 9, 100, 4097]), form.shapes())


def foreign(sources, form):
    return custom.foreign_list(sources.rng.choice([1, 9, 50]), form.shapes())


def leaf_weights(sources, form):
    """Returns how likely each kind is, of those that can give the form's columns."""
    kinds = {subclass: 1, foreign: 1}
    if form.input_length == form.length and sources.sample_entries(form.columns, form.length):
        kinds[samples] = 10
    if "encoder_tokens" in form.columns:
        return kinds | {pairs: 20}
    if "next" in form.columns:
        return kinds
    if "positions" in form.columns:
        kinds[packed] = 16
    if "attention_span" not in form.columns:
        kinds |= {windows: 12, random_windows: 4}
    return kinds


def leaf(sources, form):
    """An empty leaf would have its whole pipeline refused, so few are kept."""
    kinds = leaf_weights(sources, form)
    make = sources.rng.choices(list(kinds), list(kinds.values()))[0]
    rows = make(sources, form)
    return rows if len(rows) or sources.rng.random() < 0.1 else leaf(sources, form)


def view(rng, rows):
    """Returns rows with the same columns, made from these."""
    kinds = ["map", "seeded map"]
    if len(rows) != ENDLESS:
        kinds += ["shuffle"] * 4 + ["blocks"] * 2 + ["repeat", "repeat", "sample"]
        kinds += ["part"] * 2 if len(rows) >= 10 else []
    match rng.choice(kinds):
        case "map":
            return rows.map(custom.reverse)
        case "seeded map":
            return rows.map(custom.salt, seed=seed(rng))
        case "shuffle":
            return rows.shuffle(seed(rng))
        case "blocks":
            return rows.shuffle(seed(rng), **options.blocks(rng))
        case "repeat":
            return rows.repeat(rng.choice([None, 1, 2, 5, 1000]))
        case "sample":
            return rows.sample(seed(rng))
        case "part":
            return part_of(rng, rows)


def views(rng, rows):
    if isinstance(rows, jd.Rows):
        for _ in range(rng.choice([0, 1, 1, 2, 3])):
            if len(rows) == ENDLESS and rng.random() < 0.7:
                break
            rows = view(rng, rows)
    return rows


def blend_options(rng, parts, shaped):
    """Keeps sizes small where the order is built pick by pick."""
    order = rng.choice(["even", "even", "random", "greedy", "concat"])
    chosen = {"order": order} | some(rng, 0.6, seed=[seed(rng)])
    short = all(len(part) < 20_000 for part in parts)
    if short and rng.random() < 0.2:
        return chosen  # every row once
    chosen["weights"] = shaped(options.weights(rng, len(parts)))
    sizes = [1, 50, 1000, 4097, 30_000] + ["epoch"] * (2 if short else 0)
    if order in ("even", "random"):
        sizes += [None] * 8 + [10**12]
    chosen["size"] = rng.choice(sizes)
    if order in ("even", "random") and chosen["size"] != "epoch" and rng.random() < 0.4:
        starts = rng.sample([1, 5, 16, 33, 100, 4096, 5000, 10**7], rng.randint(1, 3))
        chosen["stages_by_row"] = {row: shaped(options.weights(rng, len(parts))) for row in starts}
    if chosen["size"] is not None:
        chosen |= some(rng, 0.1, max_epochs=[1, 40.5, 1e4, 1e13])
    return chosen


def mixture(sources, form, depth):
    rng = sources.rng
    count = rng.choice([1, 2, 2, 2, 3, 3, 4, 9] if depth == 0 else [1, 2, 3])
    parts = [branch(sources, form, depth + 1) for _ in range(count)]
    names = rng.sample(NAMES, count) if rng.random() < 0.7 else None

    def shaped(values):
        return dict(zip(names, values, strict=True)) if names else values

    mix = jd.Mixture(shaped(parts), **blend_options(rng, parts, shaped))
    sources.record.note("fact: mixture", {"names": mix.names, "len": len(mix)})
    for row in (1, rng.randrange(10_000), min(len(mix), 10**13), rng.randrange(10**9)):
        sources.record.observe(f"fact: drawn({row})", mix.drawn, row)
    return mix


def branch(sources, form, depth):
    mixes = sources.rng.random() < (0.5, 0.12, 0.08, 0)[depth]
    rows = mixture(sources, form, depth) if mixes else leaf(sources, form)
    return views(sources.rng, rows)


def random_rows(sources):
    rng, form = sources.rng, random_form(sources)
    rows = branch(sources, form, 0)
    if not isinstance(rows, jd.Rows):
        rows = jd.Mixture([rows])
    if "encoder_tokens" in form.columns and rng.random() < 0.4:
        rows = views(rng, jd.Masked(rows, column="encoder_tokens", **options.masked(rng)))
    elif "targets" not in form.columns and rng.random() < 0.6:
        rows = views(rng, jd.Masked(rows, **options.masked(rng)))
    return rows.map(custom.add_total) if rng.random() < 0.04 else rows

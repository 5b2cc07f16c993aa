"""Prints the API page, from the public names' signatures and docstrings.

python tools/api_page.py > docs/reference/api.md
"""

import inspect
import re

import jaxlm_data as jd
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.feed.loader import LoaderIterator
from jaxlm_data.feed.trace import Trace
from jaxlm_data.trainers import maxtext

INTRODUCTION = """\
# API

These names are in `jaxlm_data`, which the manual imports as `jd`, except for three classes that are
only ever returned. For a name's arguments, its errors and an example, call `help`, as in
`help(jd.Packed)`. This page is made from the docstrings.

A bad argument raises a plain `ValueError` or `TypeError`, and a missing extra raises an
`ImportError` that says what to install."""

SECTIONS = {
    "Corpora": "Corpus",
    "Rows": """Rows Windows RandomWindows Packed Examples Zip Samples Pairs SpanCorrupted Masked
        NgramFilter""",
    "Mixtures": """Mixture Ramp temperature_weights unimax_weights from_megatron from_cerebras
        Replayed""",
    "Training": """Batches Trace Loader LoaderIterator causal_mask bidirectional_mask to_maxtext
        to_dpo trainers.maxtext.train""",
    "Configs": "load_config Config plan show find",
    "Files and text": """prepare tokenize write info verify load_tokenizer Tokenizer Characters
        load_graphcore""",
    "Extending": """SpanRows Spans Layout IndexRows Transform random_keys random_integers
        random_floats Format register_format Shard StoredArray""",
    "Errors": "DataError ResumeError",
}

# The members that users call. Others without an underscore serve the library itself.
MEMBERS = {
    "Corpus": """from_documents read columns files fingerprint tokenizer text_bytes subset split
        find has_documents num_documents document document_bounds document_lengths document_ids
        ids_of select drop shuffle whole metadata metadata_names""",
    "Rows": "take shapes shuffle repeat sample subset split map",
    "Samples": "fingerprint",
    "Mixture": "leaves drawn",
    "Replayed": "drawn",
    "Batches": """position shard state check tokens_seen replay reweights trace locate delivered
        repeat""",
    "Trace": "documents",
    "LoaderIterator": "get_state set_state reweight close batches",
    "Config": "train evals rows vocab_size",
    "Characters": "from_text load save",
}
# The members that users define.
HOOKS = {
    "Tokenizer": "encode decode",
    "SpanRows": "spans rows_showing row_values settings",
    "IndexRows": "to_parent from_parent parent_draws settings",
    "Transform": "apply settings",
    "Format": "inspect document_ends listed decode read",
}
RETURNED = {kind.__name__: kind for kind in (LoaderIterator, Replayed, Trace)}  # but not exported
NEVER_CALLED = {*RETURNED, "Config", "DataError", "Format", "ResumeError", "Rows", "Tokenizer"}


def public(name: str) -> object:
    if name == "trainers.maxtext.train":
        return maxtext.train
    return RETURNED.get(name) or getattr(jd, name)


def summary(thing: object) -> str:
    """The first paragraph of a docstring, on one line."""
    if not (text := inspect.getdoc(thing)):
        raise SystemExit(f"{thing} has no docstring.")
    return " ".join(text.partition("\n\n")[0].split())


def attributes(thing: object) -> list[tuple[str, str]]:
    """The names and meanings in a docstring's section of attributes."""
    section = inspect.getdoc(thing).partition("\nAttributes:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n     .*)*)", section, re.MULTILINE)
    return [(name, " ".join(meaning.split())) for name, meaning in entries]


def call(name: str, thing: object) -> str:
    """How it is written, without `self` or annotations."""
    if not callable(thing):  # a property
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def entry(name: str) -> str:
    thing = public(name)
    parts = [f"### {name}"]
    if name not in NEVER_CALLED:
        parts.append(f"`{call(name, thing)}`")
    parts.append(summary(thing))
    members = attributes(thing)
    for member in (MEMBERS | HOOKS).get(name, "").split():
        value = getattr(thing, member)
        members.append((call(member, value), summary(value)))
    if members:
        rows = [f"| `{written}` | {meaning} |" for written, meaning in members]
        parts.append("\n".join(["| Member | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(parts)


def page() -> str:
    if missing := set(jd.__all__) - set(" ".join(SECTIONS.values()).split()):
        raise SystemExit(f"Add {sorted(missing)} to a section of {__file__}.")
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())

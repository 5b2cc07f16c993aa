"""Prints the API page, from the public names' signatures and docstrings.

python tools/api_page.py > docs/reference/api.md
"""

import functools
import inspect
import re

import jaxlm_data as jd
from jaxlm_data.feed.loader import LoaderIterator
from jaxlm_data.trainers import maxtext

INTRODUCTION = """\
# API

Every name here is in `jaxlm_data`, which the manual imports as `jd`. For a name's arguments, its
errors and an example, call `help`, as in `help(jd.Packed)`. This page is made from those docstrings.

A bad argument raises a plain `ValueError` or `TypeError`, and a missing extra raises an `ImportError`
that says what to install."""

SECTIONS = {
    "Corpora": "Corpus",
    "Rows": """Rows Windows RandomWindows Packed Examples Zip Samples Pairs SpanCorrupted Masked
        NgramFilter""",
    "Mixtures": "Mixture Ramp temperature_weights unimax_weights from_megatron from_cerebras",
    "Training": """Batches Loader iterator causal_mask bidirectional_mask to_maxtext to_dpo
        trainers.maxtext.train""",
    "Configs": "load_config Config plan show find",
    "Files and text": """prepare tokenize write info verify load_tokenizer Tokenizer Characters
        load_graphcore""",
    "Extending": """SpanRows Spans Layout IndexRows Transform random_keys random_integers
        random_floats Format register_format Shard StoredArray""",
    "Errors": "DataError ResumeError",
}

# The members that are promised to users. Others without an underscore serve the library itself.
MEMBERS = {
    "Corpus": """from_documents read columns files fingerprint tokenizer text_bytes subset split
        find has_documents num_documents document document_bounds document_lengths document_ids
        ids_of select drop shuffle whole metadata metadata_names""",
    "Rows": "take shapes shuffle repeat sample subset split map",
    "Samples": "fingerprint",
    "Mixture": "leaves drawn",
    "Batches": "position shard state check tokens_seen replay reweights trace locate",
    "iterator": "get_state set_state reweight close batches",
    "Config": "train evals rows vocab_size",
    "Tokenizer": "encode decode",
    "Characters": "from_text load save encode decode",
    "SpanRows": "spans rows_showing row_values settings",
    "IndexRows": "to_parent from_parent parent_draws",
    "Transform": "apply settings",
    "Format": "inspect document_ends listed decode read",
}
UNEXPORTED = {"iterator": LoaderIterator, "trainers.maxtext.train": maxtext.train}


def summary(thing: object) -> str:
    """The first paragraph of a docstring, on one line."""
    if not (text := inspect.getdoc(thing)):
        raise SystemExit(f"{thing} has no docstring.")
    return " ".join(text.partition("\n\n")[0].split())


def call(name: str, thing: object) -> str:
    """How it is written, without `self` or annotations."""
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    is_property = isinstance(thing, property | functools.cached_property)
    if is_error or is_property or thing in (jd.Tokenizer, jd.Config, LoaderIterator):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def entry(name: str) -> str:
    thing = UNEXPORTED.get(name) or getattr(jd, name)
    written = "iterator = iter(loader)" if name == "iterator" else call(name, thing)
    lines = [f"### {name}", "", f"`{written}`", "", summary(thing)]
    if name in MEMBERS:
        lines += ["", "| Member | Meaning |", "|---|---|"]
    for member in MEMBERS.get(name, "").split():
        value = getattr(thing, member)
        cells = f"`{call(member, value)}`", summary(value)
        lines.append(f"| {' | '.join(re.sub(r'[|]', '&#124;', cell) for cell in cells)} |")
    return "\n".join(lines)


def page() -> str:
    if missing := set(jd.__all__) - set(" ".join(SECTIONS.values()).split()):
        raise SystemExit(f"Add {sorted(missing)} to a section of {__file__}.")
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())

"""Prints the API page, from the public names' signatures and docstrings.

python tools/api_page.py > docs/reference/api.md
"""

import inspect
import re
from pathlib import Path

import jaxlm_data as jd
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.feed.loader import LoaderIterator
from jaxlm_data.feed.trace import Trace
from jaxlm_data.trainers import maxtext

REFERENCE = Path(__file__).parents[1] / "docs/reference"
INTRODUCTION = """\
# API

This is an index of the names in `jaxlm_data`, which the manual imports as `jd`. `Replayed`, `Trace`
and `LoaderIterator` are only ever returned. `help(jd.Packed)` gives a name's whole docstring, with
its arguments, its errors and an example.

A bad argument raises a plain `ValueError` or `TypeError`. `DataError` and `ResumeError` are
`ValueError`s too. A missing extra raises an `ImportError` that says what to install."""

SECTIONS = {
    "Corpora": "Corpus",
    "Rows": """Rows Windows RandomWindows Packed Examples Zip Samples Pairs SpanCorrupted Masked
        NgramFilter""",
    "Mixtures": """Mixture Ramp temperature_weights unimax_weights from_megatron from_cerebras
        Replayed""",
    "Training": """Batches Trace Seen Loader LoaderIterator causal_mask bidirectional_mask
        to_maxtext to_dpo trainers.maxtext.train""",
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
        ids_of select drop shuffle whole metadata metadata_of metadata_names""",
    "Rows": "take shapes shuffle repeat sample subset split map",
    "Samples": "fingerprint",
    "Mixture": "leaves drawn",
    "Replayed": "drawn",
    "Batches": """position shard state check seen tokens_seen replay reweights trace locate
        delivered repeat""",
    "Trace": "documents",
    "Seen": "step epochs tokens unread save load",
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
    "Format": "inspect document_ends side_files listed decode read writer",
}
# The members and attributes that a reference page explains, which get a link and no summary.
EXPLAINED = {
    "Corpus": {
        "documents.md": "subset split select drop shuffle metadata",
        "loader.md#what-the-check-cannot-catch": "fingerprint",
    },
    "Rows": {"rows.md#order-and-epochs": "shuffle repeat sample subset split map"},
    "Packed": {"rows.md#packed-rows": "stats"},
    "Examples": {"rows.md#one-example-in-each-row": "stats"},
    "Samples": {"loader.md#what-the-check-cannot-catch": "fingerprint"},
    "Replayed": {"other-orders.md": "names drawn"},
    "Batches": {
        "loader.md": "shard state check repeat",
        "documents.md#which-steps-saw-a-document": "trace locate",
    },
    "Trace": {"documents.md#which-steps-saw-a-document": "source epoch documents spans padding"},
    "LoaderIterator": {
        "loader.md#states": "get_state set_state",
        "loader.md#errors-threads-and-interrupts": "close",
        "mixtures.md#live-weights": "reweight",
    },
    "Tokenizer": {"text.md#your-own-tokenizer": "encode decode"},
}
RETURNED = {kind.__name__: kind for kind in (LoaderIterator, Replayed, Trace)}  # but not exported
NEVER_CALLED = {
    *RETURNED,
    "Config",
    "DataError",
    "Format",
    "ResumeError",
    "Rows",
    "Seen",
    "Tokenizer",
}


def public(name: str) -> object:
    if name == "trainers.maxtext.train":
        return maxtext.train
    return RETURNED.get(name) or getattr(jd, name)


def first_sentence(text: str) -> str:
    paragraph = " ".join(text.partition("\n\n")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0]


def docstring(thing: object) -> str:
    if not (text := inspect.getdoc(thing)):
        raise SystemExit(f"{thing} has no docstring.")
    return text


def call(name: str, thing: object) -> str:
    """How it is written, as code, without `self` or annotations."""
    if not callable(thing):  # a property
        return f"`{name}`"
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def members(name: str) -> dict[str, tuple[str, str]]:
    """Returns how each attribute, member and hook is written, and its description."""
    thing = public(name)
    section = docstring(thing).partition("\nAttributes:\n")[2].partition("\n\n")[0]
    attributes = re.findall(r"^    (\w+): (.*(?:\n     .*)*)", section, re.MULTILINE)
    found = {attribute: (f"`{attribute}`", meaning) for attribute, meaning in attributes}
    for member in (MEMBERS | HOOKS).get(name, "").split():
        value = getattr(thing, member)
        found[member] = call(member, value), docstring(value)
    return found


def link(target: str) -> str:
    heading = (REFERENCE / target.partition("#")[0]).read_text().partition("\n")[0]
    return f"[{heading.removeprefix('# ')}]({target})"


def member_lines(name: str) -> list[str]:
    found = members(name)
    if name in SECTIONS["Extending"].split():  # a subclass needs more than a sentence of each
        hooks = [found.pop(hook)[0] for hook in HOOKS.get(name, "").split()]
        arguments = () if hooks else inspect.signature(public(name)).parameters
        attributes = [written for each, (written, _) in found.items() if each not in arguments]
        lists = {"Methods to define": hooks, "Attributes": attributes}
        return [f"- {title}: {', '.join(each)}." for title, each in lists.items() if each]
    linked = [
        f"- {', '.join(found.pop(each)[0] for each in names.split())}: See {link(target)}."
        for target, names in EXPLAINED.get(name, {}).items()
    ]
    return [f"- {written}: {first_sentence(text)}" for written, text in found.values()] + linked


def entry(name: str) -> str:
    thing = public(name)
    signature = "" if name in NEVER_CALLED else call(name, thing)
    summary = first_sentence(docstring(thing))
    parts = [f"### {name}", signature, summary, "\n".join(member_lines(name))]
    return "\n\n".join(filter(None, parts))


def page() -> str:
    if missing := set(jd.__all__) - set(" ".join(SECTIONS.values()).split()):
        raise SystemExit(f"Add {sorted(missing)} to a section of {__file__}.")
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())

"""The arguments of `prepare` that say what to read, and how to tokenize it."""

import argparse
import json

_FORMATS = "text jsonl json csv tsv conll parquet arrow array_record tfrecord"
_TASKS = {  # with their default fields
    "text": ("text", "plain text, for pretraining (the default)"),
    "pairs": ("input,target", "encoder input and decoder target"),
    "completion": ("prompt,completion", "the loss is on the completion"),
    "chat": ("messages", "the loss is on the assistant's turns"),
    "preference": ("prompt,chosen,rejected", "two answers, for DPO"),
    "fim": ("text", "fill-in-the-middle"),
    "tags": ("words,spans", "a label for each word, as in NER"),
    "tokens": ("input_ids", "records that are tokenized already"),
}


def _escaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _variable(text: str) -> tuple[str, object]:
    """The value is JSON, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"it must be NAME=VALUE, but is {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def add_prepare_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="local files, folders or globs; gzip, zstd, xz and bzip2 are read too",
    )
    add("--out", metavar="DIR", help="the folder to write")
    add("--to", choices=["hdf5", "array_record"], help="the output's format (default: hdf5)")
    add("--preview", type=int, metavar="N", help="print the first N documents, and write nothing")
    _tokenizer(command)
    _input(command)
    _task(command)
    _chat(command)
    _other_tasks(command)


def _tokenizer(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("tokenizer").add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="a Hugging Face hub name; a tokenizer.json, SentencePiece .model or WordPiece "
        "vocab.txt, or its folder; 'bytes'; 'characters', or a vocab.json that lists them; a file "
        "of BPE codes, with --vocab; or module:name for a Python object",
    )
    add(
        "--eos",
        type=_escaped,
        metavar="TOKEN",
        help="the token or id to put after each document, or 'none' (default: the tokenizer's)",
    )
    add(
        "--bos",
        type=_escaped,
        metavar="TOKEN",
        help="the token or id to put before each document, or 'none' (default: 'auto', the one "
        "that the tokenizer itself would add)",
    )
    add(
        "--special-tokens",
        choices=["text", "parse"],
        help="whether a special token's name in the data, such as <|endoftext|>, stays text or "
        "becomes that token (default: text, but you must choose if most records hold one)",
    )
    add(
        "--vocab", metavar="FILE", help="the vocabulary that goes with subword-nmt or fastBPE codes"
    )
    add(
        "--extra-tokens",
        nargs="*",
        metavar="TOKEN",
        help="with --vocab, special tokens to add to it (default: [CLS] [MASK])",
    )


def _input(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("input").add_argument
    add("--format", choices=_FORMATS.split(), help="the input's format (default: by file suffix)")
    add(
        "--field",
        metavar="FIELDS",
        help="the keys or columns to read, joined by commas; meta.text reaches a nested key "
        "(default: the task's, listed below)",
    )
    add(
        "--keep",
        metavar="FIELDS",
        help="fields to store as each document's metadata, such as id,score",
    )
    add(
        "--ignore",
        metavar="NAMES",
        help="fields, keys of turns or files to pass over, joined by commas, which would else be "
        "used or refused",
    )
    add(
        "--documents",
        choices=["file", "paragraph", "line"],
        help="what counts as one document in plain text (default: file; but line for pairs, and "
        "with BPE codes)",
    )
    add("--encoding", help="the encoding of files without a byte-order mark (default: utf-8)")
    add("--lowercase", action="store_true", help="lowercase the text before tokenizing it")
    add("--skip-bad", action="store_true", help="skip and count bad records, instead of stopping")


def _task(command: argparse.ArgumentParser) -> None:
    table = [f"{name:<12}{fields:<24}{about}" for name, (fields, about) in _TASKS.items()]
    description = "\n".join(["The tasks, with the fields that each reads by default:", *table])
    add = command.add_argument_group("task", description).add_argument
    add("--task", choices=list(_TASKS), metavar="TASK", help="what a record holds (default: text)")
    add(
        "--prompt",
        type=_escaped,
        metavar="TEXT",
        help="build the task's first field from others, as in '{title}: {body}'",
    )
    add(
        "--function",
        metavar="MODULE:NAME",
        help="in place of a task, a Python function that turns a record into a dict of tokens and "
        "loss_mask",
    )


def _chat(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("--task chat, and other tasks on messages").add_argument
    add(
        "--template",
        help="the chat template, as a name, a file or Jinja text (default: the tokenizer's)",
    )
    add(
        "--template-variable",
        type=_variable,
        action="append",
        metavar="NAME=VALUE",
        help="a variable for the template, such as enable_thinking=false; may be repeated",
    )
    add(
        "--role",
        nargs=3,
        action="append",
        type=_escaped,
        metavar=("NAME", "START", "END"),
        help=r"in place of a template, the strings around one role's turns, where \n is a newline; "
        "repeat it for each role",
    )
    add(
        "--train-on",
        nargs="+",
        metavar="ROLE",
        help="the roles whose turns count in the loss (default: assistant)",
    )


def _other_tasks(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("--task fim").add_argument
    add(
        "--fim-tokens",
        nargs=3,
        metavar=("PREFIX", "SUFFIX", "MIDDLE"),
        help="the tokens or ids that mark the three parts (required)",
    )
    add("--fim-rate", type=float, metavar="P", help="the share of documents to cut (default: 0.5)")
    add(
        "--spm-rate",
        type=float,
        metavar="P",
        help="the share of cut documents in suffix-prefix-middle order (default: 0.5)",
    )
    add("--seed", type=int, metavar="N", help="the seed of the cuts (default: 0)")
    add = command.add_argument_group("--task pairs").add_argument
    add(
        "--last-turn",
        nargs="?",
        const="<EOU>",
        metavar="SEP",
        help="keep only the input's last turn, where SEP separates turns (without SEP: <EOU>)",
    )
    add = command.add_argument_group("--task tags").add_argument
    add(
        "--labels",
        nargs="+",
        metavar="KIND",
        help="the kinds of span in order, such as PER LOC (default: those found, sorted)",
    )
    add("--annotations", metavar="DIR", help="the folder of annotations, in mead-baseline's format")

"""The commands' arguments. One that is not given is left out, so Python's default applies."""

import argparse
import json
import re
from typing import NoReturn

from jaxlm_data import __version__
from jaxlm_data.terminal import inert


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {inert(message)} (see --help)\n")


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


def _steps(text: str) -> int | range:
    found = re.fullmatch(r"(-?\d[\d_]*)(?::(\d[\d_]*))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"it must be N or START:STOP, but is {text!r}")
    return range(int(found[1]), int(found[2])) if found[2] else int(found[1])


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxlm-data", description="Prepare, convert and check token corpora.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for build in (_prepare, _convert, _info, _verify, _plan, _show, _find):
        summary, _, example = (build.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            build.__name__[1:],
            help=summary,
            description=summary,
            epilog=f"example: jaxlm-data {example.strip()}",
            argument_default=argparse.SUPPRESS,
        )
        build(command)
    return parser


def _prepare(command: argparse.ArgumentParser) -> None:
    """Tokenize text into a corpus.

    prepare 'web/*.jsonl.gz' --out data/web --tokenizer openai-community/gpt2
    """
    add = command.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders or globs; compressed too")
    add("--out", metavar="DIR", help="the folder to write")
    add("--preview", type=int, metavar="N", help="print N documents, and write nothing")
    add(
        "--tokenizer",
        metavar="T",
        help="bytes; characters; a vocab.json; a tokenizer.json, SentencePiece .model or WordPiece "
        "vocab.txt, or its folder or hub name; BPE codes, with --vocab; or module:name",
    )
    add("--vocab", metavar="FILE", help="the vocabulary for subword-nmt or fastBPE codes")
    add("--extra-tokens", nargs="*", metavar="TOKEN", help="for those (default: [CLS] [MASK])")
    add("--eos", type=_escaped, metavar="TOKEN", help="a token, an id or 'none' (default: T's own)")
    add("--bos", type=_escaped, metavar="TOKEN", help="a token, an id, 'auto' or 'none' (default)")
    add("--special-tokens", choices=["text", "parse"], help="their names in data (default: text)")
    add("--to", choices=["hdf5", "array_record"], help="the output's format (default: hdf5)")
    add = command.add_argument_group("input").add_argument
    add("--field", help="the task's fields in a record, joined by commas (default: text)")
    add("--keep", metavar="FIELDS", help="to store for each document, joined by commas: id,score")
    formats = ["text", "jsonl", "json", "csv", "tsv", "conll"]
    formats += ["parquet", "arrow", "array_record", "tfrecord"]
    add("--format", choices=formats, help="the input's format (default: by suffix)")
    add("--documents", choices=["line", "paragraph", "file"], help="in plain text (default: line)")
    add("--encoding", help="of files without a byte-order mark (default: utf-8)")
    add("--lowercase", action="store_true", help="lower the text first")
    add("--skip-bad", action="store_true", help="count bad lines and go on")
    add = command.add_argument_group("tasks").add_argument
    add(
        "--task",
        choices=["text", "pairs", "completion", "chat", "preference", "fim", "tags", "tokens"],
        help="their fields are: text; input,target; prompt,completion; messages; "
        "prompt,chosen,rejected; text; words,spans; input_ids",
    )
    add("--prompt", type=_escaped, metavar="TEXT", help="builds the first field: '{title}: {body}'")
    add("--template", metavar="T", help="chat: a name, a file or Jinja (default: the tokenizer's)")
    add(
        "--template-variable",
        type=_variable,
        action="append",
        metavar="NAME=VALUE",
        help="chat: for the template, such as enable_thinking=false",
    )
    add("--last-turn", nargs="?", const="<EOU>", metavar="SEP", help="pairs: keep the last turn")
    add(
        "--role",
        nargs=3,
        action="append",
        type=_escaped,
        metavar=("NAME", "START", "END"),
        help=r"chat, without a template: the strings around a role's turns; \n is a newline",
    )
    add("--train-on", nargs="+", metavar="ROLE", help="chat: who is scored (default: assistant)")
    add("--function", metavar="MODULE:NAME", help="makes tokens and loss_mask of a record")
    add("--fim-tokens", nargs=3, metavar=("PREFIX", "SUFFIX", "MIDDLE"), help="fim: tokens or ids")
    add("--fim-rate", type=float, metavar="P", help="fim: the share that is cut (default: 0.5)")
    add("--spm-rate", type=float, metavar="P", help="fim: of those, suffix first (default: 0.5)")
    add("--seed", type=int, metavar="N", help="fim: for the cuts (default: 0)")
    add("--labels", nargs="+", metavar="KIND", help="tags: the kinds (default: those found)")
    add("--annotations", metavar="DIR", help="tags: mead's folder of annotations")
    _job_options(command)


def _convert(command: argparse.ArgumentParser) -> None:
    """Write a corpus, ready-made rows or a config's rows in another format.

    convert data/web data/web-records --eos-id 50256 --workers 8
    """
    add = command.add_argument
    add("source", metavar="SRC", help="a file, folder, glob or URL; or a config (.yaml)")
    add("destination", metavar="DST", help="the folder to write")
    formats = ["array_record", "hdf5", "jsonl", "tsv"]
    add("--to", choices=formats, help="jsonl and tsv are for rows (default: array_record)")
    add("--fields", help="rows: the columns to write, joined by commas (default: all)")
    add("--inverted-mask", action="store_true", help="HDF5 rows: store 1 for ignore")
    add("--tokenizer", metavar="T", help="jsonl and tsv: add the tokens' strings")
    _allow_code(command)
    _corpus_options(command)
    _job_options(command)


def _info(command: argparse.ArgumentParser) -> None:
    """Say what some files hold.

    info data/web --json
    """
    command.add_argument("paths", nargs="+", metavar="PATH", help="files, folders, globs or URLs")
    command.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    _corpus_options(command)


def _verify(command: argparse.ArgumentParser) -> None:
    """Read everything, list every bad file, and exit with 1 if there is one.

    verify data/web --vocab-size 50257
    """
    command.add_argument("paths", nargs="+", metavar="PATH", help="files, folders, globs or URLs")
    command.add_argument("--vocab-size", type=int, metavar="V", help="ids must be below this")
    _corpus_options(command)


def _plan(command: argparse.ArgumentParser) -> None:
    """Report what a run will read. Exits with 1 if --hosts or --resume finds a fault.

    plan run.yaml --hosts 16 --resume state.json
    """
    add = command.add_argument
    add("config", metavar="CONFIG", help="the run's YAML file")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    add("--hosts", type=int, metavar="N", help="check that every batch divides among N hosts")
    add("--resume", metavar="STATE.json", help="check that the run can continue from a state")
    add("--plot", metavar="FILE", help="draw the blend over the steps (.png, .svg or .pdf)")
    _allow_code(command)


def _show(command: argparse.ArgumentParser) -> None:
    """Print the rows of a step, and where they come from.

    show run.yaml --step 48211 --row 3
    """
    add = command.add_argument
    add("config", metavar="CONFIG", help="the run's YAML file")
    add("--step", type=_steps, required=True, metavar="N", help="from 0; or A:B, without B")
    add("--row", type=int, metavar="R", help="one row of the batch (default: all)")
    add("--eval", dest="evaluation", metavar="NAME", help="look at an evaluation set")
    add("--ids", action="store_true", help="print ids, even where a tokenizer is known")
    add("--tokenizer", metavar="T", help="in place of the one that the config or manifest names")
    add("--summary", action="store_true", help="print one line a row")
    add("--state", metavar="STATE.json", help="replay the reweights that a loader's state records")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    _allow_code(command)


def _find(command: argparse.ArgumentParser) -> None:
    """List the documents that hold a phrase, and the steps and rows that show them.

    find run.yaml "a phrase" --before-step 48211 --save found.json
    """
    add = command.add_argument
    add("config", metavar="CONFIG", help="the run's YAML file")
    add("phrase", nargs="?", metavar="PHRASE", help="the text to look for")
    add("--ids", nargs="+", type=int, metavar="ID", help="a run of tokens to look for")
    add("--phrases", metavar="FILE", help="a text file with a phrase on each line")
    add("--before-step", type=int, metavar="N", help="list only the steps before this one")
    add("--tokenizer", metavar="T", help="in place of the one that the config or manifest names")
    add("--save", metavar="FILE", help="write the documents as a JSON file for exclude")
    add("--state", metavar="STATE.json", help="replay the reweights that a loader's state records")
    add("--json", action="store_true", dest="as_json", help="print JSON")
    _allow_code(command)


def _allow_code(command: argparse.ArgumentParser) -> None:
    command.add_argument("--allow-code", action="store_true", help="let a config import code")


def _corpus_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading a corpus").add_argument
    add("--dtype", metavar="D", help="the type of tokens in files without a header, such as uint16")
    add("--key", help="the dataset, feature or column of the tokens")
    add("--eos-id", type=int, metavar="N", help="ends a document, where the files store none")
    add("--bos-id", type=int, metavar="N", help="begins one, likewise")
    add("--cache", metavar="DIR", help="the cache (default: ~/.cache/jaxlm_data)")


def _job_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("writing").add_argument
    add("--shard-size", type=float, metavar="MB", help="about how large a shard is (default: 256)")
    add("--compress", action="store_true", help="zstd for ArrayRecord, gzip for HDF5")
    add("--record-tokens", type=int, metavar="N", help="the longest record (default: 2048)")
    add("--overwrite", action="store_true", help="replace another job's output")
    add("--workers", type=int, metavar="N", help="local processes (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add("--shard", metavar="I/N", help="do part I, from 0, of a job array of N")

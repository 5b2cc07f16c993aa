"""The commands' flags and help.

A flag is named as the argument that it becomes, and has no default here: one that is not given is
left out, so the function's own applies. The lists of choices come from `text.choices`.
"""

import argparse
import inspect
import re
from typing import NoReturn

from jaxlm_data import __version__
from jaxlm_data.io.text import try_json
from jaxlm_data.terminal import escape_controls
from jaxlm_data.text.choices import (
    CORPUS_FORMATS,
    DOCUMENTS,
    INPUT_FORMATS,
    SPECIAL_TOKENS,
    TASKS,
    TEXT_FORMATS,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {escape_controls(message)} (see --help)\n")


def make_parser() -> argparse.ArgumentParser:
    """Each command's help is its function's docstring, whose first paragraph is the summary."""
    parser = _Parser(
        prog="jaxlm-data",
        description="Tokenize, convert and check data for language-model training, and inspect "
        "what a training run will read.",
        epilog="For a command's options and an example: jaxlm-data COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for build in (_prepare, _convert, _info, _verify, _plan, _seen, _show, _find):
        description = inspect.getdoc(build) or ""
        command = commands.add_parser(
            build.__name__[1:],
            help=description.partition("\n\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
        )
        build(command)
    return parser


def _prepare(command: argparse.ArgumentParser) -> None:
    """Tokenize text, chats or other records into a corpus.

    A corpus is a folder of tokenized documents, which can be read at any sequence
    length. If the command is interrupted, run it again to finish.

    example:
      jaxlm-data prepare 'web/*.jsonl.gz' --out data/web --tokenizer openai-community/gpt2
    """
    command.usage = "%(prog)s INPUT [INPUT ...] --out DIR --tokenizer NAME [options]"
    add = command.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="local files, folders or globs; gzip, zstd, xz and bzip2 are read too",
    )
    add("--out", metavar="DIR", help="the folder to write")
    add("--to", choices=CORPUS_FORMATS, help="the output's format (default: hdf5)")
    add("--preview", type=int, metavar="N", help="print the first N documents, and write nothing")
    _add_tokenizer_flags(command)
    _add_input_flags(command)
    _add_task_flags(command)
    _add_chat_flags(command)
    _add_other_tasks_flags(command)
    _add_job_flags(command)


def _convert(command: argparse.ArgumentParser) -> None:
    """Write tokenized data, or a run's training rows, in another format.

    SRC may be a corpus (a stream of tokens), ready-made rows (fixed-length
    sequences), or a run's YAML config, whose rows are written in training order.
    If the command is interrupted, run it again to finish.

    example:
      jaxlm-data convert data/web data/web-records --to array_record --workers 8
    """
    command.usage = "%(prog)s SRC DST [options]"
    add = command.add_argument
    add("source", metavar="SRC", help="a file, folder, glob or URL; or a config (.yaml)")
    add("destination", metavar="DST", help="the local folder to write")
    add(
        "--to",
        choices=CORPUS_FORMATS + TEXT_FORMATS,
        help="the output's format; jsonl and tsv hold only rows (default: array_record)",
    )
    _add_allow_code(command)
    add = command.add_argument_group("rows").add_argument
    add("--fields", help="the columns to write, joined by commas (default: all)")
    add("--inverted-mask", action="store_true", help="in HDF5, store a mask where 1 means no loss")
    add("--tokenizer", metavar="NAME", help="in jsonl and tsv, add each token's string")
    _add_corpus_flags(command)
    _add_job_flags(command)


def _info(command: argparse.ArgumentParser) -> None:
    """Print the format, size, columns and tokenizer of tokenized data.

    example:
      jaxlm-data info data/web
    """
    _add_paths(command)
    _add_json(command)
    _add_corpus_flags(command)


def _verify(command: argparse.ArgumentParser) -> None:
    """Read all of some tokenized data, and list each damaged file.

    It checks the checksums, the structure of each file, and the range of the token
    ids. It exits with 1 if any file is bad.

    example:
      jaxlm-data verify data/web --vocab-size 50257
    """
    _add_paths(command)
    command.add_argument(
        "--vocab-size", type=int, metavar="N", help="check that every token id is below N"
    )
    _add_corpus_flags(command)


def _plan(command: argparse.ArgumentParser) -> None:
    """Report the tokens, shares and epochs that a run will read.

    It warns of likely mistakes, such as a source that is repeated often, or one that
    leaves out much of its tokens. It exits with 1 if --hosts or --resume finds a fault.

    In the tables, "rows" are sequences, and "drawn" counts those that the run reads.
    "Real" tokens are not padding, and "scored" tokens count in the loss.

    example:
      jaxlm-data plan run.yaml --hosts 16 --resume state.json
    """
    add = command.add_argument
    _add_config(command)
    add("--hosts", type=int, metavar="N", help="check that every batch divides among N hosts")
    add(
        "--resume",
        metavar="STATE.json",
        help="check that the run can resume from this saved loader state",
    )
    add("--plot", metavar="FILE", help="plot each source's share by step (.png, .svg or .pdf)")
    _add_json(command)
    _add_allow_code(command)


def _seen(command: argparse.ArgumentParser) -> None:
    """Record what a run has read, so that it can go on with other data or rows.

    Give it the config as it ran, even if a shard has since been lost. A config with
    "after: PATH" then goes on from the state's step, and loses or repeats no token.

    example:
      jaxlm-data seen run.yaml --state state.json --out seen-40000
    """
    add = command.add_argument
    _add_config(command)
    add("--state", required=True, metavar="STATE.json", help="the loader state to go on from")
    add("--out", required=True, metavar="PATH", help="the file to write")
    _add_allow_code(command)


def _show(command: argparse.ArgumentParser) -> None:
    """Print the text of a step's batch, and where each row comes from.

    Text between the marks "context" does not count in the loss. To look into a loss
    spike, give a range of steps and --summary.

    examples:
      jaxlm-data show run.yaml --step 48211 --row 3
      jaxlm-data show run.yaml --step 48200:48220 --summary
    """
    add = command.add_argument
    _add_config(command)
    add(
        "--step",
        type=_parse_steps,
        required=True,
        metavar="N",
        help="a step, counted from 0; or START:STOP, where STOP is left out",
    )
    add("--row", type=int, metavar="N", help="one row of the batch, from 0 (default: all)")
    add("--eval", dest="evaluation", metavar="NAME", help="show this evaluation set, not training")
    add("--summary", action="store_true", help="print one line for each row")
    add("--ids", action="store_true", help="print token ids instead of text")
    _add_inspection_flags(command)


def _find(command: argparse.ArgumentParser) -> None:
    """List the training documents that hold a phrase, and the steps that see them.

    Use it to check for benchmark contamination. The match is exact, in case and
    spacing too. Give PHRASE, --phrases or --ids.

    example:
      jaxlm-data find run.yaml "a phrase" --before-step 48211 --save found.json
    """
    add = command.add_argument
    _add_config(command)
    add("phrase", nargs="?", metavar="PHRASE", help="the text to look for")
    add("--phrases", metavar="FILE", help="a text file with a phrase on each line")
    add("--ids", nargs="+", type=int, metavar="ID", help="a sequence of token ids to look for")
    add(
        "--before-step",
        type=int,
        metavar="N",
        help="list only the steps before N (required if the run is infinite)",
    )
    add("--save", metavar="FILE", help="save the documents as JSON, for a config's exclude key")
    add("--ignore", metavar="NAMES", help="sources not to search, joined by commas")
    _add_inspection_flags(command)


def _add_tokenizer_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("tokenizer").add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="a Hugging Face hub name, or name@revision; a tokenizer.json, SentencePiece .model or "
        "WordPiece vocab.txt, or its folder; 'bytes'; 'characters', or a vocab.json that lists "
        "them; a file of BPE codes, with --vocab; or module:name for a Python object",
    )
    add(
        "--eos",
        type=_unescape,
        metavar="TOKEN",
        help="the token or id to put after each document, or 'none' (default: the tokenizer's)",
    )
    add(
        "--bos",
        type=_unescape,
        metavar="TOKEN",
        help="the token or id to put before each document, or 'none' (default: 'auto', the one "
        "that the tokenizer itself would add)",
    )
    add(
        "--special-tokens",
        choices=SPECIAL_TOKENS,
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


def _add_input_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("input").add_argument
    add("--format", choices=INPUT_FORMATS, help="the input's format (default: by file suffix)")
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
        help="fields, keys of turns or files to pass over, joined by commas, which would otherwise "
        "be used or refused",
    )
    add(
        "--documents",
        choices=DOCUMENTS,
        help="what counts as one document in plain text (default: file; but line for pairs and "
        "prompts, and with BPE codes)",
    )
    add("--encoding", help="the encoding of files without a byte-order mark (default: utf-8)")
    add("--lowercase", action="store_true", help="lowercase the text before tokenizing it")
    add("--skip-bad", action="store_true", help="skip and count bad records, instead of stopping")


def _add_task_flags(command: argparse.ArgumentParser) -> None:
    table = [f"{name:<12}{','.join(fields):<24}{about}" for name, (fields, about) in TASKS.items()]
    description = "\n".join(["The tasks, with the fields that each reads by default:", *table])
    add = command.add_argument_group("task", description).add_argument
    add("--task", choices=list(TASKS), metavar="TASK", help="what a record holds (default: text)")
    add(
        "--prompt",
        type=_unescape,
        metavar="TEXT",
        help="build the task's first field from others, as in '{title}: {body}'",
    )
    add(
        "--function",
        metavar="MODULE:NAME",
        help="in place of a task, a Python function that turns a record into a dict of tokens and "
        "loss_mask",
    )


def _add_chat_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("--task chat, and other tasks on messages").add_argument
    add(
        "--template",
        help="the chat template, as a name, a file or Jinja text (default: the tokenizer's). Plain "
        "text goes through one only if it is given, as by --template default",
    )
    add(
        "--template-variable",
        dest="template_variables",
        type=_parse_variable,
        action="append",
        metavar="NAME=VALUE",
        help="a variable for the template, such as enable_thinking=false; may be repeated",
    )
    add(
        "--role",
        dest="roles",
        nargs=3,
        action="append",
        type=_unescape,
        metavar=("NAME", "START", "END"),
        help=r"in place of a template, the strings around one role's turns, where \n is a newline; "
        "repeat it for each role",
    )
    add(
        "--train-on",
        nargs="+",
        metavar="ROLE",
        help="the roles whose turns count in the loss; or 'all' for the whole chat, or 'last' for "
        "its last answer (default: assistant)",
    )


def _add_other_tasks_flags(command: argparse.ArgumentParser) -> None:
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


def _add_paths(command: argparse.ArgumentParser) -> None:
    command.add_argument("paths", nargs="+", metavar="PATH", help="files, folders, globs or URLs")


def _add_config(command: argparse.ArgumentParser) -> None:
    command.add_argument("config", metavar="CONFIG", help="the run's YAML file")


def _add_json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", dest="as_json", help="print JSON")


def _add_allow_code(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--allow-code", action="store_true", help="let a config import the Python code it names"
    )


def _add_inspection_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--tokenizer",
        metavar="NAME",
        help="as for prepare (default: the config's, or else the one that made the corpus)",
    )
    add(
        "--state",
        metavar="STATE.json",
        help="a saved loader state; needed only if the run changed its weights with reweight()",
    )
    _add_json(command)
    _add_allow_code(command)


def _add_corpus_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading a corpus").add_argument
    add("--dtype", help="the integer type of raw files without a header, such as uint16")
    add("--key", help="the dataset, feature or column of the tokens, if there are several")
    add(
        "--eos-id",
        type=int,
        metavar="ID",
        help="the token that ends each document, if the files store no document boundaries",
    )
    add("--bos-id", type=int, metavar="ID", help="likewise, the token that begins each document")
    add(
        "--ignore",
        metavar="NAMES",
        help="columns or files to pass over, joined by commas, which would otherwise be used or "
        "refused",
    )
    add(
        "--cache",
        metavar="DIR",
        help="the folder or URL for indexes (default: $JAXLM_DATA_CACHE, or ~/.cache/jaxlm_data)",
    )


def _add_job_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("writing").add_argument
    add(
        "--shard-size",
        type=float,
        metavar="MB",
        help="roughly how many megabytes of data go into each output file (default: 256)",
    )
    add("--compress", action="store_true", help="use zstd for ArrayRecord, or gzip for HDF5")
    add(
        "--record-tokens",
        type=int,
        metavar="N",
        help="the most tokens in one ArrayRecord record of a corpus (default: 2048)",
    )
    add("--overwrite", action="store_true", help="replace any earlier output in the folder")
    add("--workers", type=int, metavar="N", help="how many local processes to use (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")
    add(
        "--shard",
        metavar="I/N",
        help="do only part I (from 0) of N, as one task of a job array such as Slurm's",
    )


def _parse_steps(text: str) -> int | range:
    found = re.fullmatch(r"(-?\d[\d_]*)(?::(\d[\d_]*))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"it must be N or START:STOP, but is {text!r}")
    return range(int(found[1]), int(found[2])) if found[2] else int(found[1])


def _unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _parse_variable(text: str) -> tuple[str, object]:
    """Reads NAME=VALUE, where the value is JSON or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"it must be NAME=VALUE, but is {text!r}")
    return name, try_json(value.lower() if value in ("True", "False") else value, value)

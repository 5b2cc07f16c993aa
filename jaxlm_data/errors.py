"""The library's exceptions, and importing what may not be installed."""

import contextlib
import contextvars
import importlib
import re
from collections.abc import Iterator
from types import ModuleType

# Messages name an option by its flag, and are reworded for a caller who is not the command.
ON_COMMAND_LINE = contextvars.ContextVar("on_command_line", default=False)
_SWITCHES = "overwrite|skip-bad|lowercase|compress|inverted-mask"
_OPTIONS = (
    "fields?|format|task|tokenizer|vocab|extra-tokens|bos|eos|special-tokens|role|train-on|prompt"
    "|before-step|fim-tokens|template(?:-variable)?|encoding|documents|labels|annotations|function"
    "|scheduler|dtype|to|keep"
)
_WORDS = (
    "text|jsonl?|csv|tsv|conll|arrow|parquet|tfrecord|array_record|hdf5"
    "|chat|preference|fim|pairs|completion|tags|tokens|none|auto|parse|file|line|paragraph"
    "|utf-16-le"
)
_FLAG = re.compile(
    rf"(?<![^\s(])--(?:({_SWITCHES})|({_OPTIONS})(?: ({_WORDS})\b| ([A-Z]{{2,}})\b)?)(?![\w/-])"
)
_RENAMED = {"role": "roles", "template-variable": "template_variables"}


class DataError(ValueError):
    """Raised when a data file is missing, damaged, or not in the format that it should be. It is a
    `ValueError`.

    >>> try:
    ...     jd.Corpus("missing.bin")
    ... except jd.DataError as error:
    ...     print("missing.bin" in str(error))
    True
    """


class NotACorpus(DataError):
    """The files hold ready-made rows."""


class Forbidden(DataError):
    """A store refuses access."""


class Unreachable(DataError):
    """A store has failed for as long as we wait."""


class ResumeError(ValueError):
    """Raised when a saved state does not match the pipeline, so that the run would not continue
    exactly. It is a `ValueError`.

    Its message names the setting that differs, and says how to change it for future steps only.

    >>> rows = jd.Windows(jd.Corpus.from_documents([range(99)]), 4)
    >>> state = jd.Batches(rows.shuffle(seed=0), size=2).state(step=3)
    >>> try:
    ...     jd.Loader(jd.Batches(rows.shuffle(seed=1), size=2), state=state)
    ... except jd.ResumeError as error:
    ...     print(str(error).split(", which")[0])
    Cannot resume at step 3: seed of shuffle is 0 in the state, but 1 now
    """


def in_callers_terms(message: str) -> str:
    """Turns "--eos none" into 'eos="none"', unless the command is running."""

    def argument(found: re.Match[str]) -> str:
        switch, option, word, placeholder = found.groups()
        name = _RENAMED.get(option, switch or option).replace("-", "_")
        value = f'"{word}"' if word else placeholder or ""
        return f"{name}={'True' if switch else value}"

    if ON_COMMAND_LINE.get():
        return message
    return _FLAG.sub(
        argument, message.replace("--skip-bad --overwrite", "--skip-bad with --overwrite")
    )


@contextlib.contextmanager
def python_terms() -> Iterator[None]:
    """Rewords the errors of a function that the command also calls."""
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (in_callers_terms(error.args[0]),)
        raise


def install_hint(extra: str) -> str:
    return f"Install the '{extra}' extra: pip install '.[{extra}]' in the jaxlm_data checkout."


def optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with an extra, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}. {install_hint(extra)}") from error

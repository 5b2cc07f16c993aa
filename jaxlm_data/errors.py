"""The library's exceptions, and the wording that their messages share.

A message ends with a remedy, which often names an option. The same option is `--skip-bad` to the
command, `skip_bad=True` to Python and `skip_bad: true` in a config, and the code that finds the
fault serves all three. So a message is built with `spell`, which asks who is calling. No message
is reworded afterwards, since it may quote the user's own text.
"""

import contextlib
import contextvars
import importlib
import json
import shlex
from collections.abc import Iterator
from types import ModuleType
from typing import Literal

Caller = Literal["python", "command", "config"]
# A new thread or process starts with the default, so work that is sent to one takes this along.
CALLER = contextvars.ContextVar[Caller]("caller", default="python")
_FLAGS = {"roles": "role", "template_variables": "template-variable"}  # given once for each item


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


class BadReply(DataError):
    """A store has a file, but sends other bytes than those that were asked for."""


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


@contextlib.contextmanager
def called_from(caller: Caller) -> Iterator[None]:
    """Within this block, `spell` writes options for that caller."""
    token = CALLER.set(caller)
    try:
        yield
    finally:
        CALLER.reset(token)


@contextlib.contextmanager
def adding_remedy(remedy: str) -> Iterator[None]:
    """Ends each plain `DataError` with one more remedy, which the code that raises cannot know."""
    try:
        yield
    except DataError as error:
        if type(error) is DataError and not str(error).endswith(remedy):
            error.args = (f"{error}{remedy}",)
        raise


def spell(option: str, value: str | Literal[True] | list[str] | None = None) -> str:
    """Writes an option for an error or a warning, as the caller would give it.

    Call it when the message is made, never at import.

    | Call                        | Python           | Command        | Config             |
    |-----------------------------|------------------|----------------|--------------------|
    | spell("field")              | field=           | --field        | field:             |
    | spell("skip_bad", True)     | skip_bad=True    | --skip-bad     | skip_bad: true     |
    | spell("format", "jsonl")    | format="jsonl"   | --format jsonl | format: "jsonl"    |
    | spell("eos", "TOKEN")       | eos=TOKEN        | --eos TOKEN    | eos: TOKEN         |
    | spell("ignore", ["a", "b"]) | ignore=['a', 'b']| --ignore a,b   | ignore: ["a", "b"] |

    Args:
        option: The name of Python's argument.
        value: A word in capitals is a placeholder, and gets no quotes.
    """
    caller = CALLER.get()
    if caller == "command":
        flag = "--" + _FLAGS.get(option, option).replace("_", "-")
        if value is None or value is True:
            return flag
        return f"{flag} {shlex.quote(value if isinstance(value, str) else ','.join(value))}"
    if value is None or (isinstance(value, str) and value.isupper()):
        written = value or ""
    elif caller == "config" or isinstance(value, str):
        written = json.dumps(value, ensure_ascii=False)
    else:
        written = repr(value)
    return f"{option}: {written}".rstrip() if caller == "config" else f"{option}={written}"


def install_hint(extra: str) -> str:
    return f"Install the '{extra}' extra: pip install '.[{extra}]' in the jaxlm_data checkout."


def optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with an extra, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}. {install_hint(extra)}") from error

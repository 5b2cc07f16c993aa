"""The `jaxlm-data` command. It parses and prints, and leaves all else to the library's functions.

An error is one line and no traceback. It may quote a file's name or content, so it is stripped of
secrets and of what a terminal would act on. The library is imported only after the arguments are
parsed, so that `--help` is quick.
"""

import os
import sys
import warnings
from collections.abc import Sequence

from jaxlm_data.cli.parser import make_parser
from jaxlm_data.errors import called_from
from jaxlm_data.terminal import escape_controls
from jaxlm_data.urls import redact


def _say(level: str, message: object) -> None:
    print(f"jaxlm-data: {level}: {escape_controls(redact(str(message)))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    from jaxlm_data.checks import ignored_names
    from jaxlm_data.cli import commands
    from jaxlm_data.io.finding import from_shell

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with called_from("command"), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # they are not the user's to fix
            warnings.showwarning = lambda message, *where: _say("warning", message)
            if "inputs" in options:
                ignored = ignored_names(options.get("ignore"))
                options["inputs"] = from_shell(options["inputs"], ignored)
            status = getattr(commands, options.pop("command"))(**options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        _say("stopped", "run the same command again to go on.")
        return 130
    except (ValueError, TypeError, OSError, ImportError) as error:
        _say("error", error)
        return 1

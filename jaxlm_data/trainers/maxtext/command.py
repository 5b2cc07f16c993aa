"""The command line: a config file of ours, and then MaxText's own arguments."""

import argparse
import sys
from collections.abc import Sequence

from jaxlm_data.config import load_config
from jaxlm_data.io.urls import redacted
from jaxlm_data.terminal import inert
from jaxlm_data.trainers.maxtext.feed import Abort
from jaxlm_data.trainers.maxtext.launch import Launch

_EXPECTED = (ValueError, OSError, ImportError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m jaxlm_data.trainers.maxtext",
        usage="%(prog)s [options] run.yaml [MAXTEXT.yml] [key=value ...]",
        description="Runs MaxText's trainer on a run's batches. Other arguments go to MaxText.",
        allow_abbrev=False,
    )
    parser.add_argument("config", metavar="run.yaml", help="the run's config file")
    parser.add_argument("--eval", metavar="NAME", help="which of several evaluation sets to use")
    parser.add_argument("--allow-code", action="store_true", help="let the file import code")
    parser.add_argument(
        "--unchecked-resume",
        action="store_true",
        help="go on from a checkpoint's step without comparing the data before it",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. MaxText's own errors keep their tracebacks."""
    options, arguments = _parser().parse_known_args(argv)
    try:
        config = load_config(options.config, allow_code=options.allow_code)
        evals = config.evals
        if options.eval is not None:
            if options.eval not in evals:
                raise ValueError(
                    f"--eval must name one of the evals of {options.config}, {list(evals)}, but is "
                    f"{options.eval!r}."
                )
            evals = {options.eval: evals[options.eval]}
        launch = Launch(config.train, evals, options.unchecked_resume)
    except _EXPECTED as error:
        return _failed(error)
    try:
        launch.run(arguments)
    except Abort as abort:
        if not isinstance(abort.error, _EXPECTED):
            raise abort.error from abort.error.__cause__
        return _failed(abort.error)
    return 0


def _failed(error: Exception) -> int:
    print(f"jaxlm-data: error: {inert(redacted(str(error)))}", file=sys.stderr)
    return 1

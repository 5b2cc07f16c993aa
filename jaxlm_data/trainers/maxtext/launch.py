"""Runs MaxText's pretraining loop with three of its functions replaced for the while.

MaxText has no registry of input pipelines, but it looks each of these names up when it calls it.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from jaxlm_data.errors import ResumeError
from jaxlm_data.feed.batches import Batches
from jaxlm_data.trainers.maxtext import checks, states
from jaxlm_data.trainers.maxtext.feed import Abort, Feed, aborting

TESTED = "0.2.7"

# The type must be one of MaxText's. With "grain" it would save a state for each host, and with
# "synthetic" some attention kernels would ignore segments. This one needs no other setting.
_DATASET_TYPE = "dataset_type=olmo_grain"


def train(
    batches: Batches,
    arguments: Sequence[str],
    *,
    evaluation: Batches | None = None,
    unchecked_resume: bool = False,
) -> None:
    """Trains with MaxText, whose step s gets `batches[s]`, and resumes from its checkpoints.

    Call it on every host with the same global batches. MaxText starts `jax.distributed` itself.

    >>> from jaxlm_data.trainers import maxtext
    >>> batches = jd.Batches(jd.Windows(jd.Corpus.from_documents([range(999)]), 16), size=2)
    >>> settings = ["steps=20", "max_target_length=16", "per_device_batch_size=2"]
    >>> maxtext.train(batches, ["model.yml", *settings])  # doctest: +SKIP

    Args:
        batches: What to train on.
        arguments: MaxText's command line: perhaps a YAML file, and then "key=value" strings.
        evaluation: What MaxText evaluates on, from its start, every `eval_interval` steps.
        unchecked_resume: Goes on from a checkpoint's step without comparing the data before it.

    Raises:
        ImportError: MaxText is not installed, or lacks a function that is to be replaced.
        TypeError: An argument is of the wrong type.
        ValueError: MaxText's settings do not fit the batches.
        ResumeError: The checkpoint was trained on other batches, or has no state of ours.
        DataError: A batch could not be read.
    """
    evals = {} if evaluation is None else {"evaluation": evaluation}
    for name, given in {"batches": batches, **evals}.items():
        if not isinstance(given, Batches):
            raise TypeError(
                f"{name} must be Batches, not {type(given).__name__}. Write "
                "jd.Batches(rows, size), or jd.load_config(path).train."
            )
    if isinstance(arguments, str) or not all(isinstance(each, str) for each in arguments):
        raise TypeError(
            "arguments must be a list of strings, such as ['model.yml', 'steps=10'], but is "
            f"{arguments!r:.200}."
        )
    try:
        Launch(batches, evals, unchecked_resume).run(arguments)
    except Abort as abort:
        raise abort.error from abort.error.__cause__


class Launch:
    """One run of the trainer. Our own errors leave `run` inside an `Abort`."""

    def __init__(self, batches: Batches, evals: Mapping[str, Batches], unchecked: bool) -> None:
        checks.check_rows(batches, checks.TRAINING)
        self._batches, self._evals, self._unchecked = batches, evals, unchecked
        self._trainer = _module("trainers.pre_train.train", "main", "get_first_step")
        self._inputs = _module("input_pipeline.input_pipeline_interface", "create_data_iterator")
        self._saving = _module("common.checkpointing", "save_checkpoint", "wait_until_finished")
        self._sharding = _module("utils.sharding", "get_input_data_sharding")
        self._their_first_step = self._trainer.get_first_step
        self._their_save = self._saving.save_checkpoint
        self._config: Any = None
        self._manager: Any = None
        self._feeds: list[Feed] = []  # for training, and perhaps for evaluation

    def run(self, arguments: Sequence[str]) -> None:
        from absl import app

        argv = [str(self._trainer.__file__), *arguments, _DATASET_TYPE]
        try:
            with (
                _replaced(self._inputs, "create_data_iterator", self._create_data_iterator),
                _replaced(self._trainer, "get_first_step", self._get_first_step),
                _replaced(self._saving, "save_checkpoint", self._save_checkpoint),
            ):
                app.run(self._trainer.main, argv)  # which sets up MaxText's logging and flags
        except SystemExit as end:  # as `app.run` always ends
            if end.code:
                raise
        except Abort:
            if self._manager is not None:  # a checkpoint on its way to the disk is still good
                self._saving.wait_until_finished(self._manager)
            raise
        finally:
            for feed in self._feeds:
                feed.close()

    def _create_data_iterator(self, config: Any, mesh: Any) -> tuple[Feed, Feed | None]:
        """MaxText calls this before it makes or restores the model."""
        sharding_of = self._sharding.get_input_data_sharding
        with aborting():
            checks.check_training(self._batches, config)
            self._config = config
            training = Feed(self._batches, config, sharding_of(config, mesh), checks.TRAINING)
            self._feeds.append(training)
            if config.eval_interval <= 0:
                return training, None
            held_out = checks.checked_evaluation(self._evals, config)
            sharding = sharding_of(config, mesh, rules=config.logical_axis_rules_for_eval)
            evaluation = Feed(held_out, config, sharding, checks.EVALUATION)
            self._feeds.append(evaluation)
            evaluation.open(0)
            return training, evaluation

    def _get_first_step(self, *arguments: Any, **options: Any) -> int:
        """The restored model's own step is the one that counts, wherever the model came from."""
        step = self._their_first_step(*arguments, **options)
        with aborting():
            if self._config is None:
                raise _unknown_version("did not ask create_data_iterator for its data")
            if step < self._config.steps:  # or else MaxText says that the run is over
                if step and not self._unchecked:
                    self._check_past(step)
                checks.check_shapes(self._batches, self._config, checks.TRAINING, step)
                self._feeds[0].open(step)
        return step

    def _check_past(self, step: int) -> None:
        remedy = (
            f"To go on with batch {step} unchecked, give --unchecked-resume (in Python, "
            "unchecked_resume=True)."
        )
        try:
            state = states.load(self._config, step - 1)
            if self._batches.check(state) != step:
                raise ResumeError(
                    f"The state of checkpoint {step - 1} must be at step {step}, but is at step "
                    f"{state['step']}."
                )
        except ResumeError as error:
            cause = str(error).removesuffix(f" Loader(start={step}) goes on without this check.")
            raise ResumeError(f"{cause} {remedy}") from None

    def _save_checkpoint(self, manager: Any, step: int, *arguments: Any, **options: Any) -> Any:
        """Our state goes first, so no crash leaves a checkpoint without one."""
        self._manager = manager
        if jax.process_index() == 0:
            with aborting():
                states.save(self._config, step, self._batches.state(step + 1))
        return self._their_save(manager, step, *arguments, **options)


def _module(name: str, *functions: str) -> ModuleType:
    try:
        module = importlib.import_module(f"maxtext.{name}")
    except ImportError as error:
        raise ImportError(
            f"MaxText cannot be imported ({error}). On Python 3.12 or later, install it with "
            f"pip install 'maxtext[tpu]=={TESTED}' 'jax==0.12.0.1', or with [cuda12] for GPUs."
        ) from error
    for function in functions:
        if not hasattr(module, function):
            raise _unknown_version(f"has no {name}.{function}")
    return module


def _unknown_version(fault: str) -> ImportError:
    return ImportError(f"This version of MaxText {fault}. Install maxtext=={TESTED}.")


@contextlib.contextmanager
def _replaced(module: ModuleType, name: str, ours: object) -> Iterator[None]:
    theirs = getattr(module, name)
    setattr(module, name, ours)
    try:
        yield
    finally:
        setattr(module, name, theirs)

"""Runs MaxText's own trainer on our batches, from `train` or as a command.

MaxText has no registry of input pipelines. But it looks up three functions by name when it calls
them, and we replace those while it runs: the ones that make the iterators, find the first step,
and save a checkpoint.

The hard part is that MaxText fails silently. It takes any `Exception` from an iterator for the end
of the data, and it trains on ids for which it has no embedding. So our errors pass through it as
an `_Abort`, and its settings are checked against the batches before the model is made.
"""

import argparse
import contextlib
import functools
import importlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import NamedSharding

from jaxlm_data.config import load_config
from jaxlm_data.errors import ResumeError
from jaxlm_data.feed.batches import Batches
from jaxlm_data.feed.loader import Loader, LoaderIterator
from jaxlm_data.feed.model import to_maxtext
from jaxlm_data.feed.step_plan import read_step
from jaxlm_data.io.atomic import write_json
from jaxlm_data.io.text import try_json
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.objectives import Masked
from jaxlm_data.rows.span_rows import corpora_of
from jaxlm_data.rows.tree import lineage
from jaxlm_data.terminal import escape_controls
from jaxlm_data.urls import redact

_VERSION = "0.2.7"  # of MaxText, against which this is tested

# The type must be one of MaxText's. With "grain" it would save a state for each host, and with
# "synthetic" some attention kernels would ignore segments. This one needs no other setting.
_DATASET_TYPE = "dataset_type=olmo_grain"

_COLUMNS = ("tokens", "targets", "mask", "segment_ids", "positions")  # those that MaxText gets
_SAMPLE_ROWS = 32  # rows of the first batch that every host looks at before the model is made
_USER_ERRORS = (ValueError, OSError, ImportError)  # which the command prints without a traceback

# Each setting's one value that works, and what any other would do.
_REQUIRED_SETTINGS: dict[str, tuple[object, str]] = {
    "enable_rampup_batch_size": (False, "cuts batches up, so that a step is no longer a batch"),
    "reuse_example_batch": (0, "trains on the first batch for ever"),
    "expansion_factor_real_data": (-1, "changes which hosts read, which the mesh decides here"),
    "num_data_replicas_per_process": (1, "would give each replica the same batches"),
    "colocated_python_data_input": (False, "reads in other processes than this one"),
    "elastic_enabled": (False, "changes the mesh while the batches are being read"),
    "enable_diloco": (False, "shards the batch over an axis of replicas that it does not have"),
    "use_dpo": (False, "needs columns of preferences"),
    "use_multimodal": (False, "needs images"),
    "use_audio": (False, "needs audio"),
    "training_objective": ("causal_lm", "needs other columns than next-token targets"),
}


class _Mode(NamedTuple):
    """Training or evaluation, with the names of MaxText's batch-size settings for it."""

    name: str
    per_device: str
    rows_used: str
    rows_loaded: str


_TRAINING = _Mode(
    "training",
    "per_device_batch_size",
    "global_batch_size_to_train_on",
    "global_batch_size_to_load",
)

_EVALUATION = _Mode(
    "evaluation",
    "eval_per_device_batch_size",
    "global_batch_size_to_eval_on",
    "global_batch_size_to_load_eval",
)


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
        _Run(batches, evals, unchecked_resume).train(arguments)
    except _Abort as abort:
        raise abort.error from abort.error.__cause__


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. MaxText's own errors keep their tracebacks."""
    options, arguments = _make_parser().parse_known_args(argv)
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
        run = _Run(config.train, evals, options.unchecked_resume)
    except _USER_ERRORS as error:
        return _report(error)
    try:
        run.train(arguments)
    except _Abort as abort:
        if not isinstance(abort.error, _USER_ERRORS):
            raise abort.error from abort.error.__cause__
        return _report(abort.error)
    return 0


def _make_parser() -> argparse.ArgumentParser:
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


def _report(error: Exception) -> int:
    print(f"jaxlm-data: error: {escape_controls(redact(str(error)))}", file=sys.stderr)
    return 1


class _Abort(BaseException):
    """Carries an error through MaxText, which would log an `Exception` and exit with status 0."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextlib.contextmanager
def _abort_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Abort(error) from error


class _Feed:
    """The iterator that MaxText's loops take. It yields MaxText's six columns as global arrays.

    MaxText asks for it before restoring the model, so `open` gives it the first step later.
    """

    def __init__(self, batches: Batches, config: Any, sharding: NamedSharding, mode: _Mode) -> None:
        self._batches, self._config, self._sharding, self._mode = batches, config, sharding, mode
        self._loader: Loader | None = None
        self._iterator: LoaderIterator | None = None
        spare = getattr(config, mode.rows_loaded) - getattr(config, mode.rows_used)
        convert = functools.partial(_convert_batch, spare=spare)
        self._convert = jax.jit(convert, out_shardings=sharding)

    def open(self, step: int) -> None:
        """Starts reading at `step`. Every host must call it, since the hosts compare their data."""
        self._loader = Loader(self._batches, self._sharding, start=step)
        self.reset()

    def reset(self) -> None:
        """Goes back to the first step. MaxText calls it before each evaluation."""
        self.close()
        if self._loader is not None:
            self._iterator = self._loader.__iter__()
            self._iterator.start_prefetch()

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, jax.Array]:
        if self._iterator is not None and self._iterator.step >= self._iterator.stop:
            raise StopIteration
        with _abort_on_error():
            if self._iterator is None:
                raise RuntimeError("MaxText asked for a batch before it knew its first step.")
            where = f"step {self._iterator.step} of the {self._mode.name} batches"
            batch = next(self._iterator)
            columns = {name: batch[name] for name in _COLUMNS if name in batch}
            _check_values(_copy_to_host(columns), self._config, where)
            return self._convert(columns)


def _copy_to_host(columns: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
    """Copies this host's shards back, which does not wait for the step that the devices run."""
    shards = {
        name: [shard.data for shard in column.addressable_shards]
        for name, column in columns.items()
        if name != "positions"
    }
    return {name: np.concatenate(parts) for name, parts in jax.device_get(shards).items()}


def _convert_batch(columns: Mapping[str, jax.Array], spare: int) -> dict[str, jax.Array]:
    """Returns MaxText's six columns. A row without `segment_ids` becomes one segment.

    With less than one row for each device, MaxText wants `spare` more rows, which it then cuts off.
    """
    ones = jnp.ones_like(columns["tokens"])
    positions = ones * jnp.arange(ones.shape[1], dtype=ones.dtype)
    plain = {"mask": ones, "segment_ids": ones, "positions": positions}
    six = to_maxtext(plain | dict(columns))
    if spare:
        return {name: jnp.pad(column, ((0, spare), (0, 0))) for name, column in six.items()}
    return six


class _Run:
    """One run of MaxText, with our three functions. Our own errors leave it as an `_Abort`."""

    def __init__(self, batches: Batches, evals: Mapping[str, Batches], unchecked: bool) -> None:
        _check_batches(batches, _TRAINING)
        self._batches, self._evals, self._unchecked = batches, evals, unchecked
        self._trainer = _import("trainers.pre_train.train", "main", "get_first_step")
        self._inputs = _import("input_pipeline.input_pipeline_interface", "create_data_iterator")
        self._saving = _import("common.checkpointing", "save_checkpoint", "wait_until_finished")
        self._sharding = _import("utils.sharding", "get_input_data_sharding")
        self._their_first_step = self._trainer.get_first_step
        self._their_save = self._saving.save_checkpoint
        self._config: Any = None
        self._manager: Any = None
        self._feeds: list[_Feed] = []  # for training, and perhaps for evaluation

    def train(self, arguments: Sequence[str]) -> None:
        from absl import app

        argv = [str(self._trainer.__file__), *arguments, _DATASET_TYPE]
        try:
            with (
                _patch(self._inputs, "create_data_iterator", self._create_data_iterator),
                _patch(self._trainer, "get_first_step", self._get_first_step),
                _patch(self._saving, "save_checkpoint", self._save_checkpoint),
            ):
                app.run(self._trainer.main, argv)  # which sets up MaxText's logging and flags
        except SystemExit as end:  # as `app.run` always ends
            if end.code:
                raise
        except _Abort:
            if self._manager is not None:  # a checkpoint on its way to the disk is still good
                self._saving.wait_until_finished(self._manager)
            raise
        finally:
            for feed in self._feeds:
                feed.close()

    def _create_data_iterator(self, config: Any, mesh: Any) -> tuple[_Feed, _Feed | None]:
        """Checks the settings. MaxText calls this before it makes or restores the model."""
        sharding_of = self._sharding.get_input_data_sharding
        with _abort_on_error():
            _check_training(self._batches, config)
            self._config = config
            training = _Feed(self._batches, config, sharding_of(config, mesh), _TRAINING)
            self._feeds.append(training)
            if config.eval_interval <= 0:
                return training, None
            held_out = _choose_evaluation(self._evals, config)
            sharding = sharding_of(config, mesh, rules=config.logical_axis_rules_for_eval)
            evaluation = _Feed(held_out, config, sharding, _EVALUATION)
            self._feeds.append(evaluation)
            evaluation.open(0)
            return training, evaluation

    def _get_first_step(self, *arguments: Any, **options: Any) -> int:
        """Opens the batches at the restored model's step, whichever checkpoint it came from."""
        step = self._their_first_step(*arguments, **options)
        with _abort_on_error():
            if self._config is None:
                raise _version_error("did not ask create_data_iterator for its data")
            if step < self._config.steps:  # or else MaxText says that the run is over
                _check_phase_has_begun(self._batches, step)
                if step and not self._unchecked:
                    self._check_state(step)
                _check_shapes(self._batches, self._config, _TRAINING, step)
                self._feeds[0].open(step)
        return step

    def _check_state(self, step: int) -> None:
        """Checks that the restored model was trained on these batches before `step`."""
        remedy = (
            f"To go on with batch {step} unchecked, give --unchecked-resume (in Python, "
            "unchecked_resume=True)."
        )
        try:
            state = _load_state(self._config, step - 1)
            if self._batches.check(state) != step:
                raise ResumeError(
                    f"The state of checkpoint {step - 1} must be at step {step}, but is at step "
                    f"{state['step']}."
                )
        except ResumeError as error:
            cause = str(error).removesuffix(f" Loader(start={step}) goes on without this check.")
            raise ResumeError(f"{cause} {remedy}") from None

    def _save_checkpoint(self, manager: Any, step: int, *arguments: Any, **options: Any) -> Any:
        """Saves our state first, so that no crash leaves a checkpoint without one."""
        self._manager = manager
        if jax.process_index() == 0:
            with _abort_on_error():
                _save_state(self._config, step, self._batches.state(step + 1))
        return self._their_save(manager, step, *arguments, **options)


def _import(name: str, *functions: str) -> ModuleType:
    """Imports a module of MaxText, which must have these functions."""
    try:
        module = importlib.import_module(f"maxtext.{name}")
    except ImportError as error:
        raise ImportError(
            f"MaxText cannot be imported ({error}). On Python 3.12 or later, install it with "
            f"pip install 'maxtext[tpu]=={_VERSION}' 'jax==0.12.0.1', or with [cuda12] for GPUs."
        ) from error
    for function in functions:
        if not hasattr(module, function):
            raise _version_error(f"has no {name}.{function}")
    return module


def _version_error(fault: str) -> ImportError:
    return ImportError(f"This version of MaxText {fault}. Install maxtext=={_VERSION}.")


@contextlib.contextmanager
def _patch(module: ModuleType, name: str, ours: object) -> Iterator[None]:
    theirs = getattr(module, name)
    setattr(module, name, ours)
    try:
        yield
    finally:
        setattr(module, name, theirs)


def _state_path(checkpoints: str, checkpoint: int) -> str:
    """Returns the one file, for any number of hosts, that holds our state for a checkpoint.

    Checkpoint k is written after step k, so its state is that of step k + 1. The file lies beside
    the checkpoints' folder, since Orbax may take a file inside it for an unfinished checkpoint.
    """
    return f"{checkpoints.rstrip('/')}-jaxlm-data/{checkpoint}.json"


def _save_state(config: Any, checkpoint: int, state: dict[str, Any]) -> None:
    """Replaces any state that a run left when it died before finishing this checkpoint."""
    path = _state_path(config.checkpoint_dir, checkpoint)
    epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
    if "://" in path:  # an object appears whole or not at all
        epath.Path(path).write_text(json.dumps(state))
    else:
        write_json(Path(path), state)


def _load_state(config: Any, checkpoint: int) -> dict[str, Any]:
    """Reads a checkpoint's state, from this run or else from that of `load_full_state_path`.

    MaxText looks for the checkpoint itself in the same order.

    Raises:
        ResumeError: There is no such state, or it is damaged.
    """
    folders = [config.checkpoint_dir] if config.checkpoint_dir else []
    if found := re.fullmatch(r"(.+)/\d+(/items)?/*", config.load_full_state_path or ""):
        folders.append(found[1])
    paths = [_state_path(folder, checkpoint) for folder in folders]
    for path in paths:
        if epath.Path(path).exists():
            state = try_json(epath.Path(path).read_bytes())
            if not isinstance(state, dict):
                raise ResumeError(f"The state in {path} is damaged: it is not a JSON object.")
            return state
    raise ResumeError(
        f"MaxText restored checkpoint {checkpoint}, but there is no state of its data at {paths}. "
        "If the checkpoints were moved, move that folder with them."
    )


# Whether MaxText's settings fit the batches. Each check raises `ValueError`, with a remedy.


def _check_batches(batches: Batches, mode: _Mode) -> None:
    """Refuses batches that no settings would fit."""
    schedule, subject = batches.schedule, f"The {mode.name} batches"
    if schedule.microbatches:
        remedy = "Leave that out."
        if mode is _TRAINING:
            remedy = f"Leave that out, and set gradient_accumulation_steps={schedule.microbatches}."
        raise ValueError(
            f"{subject} have microbatches={schedule.microbatches}, but MaxText takes whole "
            f"batches. {remedy}"
        )
    if schedule.buckets:
        raise ValueError(
            f"{subject} have buckets, but MaxText takes only its max_target_length. Leave them out."
        )
    if schedule.hosts > 1:
        raise ValueError(
            f"{subject} are one of {schedule.hosts} shards, but MaxText's mesh picks each host's "
            "rows. Leave out .shard()."
        )
    columns = schedule.columns()
    is_masked = any(isinstance(part, Masked) for part in lineage(batches.rows))
    if is_masked or "encoder_tokens" in columns or not {"tokens", "targets"} <= columns.keys():
        found = "are Masked" if is_masked else f"have the columns {list(columns)}"
        raise ValueError(
            f"{subject} {found}, but MaxText trains a decoder to predict next tokens. Use Windows, "
            "Packed or Examples, with their targets."
        )
    unread = [name for name in columns if name.endswith(("mask", "masks", "weights"))]
    if unread and "mask" not in columns:
        raise ValueError(
            f"{subject} have {unread[0]!r} but no 'mask', so MaxText would score every token. "
            "Name it 'mask', with map or with columns=."
        )
    for name in _COLUMNS:
        if name in columns:
            shape, dtype = columns[name]
            if dtype != np.int32 or len(shape) != 2 or shape != columns["tokens"][0]:
                raise ValueError(
                    f"{subject} have {name!r} as {dtype} of shape {shape}, but MaxText takes one "
                    "integer for each token, and has no fractional weights. Change it with map."
                )


def _check_training(batches: Batches, config: Any) -> None:
    """Checks the settings that do not depend on the step at which the run resumes."""
    for name, (needed, effect) in _REQUIRED_SETTINGS.items():
        value = getattr(config, name, needed)
        if value != needed:
            raise ValueError(
                f"MaxText's {name}={value} cannot be used with these batches: it {effect}. Set "
                f"{name}={str(needed).lower()}."
            )
    if config.steps > len(batches):
        raise ValueError(
            f"MaxText has steps={config.steps}, but the training batches end after {len(batches)}. "
            f"Set steps={len(batches)}, or give the batches more steps."
        )
    if not _find_shape_changes(batches, batches.schedule.start, config.steps):
        _check_shapes(batches, config, _TRAINING, batches.schedule.start)
    _check_vocabulary(batches, config, _TRAINING)


def _check_phase_has_begun(batches: Batches, step: int) -> None:
    if step < (start := batches.schedule.start):
        raise ValueError(
            f"MaxText begins at step {step}, but these batches are a later phase, from step "
            f"{start} on. Have it restore checkpoint {start - 1} with its step: keep the run's "
            "run_name and base_output_directory, or give load_full_state_path."
        )


def _choose_evaluation(evals: Mapping[str, Batches], config: Any) -> Batches:
    """Returns the one evaluation set, after checking it against MaxText's settings."""
    if not evals:
        raise ValueError(
            f"MaxText has eval_interval={config.eval_interval}, but there is nothing to evaluate "
            "on. Add evals to the config (in Python, evaluation=), or set eval_interval=-1."
        )
    if len(evals) > 1:
        raise ValueError(
            f"MaxText evaluates on one set, but the config has {list(evals)}. Choose one, as in "
            f"--eval {next(iter(evals))}."
        )
    (batches,) = evals.values()
    _check_batches(batches, _EVALUATION)
    if len(batches) == ENDLESS and config.eval_steps <= 0:
        raise ValueError(
            f"The evaluation batches never end, and MaxText has eval_steps={config.eval_steps}. "
            "Set it to the number of batches to evaluate on."
        )
    _check_shapes(batches, config, _EVALUATION, 0)
    _check_vocabulary(batches, config, _EVALUATION)
    return batches


def _check_shapes(batches: Batches, config: Any, mode: _Mode, first: int) -> None:
    """Checks the batches' shape from step `first` on. A resumed run may have had another before."""
    rows, length = _shape_at(batches, first)
    stop = config.steps if mode is _TRAINING else len(batches)
    if changes := _find_shape_changes(batches, first, stop):
        remedy = "Give them one batch size and one length."
        if mode is _TRAINING:
            remedy = (
                f"Set steps={changes[0]}, and then resume with the settings for the new shape. "
                f"Give both learning_rate_schedule_steps={config.learning_rate_schedule_steps}."
            )
        raise ValueError(
            f"The {mode.name} batches change from {(rows, length)} to "
            f"{_shape_at(batches, changes[0])} at step {changes[0]}, but MaxText compiles one "
            f"shape for a run. {remedy}"
        )
    if length != config.max_target_length:
        raise ValueError(
            f"The {mode.name} rows have length {length}, but MaxText has max_target_length="
            f"{config.max_target_length}. Set max_target_length={length}, or change the rows."
        )
    theirs = getattr(config, mode.rows_used)
    if rows != theirs:
        raise ValueError(
            f"The {mode.name} batches have {rows} rows, but MaxText takes {theirs} a step, with "
            f"{mode.per_device}={getattr(config, mode.per_device):g}. "
            f"{_suggest_batch_size(config, mode, rows)}"
        )


def _shape_at(batches: Batches, step: int) -> tuple[int, int]:
    (rows,) = batches.schedule.leading_shape(step)
    return rows, batches.rows.shapes["tokens"][0] // batches.schedule.pieces.at(step)


def _find_shape_changes(batches: Batches, first: int, stop: int) -> list[int]:
    """Returns the steps before `stop` at which batches take another shape than at `first`."""
    steps = [step for step in batches.schedule.shape_changes() if first < step < stop]
    return [step for step in steps if _shape_at(batches, step) != _shape_at(batches, first)]


def _suggest_batch_size(config: Any, mode: _Mode, rows: int) -> str:
    rounds = config.gradient_accumulation_steps if mode is _TRAINING else 1
    places = config.num_target_devices * rounds
    ours = f"the batch size to {getattr(config, mode.rows_used)}"
    if rows % places == 0 or (places % rows == 0 and rows % rounds == 0):
        return f"Set {mode.per_device}={rows / places:.17g}, or {ours}."
    return f"Set {ours}, or use a number of devices that divides {rows}."


def _check_vocabulary(batches: Batches, config: Any, mode: _Mode) -> None:
    """Checks that the model has an embedding for every id. It may have more, from rounding up."""
    records = [record for corpus in corpora_of(batches.rows) for record in corpus.tokenizers]
    of_folders = (record for record in records if record["folder"])
    largest = max(of_folders, key=lambda record: record["vocab_size"] or 0, default=None)
    if largest and (largest["vocab_size"] or 0) > config.vocab_size:
        raise ValueError(
            f"{largest['folder']} was tokenized with a vocabulary of {largest['vocab_size']}, but "
            f"MaxText has vocab_size={config.vocab_size}. Set vocab_size={largest['vocab_size']} "
            "or more, or prepare the data with the model's tokenizer."
        )
    first = batches.schedule.start
    sample = read_step(
        batches.schedule, first, np.arange(min(_SAMPLE_ROWS, _shape_at(batches, first)[0]))
    )
    _check_values(sample, config, f"the first {mode.name} rows")


def _check_values(columns: Mapping[str, np.ndarray], config: Any, where: str) -> None:
    """Refuses ids and segments that do not fit the model, which MaxText would not notice."""
    scored = columns["targets"][columns["mask"] != 0] if "mask" in columns else columns["targets"]
    for ids in (columns["tokens"], scored):
        if ids.min(initial=0) < 0:
            raise ValueError(
                f"There is the negative id {ids.min()} in {where}. Check the corpus's dtype, and "
                "give ignored targets a mask of 0."
            )
        if ids.max(initial=0) >= config.vocab_size:
            raise ValueError(
                f"There is the id {ids.max()} in {where}, but MaxText has vocab_size="
                f"{config.vocab_size}. Set vocab_size to that of the data's tokenizer, which is at "
                f"least {int(ids.max()) + 1}."
            )
    segments = int(columns["segment_ids"].max()) if "segment_ids" in columns else 1
    if segments > 1 and not config.packing:
        raise ValueError(
            f"A row has {segments} segments in {where}, but with packing=false some of MaxText's "
            "kernels take a row for one. Set packing=true."
        )
    if 0 < (config.max_segments_per_seq or 0) < segments:
        raise ValueError(
            f"A row has {segments} segments in {where}, but MaxText has max_segments_per_seq="
            f"{config.max_segments_per_seq}. Raise it to {segments} or more."
        )


if __name__ == "__main__":
    sys.exit(main())

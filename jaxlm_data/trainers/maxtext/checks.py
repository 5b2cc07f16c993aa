"""Whether MaxText's settings fit the batches. Each function raises `ValueError` if they do not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlm_data.feed.batches import Batches
from jaxlm_data.order.steps import at_step
from jaxlm_data.rows.base import ENDLESS
from jaxlm_data.rows.lineage import lineage
from jaxlm_data.rows.objectives import Masked
from jaxlm_data.rows.span_rows import corpora_of

COLUMNS = ("tokens", "targets", "mask", "segment_ids", "positions")
_SAMPLE = 32  # rows of the first batch that every host looks at before the model is made


class Use(NamedTuple):
    """Training or evaluation, and the names of MaxText's settings for it."""

    name: str
    per_device: str
    rows_used: str
    rows_loaded: str


TRAINING = Use(
    "training",
    "per_device_batch_size",
    "global_batch_size_to_train_on",
    "global_batch_size_to_load",
)
EVALUATION = Use(
    "evaluation",
    "eval_per_device_batch_size",
    "global_batch_size_to_eval_on",
    "global_batch_size_to_load_eval",
)

# Each setting's one value that works, and what any other would do.
_NEEDED: dict[str, tuple[object, str]] = {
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


def check_rows(batches: Batches, use: Use) -> None:
    """Refuses batches that no settings would fit."""
    schedule, subject = batches.schedule, f"The {use.name} batches"
    if schedule.microbatches:
        remedy = "Leave that out."
        if use is TRAINING:
            remedy = f"Leave that out, and set gradient_accumulation_steps={schedule.microbatches}."
        raise ValueError(
            f"{subject} have microbatches={schedule.microbatches}, but MaxText takes whole "
            f"batches. {remedy}"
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
    for name in COLUMNS:
        if name in columns:
            shape, dtype = columns[name]
            if dtype != np.int32 or len(shape) != 2 or shape != columns["tokens"][0]:
                raise ValueError(
                    f"{subject} have {name!r} as {dtype} of shape {shape}, but MaxText takes one "
                    "integer for each token, and has no fractional weights. Change it with map."
                )


def check_training(batches: Batches, config: Any) -> None:
    """Checks all that does not depend on the step at which the run resumes."""
    for name, (needed, effect) in _NEEDED.items():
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
    if not _changes(batches, 0, config.steps):
        check_shapes(batches, config, TRAINING, 0)
    _check_vocabulary(batches, config, TRAINING)


def checked_evaluation(evals: Mapping[str, Batches], config: Any) -> Batches:
    """Returns the one set to evaluate on."""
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
    check_rows(batches, EVALUATION)
    if len(batches) == ENDLESS and config.eval_steps <= 0:
        raise ValueError(
            f"The evaluation batches never end, and MaxText has eval_steps={config.eval_steps}. "
            "Set it to the number of batches to evaluate on."
        )
    check_shapes(batches, config, EVALUATION, 0)
    _check_vocabulary(batches, config, EVALUATION)
    return batches


def _shape(batches: Batches, step: int) -> tuple[int, int]:
    (rows,) = batches.schedule.leading_shape(step)
    return rows, batches.rows.shapes["tokens"][0] // at_step(batches.schedule.pieces, step)


def _changes(batches: Batches, first: int, stop: int) -> list[int]:
    """The steps of a stretch at which the shape may come to differ from that at its start."""
    steps = [step for step in batches.schedule.shape_changes() if first < step < stop]
    return [step for step in steps if _shape(batches, step) != _shape(batches, first)]


def check_shapes(batches: Batches, config: Any, use: Use, first: int) -> None:
    """Checks the steps from `first` on. Those before it may have had another shape."""
    rows, length = _shape(batches, first)
    if changes := _changes(batches, first, config.steps if use is TRAINING else len(batches)):
        remedy = "Give them one batch size and one length."
        if use is TRAINING:
            remedy = (
                f"Set steps={changes[0]}, and then resume with the settings for the new shape. "
                f"Give both learning_rate_schedule_steps={config.learning_rate_schedule_steps}."
            )
        raise ValueError(
            f"The {use.name} batches change from {(rows, length)} to {_shape(batches, changes[0])} "
            f"at step {changes[0]}, but MaxText compiles one shape for a run. {remedy}"
        )
    if length != config.max_target_length:
        raise ValueError(
            f"The {use.name} rows have length {length}, but MaxText has max_target_length="
            f"{config.max_target_length}. Set max_target_length={length}, or change the rows."
        )
    theirs = getattr(config, use.rows_used)
    if rows != theirs:
        raise ValueError(
            f"The {use.name} batches have {rows} rows, but MaxText takes {theirs} a step, with "
            f"{use.per_device}={getattr(config, use.per_device):g}. {_resize(config, use, rows)}"
        )


def _resize(config: Any, use: Use, rows: int) -> str:
    rounds = config.gradient_accumulation_steps if use is TRAINING else 1
    places = config.num_target_devices * rounds
    ours = f"the batch size to {getattr(config, use.rows_used)}"
    if rows % places == 0 or (places % rows == 0 and rows % rounds == 0):
        return f"Set {use.per_device}={rows / places:.17g}, or {ours}."
    return f"Set {ours}, or use a number of devices that divides {rows}."


def _check_vocabulary(batches: Batches, config: Any, use: Use) -> None:
    """A model's vocabulary may be the larger, since it is often rounded up."""
    records = [record for corpus in corpora_of(batches.rows) for record in corpus.tokenizers]
    largest = max(records, key=lambda record: record["vocab_size"] or 0, default=None)
    if largest and (largest["vocab_size"] or 0) > config.vocab_size:
        raise ValueError(
            f"{largest['folder']} was tokenized with a vocabulary of {largest['vocab_size']}, but "
            f"MaxText has vocab_size={config.vocab_size}. Set vocab_size={largest['vocab_size']} "
            "or more, or prepare the data with the model's tokenizer."
        )
    sample = batches.schedule.read(0, np.arange(min(_SAMPLE, _shape(batches, 0)[0])))
    check_values(sample, config, f"the first {use.name} rows")


def check_values(columns: Mapping[str, np.ndarray], config: Any, where: str) -> None:
    """MaxText would train on an id that it has no embedding for, and say nothing."""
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

"""Fine-tuning with Tunix's trainer. Run again with more steps, it resumes from its checkpoint.

python examples/tunix_sft.py FOLDER STEPS
"""

import sys
from pathlib import Path

import optax
from flax import nnx
from flax_nnx import LENGTH, Model, loss_of
from orbax.checkpoint import v1 as ocp
from tunix.sft import checkpoint_options, hooks, peft_trainer

import jaxlm_data as jd


class Trainer(peft_trainer.PeftTrainer):
    """Keeps the batches' state in each checkpoint, and refuses one that had another past."""

    def __init__(self, batches: jd.Batches, *arguments: object) -> None:
        super().__init__(*arguments)
        self.batches = batches
        if self.train_steps:
            batches.check(self._restored_custom_metadata["data"])
        self.with_data_hooks(Feed(jd.Loader(batches, start=self.iter_steps)))

    def custom_checkpoint_metadata(self) -> dict:
        return {"data": self.batches.state(self.iter_steps)}


class Feed(hooks.DataHooks):
    """Without a hook, Tunix resumes by reading every past batch again."""

    def __init__(self, loader: jd.Loader) -> None:
        self.iterator = iter(loader)

    def load_next_train_batch(self, trainer: Trainer) -> dict | None:
        return next(self.iterator, None)

    def load_next_eval_batch(self, trainer: Trainer) -> None:
        return None  # there is no evaluation set here


def main(folder: Path, steps: int) -> None:
    records = [{"prompt": f"What is {n} + 1?", "completion": f" {n + 1}"} for n in range(500)]
    rows = jd.Packed(jd.tokenize(records, "bytes", task="completion"), LENGTH)
    train = jd.Batches(rows.shuffle(seed=0).repeat(), size=8, steps=steps)

    # Tunix leaves the metadata out of a checkpoint that it adds on closing, so the last step must
    # be one that it saves anyway.
    every = ocp.training.save_decision_policies.SpecificStepsPolicy([*range(10, steps, 10), steps])
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=steps,
        max_steps=steps,
        checkpoint_root_directory=str(folder),
        checkpointing_options=checkpoint_options.TunixCheckpointingOptions(
            save_decision_policy=every
        ),
    )
    model = Model(nnx.Rngs(0))
    trainer = Trainer(train, model, optax.adam(1e-2), config)
    trainer.with_gen_model_input_fn(lambda batch: {"batch": batch}).with_loss_fn(loss_of)

    print(f"step {trainer.train_steps}: loss {loss_of(model, train[0]):.6f} on the first batch")
    trainer.train([])  # the hook gives the batches
    print(f"step {trainer.train_steps}: loss {loss_of(model, train[0]):.6f} on the first batch")


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdecimal():
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]))

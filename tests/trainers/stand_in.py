"""A stand-in for MaxText that calls the adapter in the same order, and trains nothing."""

import itertools
import sys
from types import SimpleNamespace

import jax
import numpy as np
from absl import app
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class MaxText:
    """Keeps the batches that it got. Its checkpoints are a list of their numbers."""

    def __init__(self, monkeypatch, folder):
        self.checkpoints, self.trained, self.evaluated, self.waited = [], {}, [], False
        self.dies_saving = None
        self.config = SimpleNamespace(
            steps=6,
            learning_rate_schedule_steps=6,
            max_target_length=4,
            vocab_size=1000,
            packing=True,
            max_segments_per_seq=-1,
            num_target_devices=1,
            gradient_accumulation_steps=1,
            per_device_batch_size=2.0,
            global_batch_size_to_train_on=2,
            global_batch_size_to_load=2,
            eval_interval=-1,
            eval_steps=-1,
            eval_per_device_batch_size=2.0,
            global_batch_size_to_eval_on=2,
            global_batch_size_to_load_eval=2,
            logical_axis_rules_for_eval=(),
            checkpoint_dir=f"{folder}/run/checkpoints/",
            load_full_state_path="",
        )
        self.trainer = SimpleNamespace(
            __file__="train.py",
            main=self.main,
            get_first_step=lambda model, state: max(self.checkpoints, default=-1) + 1,
        )
        self.inputs = SimpleNamespace(create_data_iterator=None)
        self.saving = SimpleNamespace(save_checkpoint=self.save, wait_until_finished=self.wait)
        modules = {
            "trainers.pre_train.train": self.trainer,
            "input_pipeline.input_pipeline_interface": self.inputs,
            "common.checkpointing": self.saving,
            "utils.sharding": SimpleNamespace(get_input_data_sharding=self.sharding),
        }
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, f"maxtext.{name}", module)
        # The real one would take over this process's logging.
        monkeypatch.setattr(app, "run", lambda main, argv: sys.exit(main(argv)))

    def set(self, **settings):
        vars(self.config).update(settings)

    def sharding(self, config, mesh, rules=None):
        return NamedSharding(mesh, PartitionSpec("data", None))

    def save(self, manager, step, state):
        if step == self.dies_saving:
            raise KeyboardInterrupt
        self.checkpoints.append(step)

    def wait(self, manager):
        self.waited = True

    def main(self, argv):
        self.arguments, self.trained, config = argv[1:], {}, self.config
        mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
        training, evaluation = self.inputs.create_data_iterator(config, mesh)
        for step in range(self.trainer.get_first_step(None, None), config.steps):
            try:
                self.trained[step] = jax.device_get(next(training))
            except Exception:  # as MaxText does
                return
            if step % 2 == 0:
                self.saving.save_checkpoint("manager", step, None)
            if evaluation and step % config.eval_interval == 0:
                evaluation.reset()
                most = config.eval_steps if config.eval_steps > 0 else None
                self.evaluated.append(jax.device_get(list(itertools.islice(evaluation, most))))

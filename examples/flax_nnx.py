"""A Flax NNX training loop. Run again with more steps, it resumes from its checkpoint.

python examples/flax_nnx.py FOLDER STEPS
"""

import sys
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlm_data as jd

VOCABULARY, LENGTH, WIDTH = 257, 64, 32


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, batch: dict) -> jax.Array:
        x = self.tokens(batch["tokens"]) + self.positions(batch["positions"])
        return self.head(x + self.attention(x, mask=jd.causal_mask(batch["segment_ids"])))


def loss_of(model: Model, batch: dict) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["targets"])
    return (losses * batch["mask"]).sum() / batch["mask"].sum().clip(1)


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, batch: dict) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


def main(folder: Path, steps: int) -> None:
    corpus = jd.tokenize([{"text": f"{n} squared is {n * n}."} for n in range(500)], "bytes")
    rows = jd.Packed(corpus, LENGTH).shuffle(seed=0).repeat()
    train = jd.Batches(rows, size=8 * jax.device_count(), steps=steps)

    mesh = Mesh(jax.devices(), ("data",))
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    trained = (model, optimizer)
    nnx.update(trained, jax.device_put(nnx.state(trained), NamedSharding(mesh, P())))

    with ocp.CheckpointManager(folder) as checkpoints:
        state = None
        if checkpoints.latest_step() is not None:
            wanted = ocp.args.Composite(
                model=ocp.args.StandardRestore(nnx.state(trained)), data=ocp.args.JsonRestore()
            )
            saved = checkpoints.restore(checkpoints.latest_step(), args=wanted)
            nnx.update(trained, saved.model)
            state = saved.data

        with iter(jd.Loader(train, NamedSharding(mesh, P("data")), state=state)) as batches:
            for batch in batches:
                loss = train_step(model, optimizer, batch)
                print(f"step {batches.step - 1}: loss {loss:.6f}")
                if batches.step % 10 == 0 or batches.step == steps:
                    both = ocp.args.Composite(
                        model=ocp.args.StandardSave(nnx.state(trained)),
                        data=ocp.args.JsonSave(batches.get_state()),
                    )
                    checkpoints.save(batches.step, args=both)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdecimal():
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]))

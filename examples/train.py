"""Trains a small transformer on a blend of corpora, data-parallel, and scores held-out text.

It reports the loss, the tokens seen and the bits per byte of each leaf of the blend, and the
loader's metrics. With no data it makes its own. `launch.py` runs it as any number of processes.
"""

import argparse
import functools
import json
import math
import tempfile
from pathlib import Path

import demo_data
import jax
import launch
import model
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jaxlm_data as jd

optimizer = optax.adamw(3e-3)


def load_data(args: argparse.Namespace) -> tuple[jd.Batches, dict[str, jd.Batches], int | None]:
    """Returns the training batches, the held-out sets by name, and the vocabulary's size."""
    if args.data[0].suffix in (".yaml", ".yml"):
        config = jd.load_config(args.data[0], leaf=True)
        return config.train, config.evals, args.vocab_size or config.vocab_size
    vocab_size = args.vocab_size or 1 + max(int(jd.Corpus(path)[:].max()) for path in args.data)
    sources, held_out = [], {}
    for path in args.data:
        corpus = jd.Corpus(path, eos_id=vocab_size - 1)
        kind = jd.Packed if args.packed else jd.Windows
        train, valid = corpus.split(95, 5, by="content")  # which holds when the corpus grows
        sources.append(kind(train, args.length).shuffle(seed=0))
        windows = jd.Windows(valid, args.length, overlap=args.length // 4)
        held_out[path.name] = jd.Batches(windows, args.batch_size)  # scores each token once
    mix = jd.Mixture(sources, weights=[math.sqrt(len(rows)) for rows in sources], leaf=True)
    return jd.Batches(mix, args.batch_size, steps=args.steps), held_out, vocab_size


@functools.partial(jax.jit, static_argnums=2)
def train_step(state: dict, batch: dict, leaves: int) -> tuple[dict, jax.Array, jax.Array]:
    """Also returns the summed loss and the scored tokens of each leaf, and a checksum."""

    def mean_loss(params: dict) -> tuple[jax.Array, jax.Array]:
        losses = model.token_losses(params, batch)
        return losses.sum() / batch["mask"].sum().clip(1), losses

    grads, losses = jax.grad(mean_loss, has_aux=True)(state["params"])
    updates, moments = optimizer.update(grads, state["moments"], state["params"])
    state = {"params": optax.apply_updates(state["params"], updates), "moments": moments}
    by_row = jax.numpy.stack([losses.sum(-1), batch["mask"].sum(-1)], -1)
    by_leaf = jax.ops.segment_sum(by_row, batch["leaf"], leaves)
    checksum = (batch["tokens"] * batch["mask"]).ravel() @ jax.numpy.arange(batch["tokens"].size)
    return state, by_leaf, checksum


@jax.jit
def score(params: dict, batch: dict) -> jax.Array:
    return jax.numpy.stack([model.token_losses(params, batch).sum(), batch["mask"].sum()])


def bytes_per_token(batches: jd.Batches) -> dict[str, float | None]:
    """For each leaf, as `prepare` counted it. Other corpora do not record their text's size."""
    return {leaf: facts["bytes_per_token"] for leaf, facts in jd.plan(batches)["sources"].items()}


def measures(loss: float, tokens: float, token_bytes: float | None) -> dict[str, float]:
    """Turns a summed loss into a mean, and into bits per byte where the bytes are known."""
    mean = float(loss / tokens)
    bits = {"bits_per_byte": mean / math.log(2) / token_bytes} if token_bytes else {}
    return {"loss": mean, **bits}


def evaluate(params: dict, held_out: dict[str, jd.Batches], sharding: NamedSharding) -> dict:
    results = {}
    for name, valid in held_out.items():
        batches = jd.Loader(valid, sharding, pad=True)
        loss, tokens = sum(np.float64(score(params, batch)) for batch in batches)
        sizes = set(bytes_per_token(valid).values())
        results[name] = measures(loss, tokens, sizes.pop() if len(sizes) == 1 else None)
        bits = results[name].get("bits_per_byte")
        if jax.process_index() == 0:
            tqdm.write(
                f"{name}: perplexity {math.exp(loss / tokens):.2f} on {tokens:.0f} held-out tokens"
                + (f", {bits:.3f} bits per byte" if bits else "")
            )
    return results


def main(args: argparse.Namespace) -> None:
    train, held_out, vocab_size = load_data(args)
    if vocab_size is None:
        raise SystemExit("These corpora record no tokenizer. Give --vocab-size.")
    mesh, leader = Mesh(np.array(jax.devices()), ("data",)), jax.process_index() == 0
    by_rows = NamedSharding(mesh, P("data"))
    params = model.init(jax.random.key(0), vocab_size)
    state = {"params": params, "moments": optimizer.init(params)}
    state = jax.jit(lambda same: same, out_shardings=NamedSharding(mesh, P()))(
        jax.device_get(state)
    )

    batches, saver = iter(jd.Loader(train, by_rows, pad=True)), None
    if args.checkpoints:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
        saver = ocp.CheckpointManager(args.checkpoints.absolute(), options=options)
        if saver.latest_step() is not None:
            items = {"model": ocp.args.StandardRestore(state), "data": ocp.args.JsonRestore()}
            saved = saver.restore(saver.latest_step(), args=ocp.args.Composite(**items))
            state = saved.model
            batches.set_state(saved.data)  # refuses if the past would differ

    if batches.step == len(train):
        evaluate(state["params"], held_out, by_rows)
    leaves = bytes_per_token(train)
    bar = tqdm(batches, total=len(train), initial=batches.step, disable=not leader, mininterval=1)
    for batch in bar:
        state, by_leaf, checksum = train_step(state, batch, len(leaves))
        by_leaf, seen = np.float64(by_leaf), batches.batches.tokens_seen(batches.step)
        loss = by_leaf[:, 0].sum() / max(by_leaf[:, 1].sum(), 1)
        tokens, waited = f"{sum(seen.values()):,}", f"{batches.waited:.1f}s"
        bar.set_postfix(loss=f"{loss:.3f}", tokens=tokens, waited=waited, refresh=False)
        line = {"step": batches.step - 1, "loss": loss, "checksum": int(checksum), "leaves": {}}
        line["loader"] = batches.metrics()  # this host's
        for (leaf, token_bytes), (summed, scored) in zip(leaves.items(), by_leaf, strict=True):
            in_batch = measures(summed, scored, token_bytes) if scored else {}
            line["leaves"][leaf] = {"tokens_seen": seen[leaf], **in_batch}
        if batches.step == len(train) or (args.eval_every and batches.step % args.eval_every == 0):
            line["evals"] = evaluate(state["params"], held_out, by_rows)
        if args.log and leader:
            with args.log.open("a") as log:
                print(json.dumps(line), file=log)
        if saver and batches.step % args.save_every == 0:
            data = ocp.args.JsonSave(batches.get_state())
            items = {"model": ocp.args.StandardSave(state), "data": data}
            saver.save(batches.step, args=ocp.args.Composite(**items))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*", type=Path, help="corpora, or one config (.yaml)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--packed", action="store_true", help="the last id ends a document")
    parser.add_argument("--vocab-size", type=int, help="saves reading the corpora to find it")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--eval-every", type=int, help="steps (default: only at the end)")
    parser.add_argument("--log", type=Path, help="appends a line of JSON for each step")
    arguments = parser.parse_args()
    launch.join()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.data = arguments.data or demo_data.write_corpora(Path(scratch))
        main(arguments)

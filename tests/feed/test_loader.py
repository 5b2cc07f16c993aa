import gc
import operator
import threading
import time

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxlm_data as jd
from tests.helpers import numbered


def first(batch):
    return int(batch["tokens"][0, 0])


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxlm_data")]


@pytest.mark.parametrize("prefetch", [0, 1, 4])
@pytest.mark.parametrize("kind", [OSError, StopIteration])
def test_an_error_comes_at_its_own_step_and_nothing_is_skipped(prefetch, kind):
    broken = {3, 4}

    def flaky(rows):
        if first(rows) in broken:
            raise kind("disk")
        return rows

    batches = iter(jd.Loader(jd.Batches(numbered(8).map(flaky), 1), start=1, prefetch=prefetch))
    assert [first(next(batches)) for _ in range(2)] == [1, 2]
    for _ in range(2):
        with pytest.raises((OSError, RuntimeError), match="disk|step 3 raised StopIteration"):
            next(batches)
        assert batches.get_state()["step"] == 3
    broken.clear()
    assert list(map(first, batches)) == [3, 4, 5, 6, 7]


def test_prefetch_is_bounded_and_threads_stop():
    gc.collect()
    seen = []
    rows = numbered(99).map(lambda rows: seen.append(first(rows)) or rows)
    loader = jd.Loader(jd.Batches(rows, 1), prefetch=3)
    batches = iter(loader)
    next(batches)
    time.sleep(0.1)
    assert max(seen) <= 3 and threads()
    batches.close()
    batches.close()
    assert not threads()
    with pytest.raises(ValueError, match=r"closed.*iter\(loader\)"):
        next(batches)
    assert first(next(iter(loader))) == 0
    assert not threads()


def test_batches_are_never_reused():
    sharding = jax.numpy.zeros(1).sharding
    kept = list(jd.Loader(jd.Batches(numbered(4096), 64), sharding))
    assert isinstance(kept[0]["tokens"], jax.Array)
    assert np.concatenate([batch["tokens"] for batch in kept]).ravel().tolist() == list(range(4096))


def test_it_composes_with_grain():
    dataset = jd.Loader(jd.Batches(numbered(9), 1)).map(first)
    batches = iter(grain.experimental.ThreadPrefetchIterDataset(dataset, prefetch_buffer_size=2))
    next(batches)
    state = batches.get_state()
    assert list(batches) == list(range(1, 9))
    batches.set_state(state)
    assert next(batches) == 1
    batches.close()


def test_orbax_both_ways(tmp_path):
    loader = jd.Loader(jd.Batches(numbered(9), 1))
    with iter(loader) as batches, iter(loader) as resumed:
        next(batches), next(batches)
        saver = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        both = {
            "a": ocp.args.JsonSave(batches.get_state()),
            "b": grain.checkpoint.CheckpointSave(batches),
        }
        saver.save(tmp_path / "step", args=ocp.args.Composite(**both))
        both = {"a": ocp.args.JsonRestore(), "b": grain.checkpoint.CheckpointRestore(resumed)}
        state = saver.restore(tmp_path / "step", args=ocp.args.Composite(**both)).a
        assert (
            first(next(resumed)) == first(next(iter(jd.Loader(loader.batches, state=state)))) == 2
        )


def test_a_finite_loader_has_a_length():
    train = jd.Batches(numbered(20), 2)
    loaders = [jd.Loader(train), jd.Loader(train, start=3), jd.Loader(train, state=train.state(10))]
    assert [len(each) for each in loaders] == [sum(1 for _ in each) for each in loaders]
    assert all(loaders) and len(loaders[1].map(dict)) == 7
    endless = jd.Loader(jd.Batches(numbered(20).repeat(), 2))
    assert endless and operator.length_hint(endless, -1) == -1


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt, StopIteration])
def test_a_mapped_iterator_is_whole_and_loses_no_batch_to_an_error(error):
    errors, threads = [error], set()

    class Doubled(grain.transforms.Map):
        def map(self, batch):
            threads.add(threading.current_thread())
            batch["tokens"] *= 2
            if batch["tokens"][0, 0] == 2 and errors:
                raise errors.pop()
            return batch

    mix = jd.Mixture([numbered(9), numbered(9, 100)], [1, 0])
    loader = jd.Loader(jd.Batches(mix, 1, steps=4)).map(Doubled())
    with iter(loader.map(lambda batch: batch["tokens"].item())) as iterator:
        assert next(iterator) == 0
        with pytest.raises(RuntimeError if error is StopIteration else error):
            next(iterator)
        assert iterator.step == iterator.get_state()["step"] == iterator.metrics()["rows"] == 1
        assert next(iterator) == 2
        iterator.reweight([0, 1])
        assert list(iterator) == [200, 202] and iterator.waited > 0
    assert threads == {threading.current_thread()}

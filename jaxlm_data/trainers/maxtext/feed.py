"""The iterator that MaxText's loops take."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxlm_data.feed.batches import Batches
from jaxlm_data.feed.loader import Loader, LoaderIterator
from jaxlm_data.feed.model import to_maxtext
from jaxlm_data.trainers.maxtext import checks


class Abort(BaseException):
    """Carries an error through MaxText, which takes an `Exception` for the end of the data.

    MaxText would log it, record the job as complete, and exit with status 0.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextlib.contextmanager
def aborting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Abort(error) from error


class Feed:
    """Gives MaxText's six columns as global arrays, once `open` has said from which step."""

    def __init__(
        self, batches: Batches, config: Any, sharding: NamedSharding, use: checks.Use
    ) -> None:
        self._batches, self._config, self._sharding, self._use = batches, config, sharding, use
        self._loader: Loader | None = None
        self._iterator: LoaderIterator | None = None
        spare = getattr(config, use.rows_loaded) - getattr(config, use.rows_used)
        self._convert = jax.jit(functools.partial(_converted, spare=spare), out_shardings=sharding)

    def open(self, step: int) -> None:
        """All hosts must call it: they compare their data here."""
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
        with aborting():
            if self._iterator is None:
                raise RuntimeError("MaxText asked for a batch before it knew its first step.")
            where = f"step {self._iterator.step} of the {self._use.name} batches"
            batch = next(self._iterator)
            columns = {name: batch[name] for name in checks.COLUMNS if name in batch}
            checks.check_values(_on_this_host(columns), self._config, where)
            return self._convert(columns)


def _on_this_host(columns: Mapping[str, jax.Array]) -> dict[str, np.ndarray]:
    """Copies this host's shards back, which does not wait for the step that the devices run."""
    shards = {
        name: [shard.data for shard in column.addressable_shards]
        for name, column in columns.items()
        if name != "positions"
    }
    return {name: np.concatenate(parts) for name, parts in jax.device_get(shards).items()}


def _converted(columns: Mapping[str, jax.Array], spare: int) -> dict[str, jax.Array]:
    """A row without segments is one segment.

    With less than one row a device, MaxText wants `spare` more rows, which it then cuts off.
    """
    ones = jnp.ones_like(columns["tokens"])
    positions = ones * jnp.arange(ones.shape[1], dtype=ones.dtype)
    plain = {"mask": ones, "segment_ids": ones, "positions": positions}
    six = to_maxtext(plain | dict(columns))
    if spare:
        return {name: jnp.pad(column, ((0, spare), (0, 0))) for name, column in six.items()}
    return six

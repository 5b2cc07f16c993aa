"""The rows that fill a last batch."""

import numpy as np

from jaxlm_data.checks import token_id
from jaxlm_data.rows.base import Rows
from jaxlm_data.rows.contract import filler_of
from jaxlm_data.rows.reading import columns_of


def cleared(rows: Rows, given: dict[str, float]) -> dict[str, float]:
    """Returns the value of each column that a filler row clears."""
    columns = columns_of(rows)
    for name, value in given.items():
        if name not in columns:
            raise ValueError(f"filler names {name!r}, but the columns are {list(columns)}.")
        if columns[name].dtype == np.int32:
            token_id(f"filler[{name!r}]", value)
    own = {name: value for name, value in filler_of(rows).items() if name in columns}
    if not given and 0 not in own.values():
        raise ValueError(
            "A padded last batch needs a mask column. Name yours, as in filler={'weights': 0}, "
            "or pass remainder='drop'."
        )
    return own | given

"""Imports a user's tokenizer or function by its name, as in "module:name".

The command is a script in the environment's `bin`, so Python would not look in the current folder.
"""

import importlib
import os
import re
import sys
from typing import Any

from jaxlm_data.urls import redact

CODE_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def import_named(name: str) -> Any:
    """Imports "module:name", looking in the current folder last."""
    if not CODE_NAME.fullmatch(name):
        raise ValueError(f"Code is named as module:name, not {redact(name)!r}.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module, _, attributes = name.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import {name}: {error}. Check it and PYTHONPATH.") from error
    return found

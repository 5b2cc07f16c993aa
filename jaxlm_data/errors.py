"""The library's exceptions, and importing what may not be installed."""

import importlib
from types import ModuleType


class DataError(ValueError):
    """A file is missing, damaged, or not what it should be."""


class NotACorpus(DataError):
    """The files hold ready-made rows."""


class ResumeError(ValueError):
    """A saved state does not continue exactly with this pipeline."""


def install_hint(extra: str) -> str:
    return f"Install the '{extra}' extra: pip install '.[{extra}]' in the jaxlm_data checkout."


def optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with an extra, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}. {install_hint(extra)}") from error

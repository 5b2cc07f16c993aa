"""The C core, checked against the sources that lie here. `__init__.pyi` lists its functions.

The extension is installed as a top-level module, so that it is found even where Python imports
this package from a clone that was installed with a plain `pip install .`.
"""

import hashlib
from pathlib import Path

_REMEDY = "Run `pip install .` (or `pip install -e .`) in the jaxlm_data checkout."

try:
    import _jaxlm_data_core
    from _jaxlm_data_core import *  # noqa: F403
except ImportError as error:
    raise ImportError(f"jaxlm_data's C core is not built ({error}). {_REMEDY}") from error

_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.[ch]")))
if f"sha256_{hashlib.sha256(_sources).hexdigest()}" != _jaxlm_data_core.SOURCES:
    raise ImportError(
        f"jaxlm_data's C core, {_jaxlm_data_core.__file__}, was built from other sources than "
        f"those in {Path(__file__).parent}. Delete it. {_REMEDY}"
    )

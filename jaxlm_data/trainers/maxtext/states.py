"""Our state for each of MaxText's checkpoints: one file, whatever the number of hosts.

Checkpoint k is written after step k, so its state is that of step k + 1. The files lie beside the
checkpoints' folder and not in it, where Orbax may take a stranger for an unfinished checkpoint.
"""

import json
import re
from pathlib import Path
from typing import Any

from etils import epath

from jaxlm_data.errors import ResumeError
from jaxlm_data.io.atomic import write_json


def _path(checkpoints: str, checkpoint: int) -> str:
    return f"{checkpoints.rstrip('/')}-jaxlm-data/{checkpoint}.json"


def save(config: Any, checkpoint: int, state: dict[str, Any]) -> None:
    """Replaces any state that a run left when it died before finishing this checkpoint."""
    path = _path(config.checkpoint_dir, checkpoint)
    epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
    if "://" in path:  # an object appears whole or not at all
        epath.Path(path).write_text(json.dumps(state))
    else:
        write_json(Path(path), state)


def load(config: Any, checkpoint: int) -> Any:
    """Looks in this run, and then in the one that `load_full_state_path` lies in, as MaxText does.

    Raises:
        ResumeError: There is no such state, or it is not JSON.
    """
    folders = [config.checkpoint_dir] if config.checkpoint_dir else []
    if found := re.fullmatch(r"(.+)/\d+(/items)?/*", config.load_full_state_path or ""):
        folders.append(found[1])
    paths = [_path(folder, checkpoint) for folder in folders]
    for path in paths:
        if epath.Path(path).exists():
            try:
                return json.loads(epath.Path(path).read_bytes())
            except ValueError as error:
                raise ResumeError(f"The state in {path} is damaged ({error}).") from error
    raise ResumeError(
        f"MaxText restored checkpoint {checkpoint}, but there is no state of its data at {paths}. "
        "If the checkpoints were moved, move that folder with them."
    )

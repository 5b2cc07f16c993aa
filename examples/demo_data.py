"""Two byte-level corpora from text that every Python has, so that the demo downloads nothing."""

import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import jaxlm_data as jd


def write_corpora(folder: Path) -> list[Path]:
    source = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    jd.prepare(source, folder / "code", "bytes", skip_bad=True)
    prose = folder / "prose.jsonl"
    prose.write_text("".join(json.dumps({"text": topics[name]}) + "\n" for name in sorted(topics)))
    jd.prepare(prose, folder / "prose", "bytes")
    return [folder / "code", folder / "prose"]

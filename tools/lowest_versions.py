"""Prints a pin for each lower bound in pyproject.toml, as constraints for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
groups = [project["dependencies"], *project["optional-dependencies"].values()]
for requirement in sorted({each for group in groups for each in group if ">=" in each}):
    name, _, bound = requirement.partition(">=")
    print(f"{name.partition('[')[0]}=={bound}")

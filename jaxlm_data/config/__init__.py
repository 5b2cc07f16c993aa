"""A training run described in one YAML file.

`yaml` reads the file, `extends` merges it with its bases, and `schema` checks the keys, most of
which come from `signatures`. `build` then makes the pipeline, with `sources` for the leaves,
`documents` and `simulate` for what they leave out, `stages` for the weights, and `budget` for what
counts tokens. `unused_keys` and `overlap` refuse what is valid but surely not meant.
"""

from jaxlm_data.config.build import Config, load_config

__all__ = ["Config", "load_config"]

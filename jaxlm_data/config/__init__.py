"""A run described in one YAML file."""

from jaxlm_data.config.build import load_config
from jaxlm_data.config.run import Config

__all__ = ["Config", "load_config"]

"""A run described in one YAML file."""

from jaxlm_data.config.build import Config, load_config

__all__ = ["Config", "load_config"]

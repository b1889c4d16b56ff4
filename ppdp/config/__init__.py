"""Settings: their schema, and reading them from YAML and `section.key=value` overrides."""

from ppdp.config.loading import ConfigSource, Overrides, build_config, choose, dump_config, load_config, with_overrides
from ppdp.config.schema import Config

__all__ = [
    "Config",
    "ConfigSource",
    "Overrides",
    "build_config",
    "choose",
    "dump_config",
    "load_config",
    "with_overrides",
]

"""The keys of a run, loaded from conf/ and validated without hydra's global state."""

from hvx.config.loading import (
    DEFAULT_PRESET,
    Overrides,
    build_config,
    flatten_keys,
    list_presets,
    load_config,
    read_options,
)
from hvx.config.schema import Config, list_option_keys

__all__ = [
    "DEFAULT_PRESET",
    "Config",
    "Overrides",
    "build_config",
    "flatten_keys",
    "list_option_keys",
    "list_presets",
    "load_config",
    "read_options",
]

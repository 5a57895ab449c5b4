"""The user's overrides for a result, as distinct from the defaults of the hvx that created it.

Defaults change between versions. A later command must repeat the overrides to match the result,
and a later version retains them when it corrects the result.
"""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from hvx.config import DEFAULT_PRESET, Config, flatten_keys, list_presets, load_config
from hvx.errors import HvxError
from hvx.jobs.migration import get_stored_override_keys, get_stored_settings
from hvx.results.store import Store
from hvx.settings.pipeline import Settings


def list_override_keys(config: Config) -> list[str]:
    """Return the settings that were set explicitly, or that a config file changed."""
    defaults, values = _load_defaults(config.preset), _flatten_settings(config)
    return [key for key in values if key in config.explicit_keys or values[key] != defaults[key]]


def describe_config_conflict(store: Store, config: Config, is_full_command: bool) -> str | None:
    """Describe the first stored setting that conflicts with `config`, or return None.

    If `is_full_command`, an omitted override requests the default. Otherwise it matches any value.
    """
    stored, requested = get_stored_settings(store), _flatten_settings(config)
    if stored == requested:
        return None
    is_preset_explicit = "preset" in config.explicit_keys or config.preset != DEFAULT_PRESET
    if (is_full_command or is_preset_explicit) and config.preset != _get_preset(store):
        return f"with preset={_get_preset(store)}, not {config.preset}"
    for key in [*list_override_keys(config), *(_get_overrides(store) if is_full_command else ())]:
        if key not in stored:
            return f"before there was a key {key}"
        if stored[key] != requested[key]:
            return f"with {key}={json.dumps(stored[key])}, not {json.dumps(requested[key])}"
    return None


def restore_settings(store: Store) -> Settings:
    """Return the current values of the result's preset, with each override that is still valid."""
    preset = _get_preset(store) if _get_preset(store) in list_presets() else DEFAULT_PRESET
    overrides = _get_overrides(store)
    with suppress(HvxError):
        return load_config(preset, overrides).settings
    valid_overrides: dict[str, Any] = {}
    for key, value in overrides.items():
        with suppress(HvxError):
            load_config(preset, valid_overrides | {key: value})
            valid_overrides[key] = value
    return load_config(preset, valid_overrides).settings


def get_segmenter_settings(store: Store) -> Settings:
    """Return the settings for corrections, with at least the default preset's mask model.

    Templates accept no clicks, and small crops localize a click poorly.
    """
    settings, defaults = restore_settings(store), load_config().keyframes
    if settings.keyframes.model is None:
        return replace(settings, keyframes=defaults)
    size = max(settings.keyframes.size, defaults.size)
    memories = max(settings.keyframes.memories, defaults.memories)
    return replace(settings, keyframes=replace(settings.keyframes, size=size, memories=memories))


def _get_overrides(store: Store) -> dict[str, Any]:
    """Return the result's overrides whose keys still exist."""
    values, keys = get_stored_settings(store), get_stored_override_keys(store)
    return {key: values[key] for key in _load_defaults(DEFAULT_PRESET) if key in keys}


def _get_preset(store: Store) -> str:
    return (store.metadata.config or {}).get("preset") or DEFAULT_PRESET


def _flatten_settings(config: Config) -> dict[str, Any]:
    return dict(flatten_keys(asdict(config.settings)))


@cache
def _load_defaults(preset: str) -> dict[str, Any]:
    return _flatten_settings(load_config(preset if preset in list_presets() else DEFAULT_PRESET))

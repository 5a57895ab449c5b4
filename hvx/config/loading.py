"""Merge conf/ and overrides into a validated dataclass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from os import PathLike, fspath
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, errors

from hvx.config.arguments import escape_interpolations, expand_home, parse_overrides
from hvx.config.renamed_keys import reject_renamed_key
from hvx.config.schema import Config
from hvx.config.values import convert_to_builtin
from hvx.errors import HvxError, get_first_line
from hvx.settings.pipeline import CONFIG_DIRECTORY

DEFAULT_PRESET = "balanced"
Overrides = Mapping[str, Any] | Sequence[str]


def load_config(preset: str = DEFAULT_PRESET, overrides: Overrides = ()) -> Config:
    """Return the config of `preset`, with `overrides` as a dict or as `key=value` strings.

    It does not call `hydra.compose`, which reads the process-wide `GlobalHydra`. That singleton
    cannot be initialized again inside a caller's hydra app, and is not thread-safe.

    >>> load_config("paper", {"smooth.iterations": 0}).smooth.iterations
    0
    >>> load_config(overrides=["input=my clip (1).mp4", "export=davis"]).export
    ['davis']
    """
    if isinstance(overrides, Mapping):
        values = {
            key: escape_interpolations(fspath(value))
            if isinstance(value, str | PathLike)
            else convert_to_builtin(key, value)
            for key, value in flatten_keys(overrides)
        }
    else:
        values = parse_overrides(overrides)
    explicit_keys = [key for key, _ in flatten_keys(values)]
    if (preset := values.pop("preset", preset)) not in list_presets():
        raise HvxError(f"preset={preset} is unknown; choose from {', '.join(list_presets())}")
    config = build_config(Config, *_load_layers(preset), values=values)
    config.explicit_keys = explicit_keys
    return config


def list_presets() -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIRECTORY / "preset").glob("*.yaml"))


def build_config[T](schema: type[T], *layers: Any, values: Mapping[str, Any] | None = None) -> T:
    """Merge `layers`, then dotted `values`, into `schema`. Invalid input raises `HvxError`."""
    config = OmegaConf.structured(schema)
    with _translate_config_errors(config):
        config.merge_with(*layers)
    for key, value in (values or {}).items():
        # OmegaConf accepts a nested list in a field of type `list[int]`.
        is_nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
        if is_nested and key != "hide_boxes":
            raise HvxError(f"{key}={value} is invalid; a list must not contain lists")
        with _translate_config_errors(config, key):
            OmegaConf.update(config, key, value)
    with _translate_config_errors(config):
        return cast(T, OmegaConf.to_object(config))


def read_options[T](schema: type[T], arguments: Iterable[str]) -> T:
    """Parse `key=value` arguments into `schema`. Only it converts values, so paths stay literal."""
    values = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise HvxError(f"{argument} is not key=value; see --help")
        values[key] = escape_interpolations(expand_home(value))
    return build_config(schema, values=values)


def flatten_keys(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts with dotted keys, such as `smooth.iterations`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
def _load_layers(preset: str) -> list[DictConfig]:
    """Load the files in the `defaults` list of conf/config.yaml, in order."""
    names = "pipeline", "config", f"preset/{preset}"
    layers = [cast(DictConfig, OmegaConf.load(CONFIG_DIRECTORY / f"{name}.yaml")) for name in names]
    del layers[1]["defaults"], layers[1]["hydra"]
    return layers


@contextmanager
def _translate_config_errors(config: DictConfig, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except (errors.ConfigKeyError, errors.ConfigAttributeError) as error:
        reject_renamed_key(str(error.full_key))
        key = key or str(error.full_key)
        names = [name for name, _ in flatten_keys(cast(dict, OmegaConf.to_container(config)))]
        matches = get_close_matches(key, names, 1) or [n for n in names if n.endswith(f".{key}")]
        remedy = f"did you mean {matches[0]}?" if matches else "see --help"
        raise HvxError(f"there is no key called {key}; {remedy}") from error
    except errors.MissingMandatoryValue as error:
        raise HvxError(f"{error.full_key}= is missing; see --help") from error
    except errors.OmegaConfBaseException as error:
        raise HvxError(f"{key or error.full_key} is invalid: {get_first_line(error)}") from error

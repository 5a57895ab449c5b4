"""Parse `key=value` shell arguments with hydra's override grammar."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, Transformer
from hydra.errors import HydraException

from hvx.config.renamed_keys import reject_renamed_key
from hvx.errors import HvxError, get_first_line

PATH_KEYS = ("input", "output", "source", "prompts", "detections", "background")
LIST_KEYS = ("export", "people", "keep", "crop_size")


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the value of each key in `arguments`. For a sweep, it is the first value."""
    parser, values = OverridesParser.create(), dict[str, Any]()
    for previous, argument in pairwise(["", *arguments]):
        if "=" not in argument:
            # The shell may have split a path or a list at a space.
            was_split = previous.partition("=")[0] in PATH_KEYS or previous.endswith(",")
            hint = f'"{previous} {argument}", in quotes' if was_split else f"input={argument}"
            raise HvxError(f"{argument} is not key=value; did you mean {hint}?")
    for argument in arguments:
        try:
            override = parser.parse_override(quote_override(argument))
        except HydraException as error:
            cause = get_first_line(error)
            raise HvxError(f"cannot read {argument}: {cause}; see --help") from error
        if override.is_sweep_override():
            values[override.key_or_group] = next(override.sweep_iterator(Transformer.encode))
        else:
            values[override.key_or_group] = override.value()
    return values


def quote_override(argument: str) -> str:
    """Quote a path or bracket a list for hydra's grammar. A renamed key raises `HvxError`."""
    key, _, value = argument.partition("=")
    reject_renamed_key(key.lstrip("+~"))
    if key in LIST_KEYS and "," in value and not value.startswith("["):
        return f"{key}=[{value}]"
    is_path = key in PATH_KEYS or (re.search(r"[/\\]", value) and Path(value).is_dir())
    if not is_path or value == "null" or re.fullmatch(r"""(['"]).*\1""", value):
        return argument
    # A sweep needs an output for each of its values, as in output='out/${preset}'.
    text = value if key == "output" else escape_interpolations(value)
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def escape_interpolations(text: str) -> str:
    """Escape each `${`, which OmegaConf would parse as an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def expand_home(path: str) -> str:
    """Expand a leading `~`, which zsh does not expand in input=~/clip.mp4."""
    return str(Path(path).expanduser()) if re.match(r"~([/\\]|$)", path) else path

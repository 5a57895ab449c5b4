"""Convert the values of Python callers to the built-in types that OmegaConf and JSON accept."""

from collections.abc import Collection, Mapping, Set
from typing import Any

from hvx.errors import HvxError

_UNORDERED_KEYS = ("export", "people", "keep")


def convert_to_builtin(key: str, value: Any) -> Any:
    """Convert collections to lists, and NumPy or torch values to Python's, at any depth.

    Raises:
        HvxError: `value` is a set, and the order of the elements of `key` is significant.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: convert_to_builtin(name, item) for name, item in value.items()}
    if isinstance(value, str | bytes) or not isinstance(value, Collection):
        return value
    items = [convert_to_builtin(key, item) for item in value]
    if not isinstance(value, Set):
        return items
    if key not in _UNORDERED_KEYS:
        raise HvxError(f"{key}={value} is a set, which has no order; pass a list or a tuple")
    # Set order varies between processes. Sorting by length first orders ids numerically.
    return sorted(items, key=lambda item: (len(str(item)), str(item)))

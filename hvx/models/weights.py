"""Find, download and load pretrained weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from hvx.errors import HvxError, get_first_line
from hvx.models.download import download_model
from hvx.settings.pipeline import Settings

_REQUIRED_FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
# The commits that hvx is tested with. Any other model is taken from its main branch.
REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "facebook/sam2.1-hiera-small": "ee5bba1d82bb8749febdf90f45e84b687142ba03",
}


def locate_model(model: str) -> Path:
    """Return the directory of a model, specified by its path or by its name on Hugging Face.

    The network is used only if the model is not on disk yet.
    """
    from huggingface_hub import try_to_load_from_cache

    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    revision = REVISIONS.get(model, "main")
    with suppress(ValueError, OSError):  # the download reports an invalid name or cache
        paths = [try_to_load_from_cache(model, f, revision=revision) for f in _REQUIRED_FILES]
        if all(isinstance(path, str) for path in paths):
            return Path(str(paths[0])).parent
    return download_model(model, revision)


def get_revision(model: str) -> str | None:
    """Return the commit of a model from Hugging Face, or None for a local directory."""
    return None if Path(model).expanduser().is_dir() else locate_model(model).name


def read_model_type(model: str) -> str | None:
    """Return a model's type, such as `detr`, without the slow import of transformers."""
    with suppress(OSError, ValueError):  # `load_model` reports the error
        return json.loads((locate_model(model) / "config.json").read_bytes()).get("model_type")
    return None


def fetch_models(settings: Settings) -> list[Path]:
    """Download every model that the settings use, and return their directories."""
    return [locate_model(m) for m in (settings.detector.model, settings.keyframes.model) if m]


def load_model(cls: Any, model: str) -> Any:
    """Load a model with a transformers class, frozen, silently and with no effect on seeds."""
    with torch.random.fork_rng(devices=[]):
        loaded, report = read_pretrained(cls, model, output_loading_info=True)
    # transformers would fill them with random numbers.
    if missing := report["missing_keys"]:
        raise HvxError(
            f"{model} lacks {len(missing)} of the weights of a {type(loaded).__name__}: "
            "check detector.model and keyframes.model"
        )
    return loaded.eval().requires_grad_(False)


def read_pretrained(cls: Any, model: str, **options: Any) -> Any:
    """Return a transformers class's `from_pretrained`, with a one-line error."""
    directory = locate_model(model)
    with _silence_transformers():
        try:
            return cls.from_pretrained(directory, **options)
        except (OSError, ValueError, RuntimeError) as error:
            cause = get_first_line(error)
            raise HvxError(f"cannot load the weights in {directory}: {cause}") from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()

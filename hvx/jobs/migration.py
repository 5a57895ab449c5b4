"""Migrate results that an older hvx wrote: config keys, metadata and files without a manifest.

The header's `identity` is never rewritten, because its hash is the result's fingerprint.
`get_stored_settings` and `get_stored_override_keys` migrate on read, so they also work on a store
that is read-only or not yet migrated.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvx.config import Config, flatten_keys
from hvx.config.renamed_keys import RENAMED_KEYS
from hvx.errors import HvxError
from hvx.exports import EXPORTS
from hvx.jobs.exporting import sign_recipe
from hvx.jobs.result_directory import SUMMARY, get_failure_manifest, get_versions
from hvx.jobs.summary import build_summary, read_summary
from hvx.results.correction_entries import read_prompts
from hvx.results.manifest import OutputManifest
from hvx.results.metadata import METADATA_VERSION
from hvx.results.records import CHECKPOINT_FORMAT
from hvx.results.store import Store

# The file names in each export directory of 0.1.0, and the first bytes of its corpus files.
_EXPORT_FILE_PATTERNS = dict.fromkeys(["alpha_png", "davis", "frames"], r"\d{5,}\.(png|jpg)") | {
    "alpha": r"alpha\.mov",
    "crops": r"\d+\.(mp4|csv)",
    "review": r"(reel-\d+|result|edits|frames|main|stage|timeline)\.js|style\.css",
}
_CORPUS_FILE_PREFIXES = (
    b"\xef\xbb\xbfname,source,state,cause,frames,people,width,height,duration,wall_seconds\r\n",
    b'{"info":{"description":"People, model-labelled by hvx"},"licenses":[],',
)


def migrate_result(directory: Path, store: Store | None, config: Config | None = None) -> None:
    """Update a result to `METADATA_VERSION`, once. Call it under the lock, before any write."""
    is_outdated = not store or store.metadata.metadata_version < METADATA_VERSION
    # The summary is registered last, so its manifest is missing after an interrupted migration,
    # and in a result that was copied without `.hvx/`.
    if is_outdated or not OutputManifest(directory / SUMMARY).is_recorded:
        _register_result_files(directory, store, config)
    if store and is_outdated:
        # A read-only store stays at its version, and is migrated on each read.
        with suppress(HvxError), store.open_write_transaction():
            store.metadata.override_keys = get_stored_override_keys(store)
            store.metadata.config = store.metadata.config and _rename_keys(store.metadata.config)
            store.metadata.metadata_version = METADATA_VERSION


def get_stored_settings(store: Store) -> dict[str, Any]:
    """Return the settings that produced the result, by current dotted key."""
    return dict(flatten_keys(_rename_keys(store.header.identity.get("settings", {}))))


def get_stored_override_keys(store: Store) -> list[str]:
    """Return the current names of the keys that the user overrode for the result."""
    keys = store.metadata.override_keys
    if keys is None:
        # 0.1.0 did not store them, so they are the keys that differ from its preset.
        presets = json.loads(Path(__file__).with_name("presets-0.1.0.json").read_bytes())
        preset = (store.metadata.config or {}).get("preset")
        defaults = presets["balanced"] | presets.get(preset, {})
        settings = flatten_keys(store.header.identity.get("settings", {}))
        keys = [key for key, value in settings if value != defaults.get(key, value)]
    return [RENAMED_KEYS.get(key, key) for key in keys]


def is_from_current_build(store: Store) -> bool:
    version = get_versions()["hvx"]
    stored_version = (store.metadata.versions or get_versions())["hvx"]
    return (stored_version, store.metadata.checkpoint_format) == (version, CHECKPOINT_FORMAT)


def open_corpus_manifest(path: Path) -> OutputManifest:
    """Return the manifest of a corpus index or annotation file, and register a file of 0.1.0."""
    manifest = OutputManifest(path)
    if not manifest.is_recorded and path.is_file():
        with path.open("rb") as file:
            if file.read(200).startswith(_CORPUS_FILE_PREFIXES):
                manifest.register_files([path])
    return manifest


def _rename_keys(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    renamed = {}
    for key, value in values.items():
        name = RENAMED_KEYS.get(prefix + key, key).removeprefix(prefix)
        renamed[name] = _rename_keys(value, f"{key}.") if isinstance(value, dict) else value
    return renamed


def _register_result_files(directory: Path, store: Store | None, config: Config | None) -> None:
    """Create the missing manifests of the exports that the result lists, and of its summary.

    The user may have modified the files, so they are registered as unverified: never deleted.
    """
    get_failure_manifest(directory)
    summary = read_summary(directory) or {}
    recipes = (store.metadata.exports if store else summary.get("exports")) or {}
    source = Path((store.metadata.source if store else summary.get("source")) or SUMMARY)
    # A mask that a correction refers to is the user's file, even if it is in davis/.
    entries = read_prompts(config.prompts).entries if recipes and config and config.prompts else []
    user_files = {entry.mask_file.resolve() for entry in entries if entry.mask_file}
    for name in recipes.keys() & EXPORTS.keys():
        if not (manifest := OutputManifest(directory / EXPORTS[name].path)).is_recorded:
            paths = _find_export_files(manifest.path, source)
            recipe = sign_recipe(recipes[name], store) if store else None
            manifest.register_files((p for p in paths if p.resolve() not in user_files), recipe)

    if summary and not (manifest := OutputManifest(directory / SUMMARY)).is_recorded:
        # A summary is derived entirely from the store, so a comparison detects any edit.
        expected = build_summary(directory, store) if store else {}
        keys = summary.keys() - {"source"}
        is_verified = all(expected.get(key, ...) == summary[key] for key in keys)
        manifest.register_files([manifest.path], is_verified=is_verified)


def _find_export_files(path: Path, source: Path) -> Iterator[Path]:
    """Yield the paths that match an export's names. `frames/` uses the image names of `source`."""
    if path.is_file() and not path.is_symlink():
        yield path
    directory = path.with_suffix("")
    pattern = _EXPORT_FILE_PATTERNS.get(directory.name)
    if pattern and directory.is_dir() and not directory.is_symlink():
        yield directory
        for file in directory.iterdir():
            is_frame = directory.name == "frames" and (
                (source / file.name).exists() or source.name == file.name
            )
            is_match = is_frame or re.fullmatch(pattern, file.name)
            if is_match and file.is_file() and not file.is_symlink():
                yield file

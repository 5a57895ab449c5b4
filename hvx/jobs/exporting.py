"""Keep a result's exports up to date.

The store lists each export with its recipe: its revision, people and options. The export's manifest
holds the recipe that produced its files, which are stale if the two recipes differ.
"""

import hashlib
import json
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvx.config import Config
from hvx.config.arguments import PATH_KEYS
from hvx.errors import HvxError
from hvx.exports import EXPORTS, write_export
from hvx.results.manifest import OutputManifest
from hvx.results.store import Store
from hvx.results.volumes import Volumes

if TYPE_CHECKING:
    from hvx.video.source import VideoSource

type Recipe = dict[str, Any]
type SourceGetter = Callable[[], VideoSource]

_WITHDRAWN_REDACTION = "hide.outdated.mp4"

log = logging.getLogger(__name__)


def find_stale_exports(directory: Path, store: Store) -> list[str]:
    recipes = store.metadata.exports or {}
    return [
        name
        for name in filter(EXPORTS.__contains__, recipes)
        if recipes[name]["revision"] != store.revision
        or _load_manifest(directory, name).recipe != sign_recipe(recipes[name], store)
    ]


def sign_recipe(recipe: Recipe, store: Store) -> Recipe:
    """Add a hash that identifies the masks, in case the user replaces the store with another."""
    # Masks change within a revision while a correction is being propagated.
    pending = store.metadata.pending_propagations
    identity = json.dumps([store.header.fingerprint, store.get_applied_entries(), *pending])
    return recipe | {"masks": hashlib.sha256(identity.encode()).hexdigest()[:32]}


def withdraw_stale_redaction(directory: Path, store: Store) -> None:
    """Rename hide.mp4 if the masks have changed, since it may expose someone who is now hidden."""
    if "hide" in find_stale_exports(directory, store):
        _withdraw_redaction(directory)


def _withdraw_redaction(directory: Path) -> None:
    """A hide.mp4 that the user has modified is theirs, and stays."""
    if (manifest := _load_manifest(directory, "hide")).is_unmodified():
        # The copy fails on a full disk, and hide.mp4 must go all the same.
        withdrawn = OutputManifest(directory / _WITHDRAWN_REDACTION)
        with suppress(HvxError), withdrawn.replace_files() as staging_directory:
            shutil.copyfile(manifest.path, staging_directory / _WITHDRAWN_REDACTION)
        manifest.remove_files()


def update_exports(
    directory: Path,
    store: Store,
    config: Config,
    get_source: SourceGetter,
    ensure_evidence: Callable[[], None],
) -> None:
    """Write the requested and the stale exports. `export=[]` removes the stale ones instead.

    A failure does not prevent the other exports. It is raised after them, unless the export was
    already stale and this command neither requests it nor changes the masks.
    """
    volumes, stored = Volumes(store), store.metadata.exports or {}
    stale = find_stale_exports(directory, store)
    if stale and config.export == []:
        for name in stale:
            _load_manifest(directory, name).remove_files()
        if "hide" in stale:
            OutputManifest(directory / _WITHDRAWN_REDACTION).remove_files()
        store.metadata.exports = {name: stored[name] for name in stored if name not in stale}
        log.info("%s: removed stale exports: %s", directory, ", ".join(stale))
        return

    changes_masks = bool(config.prompts) or config.revision is not None
    requests = {name: stored[name] for name in stale}
    for name in config.export or ():
        people = config.people and sorted(set(config.people))
        request = {"people": people, "options": config.get_export_options(name)}
        # The default export does not reset a stored selection of people.
        is_default = "export" not in config.explicit_keys and not any(request.values())
        keeps_recipe = is_default and name in stored and (changes_masks or name in stale)
        requests[name] = stored[name] if keeps_recipe else request

    failures = defaultdict(list)
    for name, request in requests.items():
        try:
            recipe = _build_recipe(request, volumes.revision)
            _update_export(name, recipe, volumes, directory, get_source, ensure_evidence)
        except HvxError as error:
            if changes_masks or name in (config.export or ()):
                state = "is stale" if name in stale else "was not made"
                failures[str(error)].append(f"{name} {state}")
            else:
                log.warning("%s: %s is stale: %s", directory, name, error)
    if failures:
        causes = (f"{', '.join(exports)}: {cause}" for cause, exports in failures.items())
        raise HvxError("; also, ".join(causes))


def _build_recipe(request: Recipe, revision: int) -> Recipe:
    recipe: Recipe = {"revision": revision, "people": request["people"]}
    if options := request.get("options"):
        recipe["options"] = options
        # A stored request's `keep` holds ids of the revision in which the user chose them.
        keep_revision = request.get("keep_revision", request.get("revision", revision))
        if options.get("keep") and keep_revision != revision:
            recipe["keep_revision"] = keep_revision
        # An option that names a file, such as a background, changes when the file does.
        paths = {key: Path(options[key]) for key in PATH_KEYS if key in options}
        if stats := {key: path.stat() for key, path in paths.items() if path.is_file()}:
            recipe["stamps"] = {key: [st.st_size, st.st_mtime_ns] for key, st in stats.items()}
    return recipe


def _update_export(
    name: str,
    recipe: Recipe,
    volumes: Volumes,
    directory: Path,
    get_source: SourceGetter,
    ensure_evidence: Callable[[], None],
) -> None:
    store, manifest, ids = volumes.store, _load_manifest(directory, name), recipe["people"]
    start_time, signed_recipe = time.perf_counter(), sign_recipe(recipe, store)
    if manifest.recipe != signed_recipe or not manifest.is_complete():
        if name == "hide":
            _withdraw_redaction(directory)
        source = get_source() if EXPORTS[name].needs_source else None
        if missing_ids := sorted(set(ids or ()) - set(volumes.ids)):
            log.warning(
                "%s: %s was made for people=%s, but the ids %s no longer exist; to select others, "
                "run again with export=%s and people=",
                *(directory, name, ids, missing_ids, name),
            )
        selection = volumes.select(set(ids) & set(volumes.ids)) if ids else volumes
        options = recipe.get("options", {})
        if "keep_revision" in recipe:
            options = options | {"keep_revision": recipe["keep_revision"]}
        blurs_people = ids and options.get("background", "blur") == "blur"
        if name == "hide" or (name == "composite" and blurs_people):
            ensure_evidence()
        path = write_export(name, selection, directory, source, signed_recipe, **options)
        log.info("%s: wrote %s", directory, path.name)
        if name == "hide":
            OutputManifest(directory / _WITHDRAWN_REDACTION).remove_files()
    if (stored := store.metadata.exports or {}).get(name) != recipe:
        with store.open_transaction():
            store.metadata.exports = stored | {name: recipe}
            store.add_seconds({"export": time.perf_counter() - start_time})


def _load_manifest(directory: Path, name: str) -> OutputManifest:
    return OutputManifest(directory / EXPORTS[name].path)

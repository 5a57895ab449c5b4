"""Decide whether a clip may use a directory, and reuse or replace the result in it."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from hvx.jobs import result_directory as files
from hvx.jobs.clip import VideoClip
from hvx.jobs.config_overrides import describe_config_conflict, list_override_keys
from hvx.jobs.migration import is_from_current_build, migrate_result
from hvx.jobs.result_directory import ResultConflictError
from hvx.jobs.summary import read_summary
from hvx.results import manifest
from hvx.results.correction_entries import read_prompts
from hvx.results.store import MAX_FRAME, STORE_FILENAME, Header, Store, UnreadableStoreError

log = logging.getLogger(__name__)


def validate_directory(source_path: Path, directory: Path) -> None:
    """Reject `directory` if an export would overwrite the source, or the result itself."""
    source, resolved = source_path.resolve(), directory.resolve()
    if source == resolved or any(map(source.is_relative_to, files.list_derived_paths(resolved))):
        raise ResultConflictError(f"{directory} contains the input; choose another output=")
    for parent in filter(files.is_result, directory.parents):
        if any(map(directory.is_relative_to, files.list_derived_paths(parent))):
            cause = f"{directory} is reserved for an export of {parent}"
            raise ResultConflictError(f"{cause}; rename the video")


def open_reusable_store(clip: VideoClip, directory: Path) -> Store | None:
    """Return the directory's store if it matches `clip`, or None if a new one may be created."""
    overwrite, summary_path = clip.config.overwrite, directory / files.SUMMARY
    if not files.is_result(directory):
        if summary_path.exists() and not read_summary(directory):
            raise ResultConflictError(str(manifest.OutputConflictError(summary_path)))
        return None
    try:
        store = Store(directory / STORE_FILENAME)
    except UnreadableStoreError:
        if overwrite:
            return None
        raise
    with closing(store):
        is_unchanged = store.metadata.stamp == clip.get_source_location()["stamp"]
        fingerprint = store.header.identity.get("source") if is_unchanged else None
        header = clip.build_header(fingerprint or clip.compute_fingerprint())
        # Whether this build would produce an identical result.
        is_current = header.fingerprint == store.header.fingerprint and is_from_current_build(store)
        if is_current and not (overwrite and store.metadata.damage):
            return store
        if overwrite:
            return None
        if cause := _describe_difference(store, header, clip):
            remedy = f"choose another output=, or {describe_overwrite(store)}"
            raise ResultConflictError(f"{directory} was made {cause}; {remedy}")
        if store.metadata.finished:
            return store
    log.info("%s: another version of hvx left it unfinished; restarting it", directory)
    return None


def describe_overwrite(store: Store) -> str:
    """Return the advice to overwrite a result, with the effect on its corrections."""
    advice = "add overwrite=true to replace it"
    if not store.last_revision:
        return advice
    backup = manifest.find_unused_directory(Path(store.path).parent, files.REPLACED_PREFIX)
    return f"{advice} (with its corrections it then moves to {backup}, which still works as input=)"


def validate_new_result(clip: VideoClip) -> None:
    """Reject an invalid `revision=` or `prompts=` before anything is tracked or replaced."""
    if revision := clip.config.revision:
        raise ResultConflictError(f"a new result has no revision {revision}; leave out revision=")
    if prompts := clip.config.prompts:
        fingerprint = clip.build_header(clip.compute_fingerprint()).fingerprint
        frames = range(clip.start, clip.stop or MAX_FRAME)
        read_prompts(prompts).validate_entries(fingerprint, clip.width, clip.height, frames)


def clear_directory(directory: Path) -> None:
    """Remove the old result. A store that has corrections, or is unreadable, is backed up."""
    store_path, needs_backup = directory / STORE_FILENAME, files.is_result(directory)
    store = None
    if needs_backup:
        with suppress(UnreadableStoreError), closing(Store(store_path)) as old_store:
            store, needs_backup = old_store, bool(old_store.last_revision)
    migrate_result(directory, store)
    if store:
        store.close()
    # Once this exists, a file without a manifest is not attributed to hvx 0.1.0.
    (directory / manifest.MANIFEST_DIRECTORY).mkdir(exist_ok=True)
    manifest.OutputManifest(directory / files.SUMMARY).remove_files()
    for output in manifest.OutputManifest.load_manifests(directory):
        output.remove_files()
    journal_path = directory / f"{STORE_FILENAME}-journal"
    if needs_backup:
        (backup := manifest.find_unused_directory(directory, files.REPLACED_PREFIX)).mkdir()
        for path in filter(Path.exists, (journal_path, store_path)):
            path.rename(backup / path.name)
        advice = "; to use it and its corrections, pass that as input=" * bool(store)
        log.warning("%s: moved the old result to %s%s", directory, backup, advice)
    for path in (store_path, journal_path):
        path.unlink(missing_ok=True)


def _describe_difference(store: Store, header: Header, clip: VideoClip) -> str | None:
    """Describe how the stored result differs from the command. A changed default is ignored."""
    old, new = store.header.identity, header.identity
    old_options, new_options = old.get("reading", {}), new.get("reading", {})
    if old["source"] == new["source"] and old_options != new_options:
        if store.header.fps != header.fps and "fps" in old_options | new_options:
            return f"with fps={store.header.fps:g}, not {header.fps:g}"
        return "by an hvx that ignored this file's crop, size changes, default track or animation"
    descriptions = {"source": "from a different source", "detections": "with different detections="}
    for key in new | old:
        if key not in ("settings", "files") and old.get(key) != new.get(key):
            return descriptions.get(key, f"with a different {key}=")
    if cause := describe_config_conflict(store, clip.config, is_full_command=True):
        return cause
    for key in list_override_keys(clip.config):
        if old["files"].get(key) != new["files"].get(key):
            return f"with a different file as {key}"
    return None

"""Apply corrections to a result, as one new revision of its store."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

from hvx.corrections.revision_builder import Correction, RevisionBuilder
from hvx.errors import HvxError
from hvx.results.correction_entries import CorrectionEntry, Prompts, prefix_errors, read_prompts
from hvx.results.store import Store

if TYPE_CHECKING:
    from hvx.corrections.mask_corrector import MaskCorrector

type CorrectorFactory = Callable[[], MaskCorrector]
type PromptSource = str | os.PathLike[str] | list[dict[str, Any]]


def apply_corrections(
    store: Store,
    source: PromptSource,
    get_corrector: CorrectorFactory,
    report_progress: Callable[[str], None] = lambda _: None,
) -> None:
    """Atomically apply the entries of `source` that `store` does not contain yet.

    Merges, splits and drops neither call `get_corrector` nor import torch. `report_progress` is
    called after each propagated frame.
    """
    prompts, get_corrector = read_validated_prompts(source, store), cache(get_corrector)
    with store.open_transaction():
        entries = _revert_undone_entries(store, prompts)
        applied = [*store.get_applied_entries(), *(entry.values for entry in entries)]
        entries += prompts.get_pending_entries(applied)
        if not entries:
            return
        edits = [list(group) for _, group in groupby(entries, get_edit_key)]
        builder = RevisionBuilder(store, entries)
        for number, edit in enumerate(edits, 1):
            with prefix_errors(edit[0].location):
                if correction := _apply_edit(builder, edit, get_corrector):
                    frames = get_corrector().propagate_correction(store, correction)
                    for count, _ in enumerate(frames, 1):
                        report_progress(f"correction {number} of {len(edits)}, frames: {count}")


def commit_edit(store: Store, edit: list[CorrectionEntry], get_corrector: CorrectorFactory) -> None:
    """Save `edit` as a revision immediately, and queue the propagation of its mask."""
    with store.open_write_transaction():
        builder = RevisionBuilder(store, edit)
        if correction := _apply_edit(builder, edit, get_corrector):
            record = asdict(replace(correction, base=builder.parent))
            store.metadata.pending_propagations += [record]


def propagate_pending_corrections(
    store: Store, get_corrector: CorrectorFactory, report_progress: Callable[[str], None]
) -> None:
    """Propagate the corrections that `commit_edit` queued, oldest first, until none remains."""
    while pending := store.metadata.pending_propagations:
        correction = Correction(**pending[0])
        label = f"person {correction.person} from frame {correction.frame}"
        for count, _ in enumerate(get_corrector().propagate_correction(store, correction), 1):
            report_progress(f"{label}, frames: {count}")
        with store.open_write_transaction():
            store.metadata.pending_propagations = store.metadata.pending_propagations[1:]


def read_validated_prompts(source: PromptSource, store: Store) -> Prompts:
    """Read `source`, and validate it against the fingerprint, size and frames of `store`."""
    header, prompts = store.header, read_prompts(source)
    frames = range(header.start, store.stop)
    prompts.validate_entries(header.fingerprint, header.width, header.height, frames)
    return prompts


def get_edit_key(entry: CorrectionEntry) -> object:
    """Return a key that groups consecutive marks on one mask, so that they are propagated once."""
    return (entry.values["id"], entry.values["frame"]) if entry.kind == "id" else id(entry)


def _apply_edit(
    builder: RevisionBuilder, edit: list[CorrectionEntry], get_corrector: CorrectorFactory
) -> Correction | None:
    first_entry, correction = edit[0], None
    if first_entry.kind == "id":
        state = get_corrector().apply_marks(builder.volumes, edit)
        person_id, frame = first_entry.values["id"], first_entry.values["frame"]
        correction = builder.correct_mask(person_id, frame, state.mask, state.confidence)
    else:
        builder.reassign_ids(first_entry)
    builder.applied_entries += [entry.values for entry in edit]
    return correction


def _revert_undone_entries(store: Store, prompts: Prompts) -> list[CorrectionEntry]:
    """Check out a revision without the undone entries, and return the other entries to reapply."""
    undone = [entry.values["undo"] for entry in prompts.entries if entry.kind == "undo"]
    applied = store.get_applied_entries()
    if len(retained := [values for values in applied if values not in undone]) == len(applied):
        return []
    store.checkout_revision(store.find_prefix_revision(retained, below=store.last_revision + 1))
    reverted = retained[len(store.get_applied_entries()) :]
    if any("mask" in values for values in reverted):
        raise HvxError(
            "undo: a mask entry in the same or a later revision cannot be reapplied; "
            "revert with revision=, then apply that mask again"
        )
    return read_prompts(reverted).entries

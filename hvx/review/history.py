"""The revision tree. The store has only each revision's entries, which determine its parent."""

from typing import Any

from hvx.results.store import Store


class RevisionHistory:
    def __init__(self) -> None:
        # A revision's entries are immutable, so each revision is read once.
        self._revisions: list[dict[str, Any]] = [{"parent": None, "entries": []}]

    def read_revisions(self, store: Store) -> list[dict[str, Any]]:
        """Return each revision's `parent`, and the `entries` that it adds to its parent's."""
        for revision in range(len(self._revisions), store.last_revision + 1):
            entries = store.get_applied_entries(revision)
            parent = store.find_prefix_revision(entries[:-1], below=revision)
            added_entries = entries[len(store.get_applied_entries(parent)) :]
            self._revisions.append({"parent": parent, "entries": added_entries})
        return list(self._revisions)

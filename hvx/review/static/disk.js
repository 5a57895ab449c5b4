// The backend of the offline page. Edits stay in localStorage, and are downloaded as a corrections file.

const SEGMENTS = {}; // Each segment's script stores its frames here.
// Copies of a result have the same fingerprint, so the key includes the path to separate their edits.
const STORAGE_KEY = `hvx ${RESULT.fingerprint} ${location.pathname}`;
const STORAGE_WARNING = "This browser has no storage for local pages: save before you reload.";

const loadSegment = createCachedLoader(3, (index) => new Promise((resolve, reject) => {
  const script = createElement("script", { src: `review/reel-${index}.js` });
  script.onerror = () => reject(new Error(`review/reel-${index}.js is missing. Copy the whole directory.`));
  script.onload = () => {
    resolve(SEGMENTS[index]);
    delete SEGMENTS[index];
    script.remove();
  };
  document.head.append(script);
}));

async function loadGop(gopIndex) {
  const [offset, segmentLength] = [gopIndex * GOP_SIZE, RESULT.reel];
  return (await loadSegment(Math.floor(offset / segmentLength))).slice(offset % segmentLength).slice(0, GOP_SIZE);
}

const serializeEntry = (entry) => JSON.stringify(entry, Object.keys(entry).sort());
/** Return a predicate that tests whether `entries` contains an equal entry. */
function createEntryMatcher(entries) {
  const keys = new Set(entries.map(serializeEntry));
  return (entry) => keys.has(serializeEntry(entry));
}

const backend = {
  kind: "disk",
  state: RESULT.state,
  edits: [], // Each edit is a list of entries.
  redoStack: [],
  savedEntries: [], // The entries in downloaded files, which may have been applied since this page was exported.

  loadPackets: async (gopIndex) => (await loadGop(gopIndex)).map((frame) => frame.picture),
  loadMasks: async (gopIndex) => (await loadGop(gopIndex)).map((frame) => frame.masks),
  loadAppearance: async (person) => person.look,
  previewEdit: async () => null,
  prefetchFeatures() {},

  get pendingEntries() { return this.edits.flat(); },
  /** The entries that were saved and then undone. The next file has an `undo` entry for each. */
  get revertedEntries() {
    const isPending = createEntryMatcher(this.pendingEntries);
    return this.savedEntries.filter((entry) => !isPending(entry));
  },
  get canUndo() { return this.edits.length > 0; },
  get canRedo() { return this.redoStack.length > 0; },

  watchState(onChange) {
    this.onChange = onChange;
    addEventListener("storage", () => this.restoreEdits());
    this.restoreEdits();
  },

  /** Load the edits from localStorage, except those that a newer revision has applied. */
  restoreEdits() {
    try {
      const { edits = [], saved = [], revisions: oldCount = 0 } = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? {};
      const { revision, revisions } = this.state;
      const wasApplied = createEntryMatcher(revisions.slice(oldCount).flatMap(({ entries }) => entries));
      const currentEntries = [];
      for (let node = revisions[revision]; node; node = revisions[node.parent]) currentEntries.push(...node.entries);
      const [wasPending, isCurrent] = [edits.flat(), currentEntries].map(createEntryMatcher);
      const hasNewRevision = oldCount < revisions.length;
      this.edits = edits.filter((edit) => !edit.every(wasApplied));
      this.savedEntries = saved.filter((entry) => wasPending(entry) ? !wasApplied(entry) : !hasNewRevision || isCurrent(entry));
    } catch {
      showNotice(STORAGE_WARNING);
    }
    this.onChange();
  },

  storeEdits() {
    const record = { edits: this.edits, saved: this.savedEntries, revisions: this.state.revisions.length };
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify(record));
    } catch {
      showNotice(STORAGE_WARNING);
    }
    $("apply").hidden = true;
    this.onChange();
  },

  async commitEdit(entries) {
    this.edits.push(entries);
    this.redoStack = [];
    this.storeEdits();
  },
  async undoEdit() {
    this.redoStack.push(this.edits.pop());
    this.storeEdits();
  },
  async redoEdit() {
    this.edits.push(this.redoStack.pop());
    this.storeEdits();
  },
  async checkoutRevision(revision) { showCommand(`revision=${revision}`); },

  /** Download the corrections file, and show the command that applies it. */
  async downloadCorrections() {
    const entries = [{ result: RESULT.fingerprint }, ...this.revertedEntries.map((undo) => ({ undo })), ...this.pendingEntries];
    const text = `[${entries.map((entry) => JSON.stringify(entry)).join(",\n ")}]\n`;
    // Browsers rename a download whose name exists, and the command would then apply the older file.
    const download = `corrections-${new Date().toISOString().replace(/\D/g, "")}.json`;
    createElement("a", { download, href: URL.createObjectURL(new Blob([text], { type: "application/json" })) }).click();
    this.savedEntries = [...this.revertedEntries, ...this.pendingEntries];
    this.storeEdits();
    showCommand(`prompts="$HOME/Downloads/${download}"`);
  },
};

function showCommand(argument) {
  const directory = decodeURIComponent(new URL(".", location).pathname).replace(/^\/(?=\w:)|\/$/g, "");
  $("command").textContent = `hvx input='${directory.replaceAll("'", "'\\''")}' ${argument} export=review`;
  $("apply").hidden = false;
}

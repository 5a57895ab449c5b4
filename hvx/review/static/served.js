// The backend of the page that hvx.review serves. The store holds all state, and the page persists no edits.

const POLL_INTERVAL_MS = 700;

async function fetchJson(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("hvx.review is not responding. All accepted edits are saved; restart it.");
  });
  const json = await response.json();
  if (!response.ok) throw new Error(json.error);
  return json;
}

// The cache key includes the store's version, so that outdated masks are never shown.
const fetchMasks = createCachedLoader(8, fetchJson);
const fetchAppearance = createCachedLoader(5000, fetchJson);

const backend = {
  kind: "served",
  state: RESULT.state,
  pendingEntries: [],
  revertedEntries: [],
  redoStack: [],

  loadPackets: (gopIndex) => fetchJson(`packets/${gopIndex}`),
  loadMasks(gopIndex) { return fetchMasks(`masks/${gopIndex}?version=${this.state.version}`); },
  loadAppearance: ({ id, best }) => fetchAppearance(`appearance/${id}/${best}`),
  previewEdit: (entries) => fetchJson("preview", { entries }),
  /** Encode the crop of `id` on `frame` now, since a click on it is likely. */
  prefetchFeatures(id, frame) { fetchJson("prefetch", { id, frame }).catch(() => {}); },

  get parentRevision() { return this.state.revisions[this.state.revision].parent; },
  /** The child revision that was undone last, or else the newest child. */
  get childRevision() {
    const isChild = (revision) => this.state.revisions[revision].parent === this.state.revision;
    return this.redoStack.findLast(isChild) ?? [...this.state.revisions.keys()].findLast(isChild);
  },
  get canUndo() { return this.parentRevision !== null; },
  get canRedo() { return this.childRevision !== undefined; },

  async watchState(onChange) {
    this.onChange = onChange;
    $("all-results").hidden = RESULT.alone;
    onChange();
    for (let errorMessage = ""; ; await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS))) {
      try {
        await this.refreshState();
        if (errorMessage) showNotice(errorMessage = "");
      } catch (error) {
        showNotice(errorMessage = error.message);
      }
    }
  },

  /** Serialize the requests, so that a slow response cannot restore an older state. */
  refreshState() {
    const fetchState = async () => {
      const update = await fetchJson(`state?version=${this.state.version}`);
      Object.assign(this.state, update);
      if (update.people) this.onChange();
      else renderProgress();
    };
    return this.lastRefresh = Promise.resolve(this.lastRefresh).then(fetchState, fetchState);
  },

  /** The server rejects a change unless `seen` is its current revision. */
  async postChange(path, body) {
    try {
      await fetchJson(path, { ...body, seen: this.state.revision });
    } finally {
      await this.refreshState();
    }
  },

  commitEdit(entries) {
    this.redoStack = [];
    return this.postChange("edit", { entries });
  },
  checkoutRevision(revision) { return this.postChange("checkout", { revision }); },
  undoEdit() {
    this.redoStack.push(this.state.revision);
    return this.checkoutRevision(this.parentRevision);
  },
  redoEdit() { return this.checkoutRevision(this.childRevision); },
  updateExports() { return this.postChange("export", {}); },
};

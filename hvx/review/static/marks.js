// Converts pointer events to a draft: marks on one person's mask, which the user accepts or cancels.

const MAX_POINTS_PER_ENTRY = 256;

const draft = {
  entries: [],
  preview: null, // The mask that results from the first `previewedCount` entries
  previewedCount: 0,
  isNewPerson: false,

  /** If the draft has marks on a mask other than (frame, id), show them with a notice and return true. */
  reportConflict(frame, id) {
    const [entry] = this.entries;
    if (!entry || entry.frame === frame && entry.id === id) return false;
    seekFrame(entry.frame);
    showNotice("First accept (Enter) or cancel (Esc) these marks.");
    return true;
  },

  async setEntries(entries) {
    this.entries = entries;
    if (!entries.length) Object.assign(this, { preview: null, previewedCount: 0 });
    renderPage();
    if (!entries.length) return;
    try {
      const preview = await backend.previewEdit(entries);
      if (this.entries !== entries) return;
      if (preview) Object.assign(this, { preview, previewedCount: entries.length });
      else showNotice("Marked. The mask changes once you accept, save and run the command.");
      renderStage();
    } catch (error) {
      if (this.entries !== entries) return;
      showNotice(error.message);
      await this.setEntries(entries.slice(0, -1));
    }
  },

  /** Excludes the strokes that the preview includes, since they would cover its outline. */
  get visibleEntries() { return this.entries.filter((entry, i) => !entry.radius || i >= this.previewedCount); },

  commitEntries() {
    return enqueueChange(async () => {
      const { entries } = this;
      if (!entries.length) return;
      // Another tab may have used the new id since the draft started.
      const id = this.isNewPerson ? people.getNextId() : entries[0].id;
      await backend.commitEdit(entries.map((entry) => ({ ...entry, id })));
      this.isNewPerson = false;
      state.selectedId = id;
      await showFrame(state.targetFrame);
      await this.setEntries(this.entries.filter((entry) => !entries.includes(entry)));
    });
  },
};

const getBrushRadius = () => Math.max(Math.round(2 * toVideoPixels($("radius").value)) / 2, 0.5);

function addMarks(id, marks) {
  const frame = state.frame.index;
  if (draft.reportConflict(frame, id)) return renderPage();
  if (!draft.entries.length) draft.isNewPerson = !people.spans.has(id);
  state.selectedId = id;
  state.hiddenIds.delete(id);
  draft.setEntries([...draft.entries, ...marks.map((mark) => ({ frame, id, ...mark }))]);
}

/** Return the marks of a drag. A stroke of over MAX_POINTS_PER_ENTRY points is split into several. */
function getDragMarks({ path, box, tool, radius }) {
  if (tool === "click") return box ? [{ box }] : [];
  const marks = [];
  for (let i = 0; tool !== "pan" && i < Math.max(path.length - 1, 1); i += MAX_POINTS_PER_ENTRY - 1) {
    marks.push({ [tool]: path.slice(i, i + MAX_POINTS_PER_ENTRY), radius });
  }
  return marks;
}

stage.oncontextmenu = (event) => event.preventDefault();
stage.onpointerdown = (event) => {
  if (!state.frame) return;
  seekFrame(state.frame.index);
  stage.setPointerCapture(event.pointerId);
  const isNegative = event.button === 2 || event.shiftKey || event.ctrlKey; // Ctrl-click is a right-click on macOS.
  const isStroke = state.tool !== "click" && state.selectedId && !event.altKey;
  const tool = event.button === 1 ? "pan" : !isStroke ? "click" : isNegative ? "eraser" : state.tool;
  state.drag = { tool, isNegative, path: [getPointerPixel(event)], radius: getBrushRadius(), x: event.clientX, y: event.clientY };
};
stage.onpointermove = (event) => {
  const { drag } = state;
  const [x, y] = state.pointer = getPointerPixel(event);
  if (!drag) return state.tool !== "click" && renderStage();
  const [x0, y0] = drag.path[0];
  drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) >= 8;
  if (drag.tool === "pan") moveView([x0 - x, y0 - y]);
  else if (drag.tool !== "click") {
    if (String(drag.path.at(-1)) !== String([x, y])) drag.path.push([x, y]);
  } else if (drag.hasMoved && !drag.isNegative) {
    drag.box = [Math.min(x0, x), Math.min(y0, y), Math.max(x0, x) + 1, Math.max(y0, y) + 1];
  }
  renderStage();
};
stage.onpointerup = (event) => {
  const { drag } = state;
  state.drag = null;
  if (!drag || drag.tool === "pan") return;
  const { box, path: [point] } = drag;
  if (drag.tool !== "click") addMarks(state.selectedId, getDragMarks(drag));
  else if (box && Math.min(box[2] - box[0], box[3] - box[1]) >= 4) {
    // The draft's person, or a requested new person, takes precedence over the best match by IoU.
    const explicitId = draft.entries.length || state.selectedId === people.getNextId() ? state.selectedId : null;
    addMarks(explicitId ?? findPersonInBox(state.frame, box) ?? people.getNextId(), [{ box }]);
  } else if (drag.hasMoved) renderStage();
  else if (event.altKey || !state.selectedId) selectPerson(findPersonAtPixel(state.frame, point));
  else addMarks(state.selectedId, [{ [drag.isNegative ? "not_points" : "points"]: [point] }]);
};
stage.onpointercancel = stage.onpointerleave = () => {
  state.drag = state.pointer = null;
  renderStage();
};
stage.addEventListener("wheel", (event) => {
  event.preventDefault();
  moveView([0, 0], Math.exp(-clampValue(event.deltaY, -100, 100) / 400), getPointerPixel(event));
  renderStage();
}, { passive: false });

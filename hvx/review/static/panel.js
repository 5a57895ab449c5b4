// The side panel: the available actions, the pending edits, and the revisions.

const TOOLS = ["click", "brush", "eraser"];

function describeEntries(entries) {
  const [entry] = entries;
  if (!entry) return "The original";
  if (entries.some(({ id, frame }) => entries.length > 1 && (!id || id !== entry.id || frame !== entry.frame))) {
    return `${describeEntries([entry])}, and ${entries.length - 1} more`;
  }
  if (entry.merge) return `Merge ${entry.merge.slice(1).join(", ")} into ${entry.merge[0]}`;
  if (entry.split) return `Frame ${entry.frame}: ${entry.split} goes on as ${entry.new_id}`;
  if (entry.drop) return `Drop ${entry.drop}`;
  const action = entries.length > 1 ? `${entries.length} marks on`
    : entry.mask ? "drawn mask of" : entry.box ? "box round" : entry.points || entry.brush ? "add to" : "remove from";
  return `Frame ${entry.frame}: ${action} ${entry.id}`;
}

function createListItem(textContent, onclick, isCurrent = false) {
  const item = createElement("li");
  item.append(createElement("button", { textContent, onclick, ariaCurrent: isCurrent }));
  return item;
}

/** Replace the children only if `key` has changed, so that a click on one is not lost. */
function updateChildren(element, key, createChildren) {
  if (element.dataset.key !== key) element.replaceChildren(...createChildren());
  element.dataset.key = key;
}

function renderCorrections() {
  const { revision, revisions } = backend.state;
  $("entries").replaceChildren(
    ...backend.revertedEntries.map((entry) => createListItem(`Take back: ${describeEntries([entry])}`)),
    ...(backend.edits ?? []).map((edit) => createListItem(describeEntries(edit), () => seekFrame(edit[0].frame ?? state.targetFrame))),
  );
  updateChildren($("revisions"), `${revision} of ${revisions.length}`, () => revisions.map(({ entries }, index) => {
    const onClick = () => requestChange(() => backend.checkoutRevision(index));
    return createListItem(`${index}. ${describeEntries(entries)}`, onClick, index === revision);
  }).reverse());
  renderProgress();
}

function renderProgress() {
  const { work: progress = "", stale = [], busy } = backend.state;
  $("progress").textContent = progress || (stale.length ? `Out of date: ${stale.join(", ")}` : "");
  $("export").disabled = !stale.length;
  document.body.dataset.busy = Boolean(busy || state.queuedChangeCount || state.frameLoad);
}

/** Return the displayed frame's untracked candidates, except those that a pending entry adds. */
function getUntrackedCandidates() {
  const added = new Set(backend.pendingEntries.filter((entry) => entry.box).map((entry) => `${entry.frame} ${entry.box}`));
  return backend.state.leftOut.filter(({ frame, box }) => frame === state.frame?.index && !added.has(`${frame} ${box}`));
}

function renderCandidateButtons(candidates) {
  updateChildren($("untracked"), JSON.stringify(candidates), () => candidates.map(({ frame, box, score }, i) => createElement("button", {
    textContent: `Add ${getCandidateLabel(i)} (${Math.round(100 * score)}%)`,
    onclick: ignoreDoubleClick(() => commitEdit([{ frame, id: people.getNextId(), box }], people.getNextId())),
  })));
}

/** Update the panel, the timeline rows and the stage from `state`. */
function renderPage() {
  const ids = people.getIds();
  const isExisting = ids.includes(state.selectedId);
  if (!isExisting && state.selectedId !== people.getNextId()) state.selectedId = null;
  if (!ids.includes(state.soloId)) state.soloId = null;
  $("selection").textContent = isExisting ? `Person ${state.selectedId}`
    : state.selectedId ? `New person ${state.selectedId}: click or box them`
    : ids.length ? "Click a person to choose them" : "Nobody here: drag a box to add a person";
  $("person").disabled = !isExisting;
  $("draft").disabled = !draft.entries.length;
  $("draft-summary").textContent = draft.entries.length ? describeEntries(draft.entries) : "";
  $("undo").disabled = !backend.canUndo && !draft.entries.length;
  $("redo").disabled = !backend.canRedo;
  $("save").disabled = !backend.pendingEntries.length && !backend.revertedEntries.length && !draft.entries.length;
  $("next-hide-moment").hidden = !backend.state.hideMoments?.length;
  $("next-untracked").hidden = !backend.state.leftOut.length;
  for (const tool of TOOLS) $(tool).ariaPressed = tool === state.tool;
  for (const row of $("rows").children) {
    const id = Number(row.dataset.id);
    row.classList.toggle("selected", id === state.selectedId);
    row.querySelector(".hide").ariaPressed = state.hiddenIds.has(id);
    row.querySelector(".solo").ariaPressed = state.soloId === id;
  }
  renderStage();
}

// The page's state, and the handlers of its keys and buttons.

const state = {
  targetFrame: FIRST_FRAME, // The index of the last requested frame
  frame: null, // The displayed frame, to which all clicks refer
  isFrameStale: false, // Whether its masks have changed since it was loaded
  frameLoad: null, // The promise of the load in progress
  queuedChangeCount: 0,
  selectedId: null,
  soloId: null,
  hiddenIds: new Set(),
  tool: "click",
  visitedUncertainFrames: [],
  lastUntrackedFrame: null,
  hideMomentIndex: -1,
  playbackToken: null,
  drag: null,
  pointer: null,
};

const isPersonVisible = (id) => state.soloId ? id === state.soloId : !state.hiddenIds.has(id);

function renderStage() {
  if (!state.frame) return;
  const isOnFrame = (entry) => entry.id && entry.frame === state.frame.index;
  const [areMasksEnabled, untracked] = [$("masks").checked, getUntrackedCandidates()];
  drawStage(state.frame, {
    isVisible: (id) => areMasksEnabled && isPersonVisible(id),
    selectedId: state.selectedId,
    preview: draft.entries.some(isOnFrame) ? draft.preview : null,
    marks: [...[...backend.pendingEntries, ...draft.visibleEntries].filter(isOnFrame), ...state.drag ? getDragMarks(state.drag) : []],
    untracked: areMasksEnabled ? untracked : [],
    brush: state.tool !== "click" && state.pointer && { position: state.pointer, radius: getBrushRadius() },
  });
  stage.dataset.previewed = draft.previewedCount;
  renderCandidateButtons(untracked);
}

/** Display frame `index`. Of the requests made during a load, only the last is loaded next. */
function showFrame(index) {
  state.targetFrame = clampValue(Math.round(index), FIRST_FRAME, LAST_FRAME);
  $("scrub").value = state.targetFrame;
  if (document.activeElement !== $("frame")) $("frame").value = state.targetFrame;
  $("timeline").style.setProperty("--playhead", `${(state.targetFrame - FIRST_FRAME + 0.5) / FRAME_COUNT * 100}%`);
  $("timestamp").textContent = new Date(1000 * getSeconds(state.targetFrame)).toISOString().slice(11, 23);
  state.frameLoad ??= loadTargetFrame().finally(() => {
    state.frameLoad = null;
    renderProgress();
  });
  renderProgress();
  return state.frameLoad;
}

async function loadTargetFrame() {
  try {
    while (state.isFrameStale || state.frame?.index !== state.targetFrame) {
      state.isFrameStale = false;
      state.frame = await loadFrame(state.targetFrame);
      renderStage();
    }
  } catch (error) {
    pausePlayback();
    showNotice(`Cannot show the video: ${error.message}`);
  }
}

let prefetchTimer = null;
/** Prefetch the features for a click once the selection and the frame are unchanged for 200 ms. */
function schedulePrefetch() {
  clearTimeout(prefetchTimer);
  prefetchTimer = setTimeout(() => {
    if (state.selectedId && !draft.entries.length) backend.prefetchFeatures(state.selectedId, state.targetFrame);
  }, 200);
}

function seekFrame(index) {
  pausePlayback();
  showNotice("");
  if (index !== state.targetFrame) schedulePrefetch();
  showFrame(index);
}

function pausePlayback() {
  state.playbackToken = null;
  $("play").textContent = "Play";
}

async function togglePlayback() {
  if (state.playbackToken) return pausePlayback();
  const token = state.playbackToken = Symbol();
  $("play").textContent = "Pause";
  if (state.targetFrame === LAST_FRAME) await showFrame(FIRST_FRAME);
  const originMs = performance.now() - 1000 * getSeconds(state.targetFrame);
  while (state.playbackToken === token && state.targetFrame < LAST_FRAME) {
    loadFrame(Math.min(state.targetFrame + GOP_SIZE, LAST_FRAME)).catch(pausePlayback);
    let index = state.targetFrame;
    while (1000 * getSeconds(index + 1) <= performance.now() - originMs) index++;
    await showFrame(index);
    await new Promise(requestAnimationFrame);
  }
  if (state.playbackToken === token) pausePlayback();
}

/** Corrections reorder the ranking, so the next frame is the most uncertain one that is unvisited. */
function seekUncertainFrame(isBackward) {
  const visited = state.visitedUncertainFrames;
  const isEligible = ([storedId, frame]) => {
    const id = people.resolveId(storedId, frame);
    return id && isPersonVisible(id) && !visited.some((item) => item[0] === storedId && item[1] === frame);
  };
  if (draft.reportConflict()) return;
  if (isBackward && visited.length > 1) visited.pop();
  const target = isBackward ? visited.pop() : backend.state.doubts.find(isEligible);
  if (!target) return showNotice("No more doubts in that direction.");
  visited.push(target);
  const [storedId, frame] = target;
  const { track = [], first } = people.stored.get(storedId) ?? {};
  seekFrame(frame);
  selectPerson(people.resolveId(storedId, frame));
  const byte = track[frame - first];
  const cause = byte ? `confidence ${byte % KEYFRAME_FLAG - 1}%` : "suddenly without a mask";
  showNotice(`Doubt ${visited.length}: person ${state.selectedId ?? storedId}, ${cause}`);
}

function seekUntrackedCandidate() {
  const frames = [...new Set(backend.state.leftOut.map(({ frame }) => frame))];
  if (!frames.length) return showNotice("Nobody is known to be left out.");
  seekFrame(state.lastUntrackedFrame = frames[(frames.indexOf(state.lastUntrackedFrame) + 1) % frames.length]);
}

function seekHideMoment() {
  const moments = backend.state.hideMoments ?? [];
  if (!moments.length) return showNotice("hide.mp4 has no moment to check.");
  state.hideMomentIndex = (state.hideMomentIndex + 1) % moments.length;
  const [frame, reason] = moments[state.hideMomentIndex];
  seekFrame(frame);
  showNotice(`Check ${state.hideMomentIndex + 1} of ${moments.length}: ${reason}`);
}

function selectPerson(id) {
  if (id !== state.selectedId && draft.reportConflict()) return;
  state.selectedId = id;
  schedulePrefetch();
  renderPage();
  document.querySelector(".row.selected")?.scrollIntoView({ block: "nearest" });
}

function selectTool(tool) {
  state.tool = tool;
  renderPage();
}

function toggleHidden(id) {
  if (!state.hiddenIds.delete(id)) state.hiddenIds.add(id);
  renderPage();
}

function toggleSolo(id) {
  state.soloId = state.soloId === id ? null : id;
  renderPage();
}

let changeQueue = Promise.resolve();
/** Run `action` after all queued changes, and show its error if it fails. */
function enqueueChange(action) {
  state.queuedChangeCount++;
  renderProgress();
  return changeQueue = changeQueue.then(action).catch((error) => showNotice(error.message)).finally(() => {
    state.queuedChangeCount--;
    renderProgress();
  });
}
const requestChange = (action) => draft.reportConflict() || enqueueChange(() => (showNotice(""), action()));
/** The second click of a double click would act on the state that the first click produced. */
const ignoreDoubleClick = (action) => (event) => event.detail < 2 && action();

function commitEdit(entries, nextSelectedId = null) {
  requestChange(async () => {
    await backend.commitEdit(entries);
    selectPerson(nextSelectedId);
  });
}

function undoEdit() {
  if (draft.entries.length) draft.setEntries(draft.entries.slice(0, -1));
  else requestChange(() => backend.canUndo && backend.undoEdit());
}

const redoEdit = () => requestChange(() => backend.canRedo && backend.redoEdit());

async function saveCorrections() {
  await draft.commitEntries();
  if (!$("save").disabled) backend.downloadCorrections?.();
}

function splitPerson() {
  const { index } = state.frame;
  const sides = new Set(people.getFrames(state.selectedId).map((frame) => frame < index));
  if (sides.size < 2) return showNotice(`A split needs masks of the person both before frame ${index} and from it on.`);
  commitEdit([{ split: state.selectedId, frame: index, new_id: people.getNextId() }], people.getNextId());
}

$("rows").onclick = ({ target }) => {
  const id = Number(target.closest(".row")?.dataset.id);
  if (target.matches(".hide")) toggleHidden(id);
  else if (target.matches(".solo")) toggleSolo(id);
  else if (id) selectPerson(id);
};
$("rows").onpointerdown = $("rows").onpointermove = (event) => {
  const lane = event.target.closest(".lane");
  if (lane && event.buttons) seekFrame(getPointerFrame(event, lane));
};
$("previous").onclick = () => seekFrame(state.targetFrame - 1);
$("next").onclick = () => seekFrame(state.targetFrame + 1);
$("play").onclick = togglePlayback;
$("next-uncertain").onclick = () => seekUncertainFrame(false);
$("scrub").oninput = $("frame").onchange = ({ target }) => seekFrame(Number(target.value));
$("masks").onchange = renderStage;
$("next-hide-moment").onclick = seekHideMoment;
$("next-untracked").onclick = seekUntrackedCandidate;
$("split").onclick = ignoreDoubleClick(splitPerson);
$("drop").onclick = ignoreDoubleClick(() => commitEdit([{ drop: state.selectedId }]));
$("merge").onclick = openMergeDialog;
for (const tool of TOOLS) $(tool).onclick = () => selectTool(tool);
$("new-person").onclick = () => selectPerson(people.getNextId());
$("accept").onclick = () => draft.commitEntries();
$("cancel").onclick = () => draft.setEntries([]);
$("undo").onclick = undoEdit;
$("redo").onclick = redoEdit;
$("save").onclick = saveCorrections;
$("export").onclick = ignoreDoubleClick(() => requestChange(() => backend.updateExports()));
// A focused control would consume Enter, the space bar and the arrow keys.
addEventListener("change", ({ target }) => target.blur());
addEventListener("click", ({ target, detail }) => detail && target.closest("button, summary")?.blur());
addEventListener("resize", renderRows);
addEventListener("beforeunload", (event) => draft.entries.length && event.preventDefault());

addEventListener("keydown", (event) => {
  const isActivation = [" ", "Enter"].includes(event.key) && event.target.matches("button, summary, a");
  if (isActivation || event.target.matches("#frame") || $("merge-dialog").open) return;
  const stride = event.shiftKey ? 10 : 1;
  const bindings = event.ctrlKey || event.metaKey ? { z: event.shiftKey ? redoEdit : undoEdit, y: redoEdit, s: saveCorrections } : {
    " ": togglePlayback,
    arrowleft: () => seekFrame(state.targetFrame - stride),
    arrowright: () => seekFrame(state.targetFrame + stride),
    home: () => seekFrame(FIRST_FRAME),
    end: () => seekFrame(LAST_FRAME),
    d: () => seekUncertainFrame(event.shiftKey),
    l: seekUntrackedCandidate,
    k: seekHideMoment,
    h: () => toggleHidden(state.selectedId),
    s: () => toggleSolo(state.selectedId),
    m: () => $("masks").click(),
    c: () => selectTool("click"),
    b: () => selectTool("brush"),
    e: () => selectTool("eraser"),
    n: () => selectPerson(people.getNextId()),
    enter: () => draft.commitEntries(),
    escape: () => draft.entries.length ? draft.setEntries([]) : selectPerson(null),
  };
  const action = bindings[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
});

showNotice("");
document.title = `${RESULT.name} · hvx review`;
document.body.className = backend.kind;
$("name").textContent = RESULT.name;
for (const input of [$("frame"), $("scrub")]) Object.assign(input, { min: FIRST_FRAME, max: LAST_FRAME });
// Restore the frame after a reload, so that the applied correction is visible.
addEventListener("pagehide", () => sessionStorage.setItem(location.pathname, state.targetFrame));
try {
  state.targetFrame = Number(sessionStorage.getItem(location.pathname));
} catch {
  // sessionStorage is unavailable, so the page opens on the first frame.
}
backend.watchState(() => {
  people.rebuildSpans();
  state.isFrameStale = true;
  renderCorrections();
  renderRows();
  renderPage();
  showFrame(state.targetFrame);
});

// The merge dialog: a thumbnail of each other person, in descending order of match score.

const GAP_SCALE_SECONDS = 5; // The time gap that lowers a match score by 0.1

/** Score `id` as a match for the person with masks on `targetFrames` and the colors `targetHistogram`. */
async function scoreMatch(id, targetFrames, targetHistogram) {
  const { histogram } = await people.loadAppearance(id);
  const frames = people.getFrames(id).sort((a, b) => a - b);
  const overlapCount = frames.filter((frame) => targetFrames.has(frame)).length;
  const endTimes = [frames[0], frames.at(-1)].map(getSeconds);
  let gap = Infinity;
  for (const frame of targetFrames) gap = Math.min(gap, ...endTimes.map((time) => Math.abs(time - getSeconds(frame))));
  const similarity = histogram.reduce((sum, fraction, i) => sum + Math.sqrt(fraction * (targetHistogram[i] ?? 0)), 0);
  // Simultaneous ids are different people, but the penalty is proportional: two tracks of one person may overlap briefly.
  const score = similarity - overlapCount / Math.min(frames.length, targetFrames.size) - 0.2 * gap / (gap + GAP_SCALE_SECONDS);
  return { id, frames, overlapCount, score: score || -1 };
}

async function openMergeDialog() {
  const { selectedId } = state;
  if (draft.reportConflict()) return;
  const thumbnail = createElement("img", { alt: "" });
  $("merge-title").replaceChildren(thumbnail, `Who is the same as person ${selectedId}?`);
  $("cards").textContent = "Comparing…";
  // A closing dialog restores the focus to this button, where Enter would reopen it.
  $("merge").blur();
  $("merge-dialog").showModal();
  showThumbnail(thumbnail, selectedId);
  const targetFrames = new Set(people.getFrames(selectedId));
  const { histogram } = await people.loadAppearance(selectedId);
  const otherIds = people.getIds().filter((id) => id !== selectedId);
  const matches = await Promise.all(otherIds.map((id) => scoreMatch(id, targetFrames, histogram)));
  if (selectedId !== state.selectedId) return;
  $("cards").replaceChildren(...matches.sort((a, b) => b.score - a.score).map(({ id, frames, overlapCount }) => {
    const [card, image] = [createElement("button", { value: id }), createElement("img", { alt: "" })];
    showThumbnail(image, id);
    card.append(image, createElement("b", { textContent: id }));
    if (frames.length) card.append(createElement("small", { textContent: `frames ${frames[0]} to ${frames.at(-1)}` }));
    if (overlapCount) card.append(createElement("small", { textContent: `both on ${overlapCount}` }));
    card.onclick = () => {
      $("merge-dialog").close();
      commitEdit([{ merge: [id, selectedId] }], id);
    };
    return card;
  }));
  if (!matches.length) $("cards").textContent = "There is nobody else.";
}

// The timeline has one row per person, which shows presence, mask confidence, keyframes and cuts.

const FRAME_COUNT = LAST_FRAME - FIRST_FRAME + 1;

// Only visible rows allocate a canvas buffer, so that the load time is independent of the number of people.
const rowObserver = new IntersectionObserver((changes) => {
  for (const { target: row, isIntersecting } of changes) {
    const id = Number(row.dataset.id);
    if (!isIntersecting) row.querySelector("canvas").width = 0;
    else if (row.isConnected) {
      drawLane(row.querySelector("canvas"), id);
      showThumbnail(row.querySelector("img"), id);
    }
  }
});

/** Reuse the existing rows, so that a click on one is not lost while masks change. */
function renderRows() {
  rowObserver.disconnect();
  const oldRows = new Map([...$("rows").children].map((row) => [Number(row.dataset.id), row]));
  const rows = people.getIds().map((id) => oldRows.get(id) ?? createRow(id));
  if (rows.length !== oldRows.size || rows.some((row) => !row.isConnected)) $("rows").replaceChildren(...rows);
  for (const row of rows) rowObserver.observe(row);
}

function createRow(id) {
  const row = $("row").content.firstElementChild.cloneNode(true);
  row.dataset.id = row.querySelector("b").textContent = id;
  row.querySelector("b").style.color = `rgb(${people.getColor(id)})`;
  return row;
}

async function showThumbnail(image, id) {
  const { thumbnail } = await people.loadAppearance(id);
  if (thumbnail) image.src = thumbnail;
}

/** Draw each column's minimum confidence, so that a single bad frame is visible in a long video. */
function drawLane(canvas, id) {
  const columnCount = Math.min(canvas.clientWidth, FRAME_COUNT);
  const getColumn = (frame) => Math.floor((frame - FIRST_FRAME) * columnCount / FRAME_COUNT);
  const [minConfidences, hasKeyframe] = [new Uint8Array(columnCount), new Uint8Array(columnCount)];
  for (const [frame, byte] of people.iterateFrames(id)) {
    const column = getColumn(frame);
    minConfidences[column] = Math.min(minConfidences[column] || KEYFRAME_FLAG, byte % KEYFRAME_FLAG);
    hasKeyframe[column] ||= byte >= KEYFRAME_FLAG;
  }

  const [width, height] = [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight];
  const context = canvas.getContext("2d");
  const getLeft = (column) => Math.round(column * width / columnCount);
  const drawBar = (column, color, top, barHeight, barWidth = getLeft(column + 1) - getLeft(column)) => {
    context.fillStyle = color;
    context.fillRect(getLeft(column), top, barWidth, barHeight);
  };
  minConfidences.forEach((confidence, column) => {
    if (!confidence) return;
    const barHeight = Math.round(6 + (height - 12) * confidence / 100);
    const mixPercent = clampValue(2.5 * confidence - 125, 0, 100);
    drawBar(column, `color-mix(in oklab, hsl(200 55% 48%) ${mixPercent}%, hsl(20 90% 58%))`, height - barHeight, barHeight);
    if (hasKeyframe[column]) drawBar(column, "#fff", 0, 3);
  });
  for (const frame of RESULT.shots.slice(1)) drawBar(getColumn(frame), "#ffe14d", 0, height, 2);
  for (const frame of people.getMarkedFrames(id)) drawBar(getColumn(frame), "#3ddc84", 0, height, 3);
}

function getPointerFrame(event, lane) {
  const { left, width } = lane.getBoundingClientRect();
  return FIRST_FRAME + Math.floor((event.clientX - left) / width * FRAME_COUNT);
}

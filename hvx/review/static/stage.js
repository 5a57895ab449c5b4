// Draws a frame with its masks and marks. Drawing coordinates are video pixels.

const stage = $("stage");
const CANVAS_SCALE = 1600 / Math.max(RESULT.width, RESULT.height); // Canvas pixels per video pixel
stage.width = Math.round(RESULT.width * CANVAS_SCALE);
stage.height = Math.round(RESULT.height * CANVAS_SCALE);
stage.dataset.size = [RESULT.width, RESULT.height];
stage.style.setProperty("--aspect", RESULT.width / RESULT.height);

const view = { zoom: 1, x: 0, y: 0 }; // (x, y) is the video pixel at the top left.
const toVideoPixels = (canvasLength) => canvasLength / CANVAS_SCALE / view.zoom;

/** Pan the view by (dx, dy), and zoom by `factor` about the pixel (x, y). */
function moveView([dx, dy], factor = 1, [x, y] = [0, 0]) {
  const zoom = clampValue(view.zoom * factor, 1, 16);
  const getOrigin = (origin, anchor, size) => clampValue(anchor - (anchor - origin) * view.zoom / zoom, 0, size - size / zoom);
  Object.assign(view, { x: getOrigin(view.x + dx, x, RESULT.width), y: getOrigin(view.y + dy, y, RESULT.height), zoom });
}

/**
 * Draw `frame`, and the masks for which `isVisible(id)` is true.
 * `preview` replaces its person's mask, and `marks` are the entries that no mask reflects yet.
 */
function drawStage(frame, { isVisible, selectedId, preview, marks, untracked, brush }) {
  const context = stage.getContext("2d");
  context.setTransform(view.zoom * stage.width / RESULT.width, 0, 0, view.zoom * stage.height / RESULT.height, 0, 0);
  context.translate(-view.x, -view.y);
  context.drawImage(frame.image, 0, 0, RESULT.width, RESULT.height);
  Object.assign(context, { lineWidth: toVideoPixels(3), lineCap: "round", lineJoin: "round" });
  const masks = getMasks(frame).filter(({ id }) => id !== preview?.id);
  for (const mask of preview?.runs.length ? [...masks, preview] : masks) {
    if (!isVisible(mask.id)) continue;
    const [left, top, width] = mask.box;
    context.drawImage(renderMask(mask, people.getColor(mask.id), mask.id === selectedId ? 130 : 70), left, top);
    drawLabel(context, mask.id, people.getColor(mask.id), left + width / 2, top);
  }
  untracked.forEach(({ box }, i) => {
    drawBox(context, box, "#ffe14d", [toVideoPixels(8)]);
    drawLabel(context, getCandidateLabel(i), [255, 225, 77], (box[0] + box[2]) / 2, box[1]);
  });
  for (const mark of marks) {
    if (mark.box) drawBox(context, mark.box, "#fff");
    for (const point of mark.points ?? []) drawPoint(context, point, "+", "#1a9c4b");
    for (const point of mark.not_points ?? []) drawPoint(context, point, "−", "#d92d2d");
    if (mark.radius) drawStroke(context, mark.brush ?? mark.eraser, mark.radius, mark.brush ? "#1a9c4b99" : "#d92d2d99");
  }
  if (brush) drawStroke(context, [brush.position], brush.radius, "#fff6");
  stage.dataset.frame = frame.index;
}

const getCandidateLabel = (index) => String.fromCharCode(65 + index % 26) + (Math.floor(index / 26) || "");

/** Return the masks of `frame`, with their current ids. */
const getMasks = (frame) =>
  frame.masks.map((mask) => ({ ...mask, id: people.resolveId(mask.id, frame.index) })).filter(({ id }) => id);

/** Return a canvas with `mask` filled at `alpha` (0 to 255), and outlined opaquely. */
function renderMask(mask, [red, green, blue], alpha) {
  const [, , width, height] = mask.box;
  const pixels = decodeMask(mask);
  const image = new ImageData(width, height);
  const rgba = new Uint32Array(image.data.buffer);
  const border = Math.ceil(toVideoPixels(2));
  pixels.forEach((isInside, i) => {
    if (!isInside) return;
    const x = i % width;
    const isInterior = x >= border && x < width - border && pixels[i - border] && pixels[i + border]
      && pixels[i - border * width] && pixels[i + border * width];
    rgba[i] = (isInterior ? alpha : 255) << 24 | blue << 16 | green << 8 | red;
  });
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function drawLabel(context, text, color, x, top) {
  const y = Math.max(top - toVideoPixels(18), toVideoPixels(16));
  const width = toVideoPixels(14 + 17 * String(text).length);
  context.fillStyle = `rgb(${color})`;
  context.fillRect(x - width / 2, y - toVideoPixels(15), width, toVideoPixels(28));
  drawText(context, text, x, y, "#000");
}

function drawPoint(context, [x, y], sign, color) {
  context.beginPath();
  context.arc(x + 0.5, y + 0.5, toVideoPixels(13), 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: color, strokeStyle: "#fff" });
  context.fill();
  context.stroke();
  drawText(context, sign, x + 0.5, y + 0.5, "#fff");
}

/** Draw `text` in canvas pixels, since browsers round small font sizes. */
function drawText(context, text, x, y, color) {
  context.save();
  context.translate(x, y);
  context.scale(toVideoPixels(1), toVideoPixels(1));
  Object.assign(context, { font: "bold 24px sans-serif", fillStyle: color, textAlign: "center", textBaseline: "middle" });
  context.fillText(text, 0, 0);
  context.restore();
}

function drawBox(context, [left, top, right, bottom], color, dashes = []) {
  context.strokeStyle = color;
  context.setLineDash(dashes);
  context.strokeRect(left, top, right - left, bottom - top);
  context.setLineDash([]);
}

function drawStroke(context, points, radius, color) {
  context.save();
  Object.assign(context, { lineWidth: 2 * radius, strokeStyle: color });
  context.beginPath();
  context.moveTo(points[0][0] + 0.49, points[0][1] + 0.5); // A zero-length line is not drawn.
  for (const [x, y] of points) context.lineTo(x + 0.5, y + 0.5);
  context.stroke();
  context.restore();
}

/** Return the video pixel under the pointer of `event`. */
function getPointerPixel(event) {
  const { left, top, width, height } = stage.getBoundingClientRect();
  const toPixel = (fraction, origin, size) => clampValue(Math.floor(origin + fraction * size / view.zoom), 0, size - 1);
  const [x, y] = [(event.clientX - left) / width, (event.clientY - top) / height];
  return [toPixel(x, view.x, RESULT.width), toPixel(y, view.y, RESULT.height)];
}

function findPersonAtPixel(frame, [x, y]) {
  return getMasks(frame).find((mask) => {
    const [left, top, width] = mask.box;
    return x >= left && x < left + width && decodeMask(mask)[(y - top) * width + x - left];
  })?.id;
}

/** Return the id whose mask's box has the highest IoU with a box, if that IoU is sufficient. */
function findPersonInBox(frame, [x0, y0, x1, y1]) {
  const candidates = getMasks(frame).map(({ id, box: [left, top, width, height] }) => {
    const overlapWidth = Math.max(Math.min(x1, left + width) - Math.max(x0, left), 0);
    const intersection = overlapWidth * Math.max(Math.min(y1, top + height) - Math.max(y0, top), 0);
    const iou = intersection / ((x1 - x0) * (y1 - y0) + width * height - intersection);
    // A mask that misses most of its person has a low IoU, but is still inside the box.
    return { id, iou, isMatch: iou >= 0.5 || iou >= 0.2 && intersection >= 0.9 * width * height };
  });
  return candidates.filter(({ isMatch }) => isMatch).sort((a, b) => b.iou - a.iou)[0]?.id;
}

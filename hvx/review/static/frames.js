// Loads frames on demand. Each frame includes its masks, so that the two stay synchronized.

const FIRST_FRAME = RESULT.start;
const LAST_FRAME = FIRST_FRAME + RESULT.times.length - 1;
const GOP_SIZE = RESULT.group;

const $ = (id) => document.getElementById(id);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const showNotice = (text) => { $("notice").textContent = text; };
const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);
const getSeconds = (frame) => RESULT.times[frame - FIRST_FRAME];

/** Wrap the async function `loadValue` in an LRU cache of `maxSize` entries. */
function createCachedLoader(maxSize, loadValue) {
  const cache = new Map();
  return (key) => {
    const promise = cache.get(key) ?? loadValue(key);
    promise.catch(() => cache.delete(key));
    cache.delete(key);
    cache.set(key, promise);
    if (cache.size > maxSize) cache.delete(cache.keys().next().value);
    return promise;
  };
}

const decodeGop = createCachedLoader(4, async (gopIndex) => {
  const packets = await backend.loadPackets(gopIndex);
  const images = [];
  const decoder = new VideoDecoder({
    output: (videoFrame) => images.push(createImageBitmap(videoFrame).finally(() => videoFrame.close())),
    error: console.error, // flush() also rejects.
  });
  decoder.configure({ codec: "avc1.42c028" });
  packets.forEach((packet, timestamp) => {
    decoder.decode(new EncodedVideoChunk({ type: timestamp ? "delta" : "key", timestamp, data: decodeBase64(packet) }));
  });
  await decoder.flush();
  decoder.close();
  return Promise.all(images);
});

/** Return the source's frame `index`, as {index, image, masks}. */
async function loadFrame(index) {
  const [gopIndex, offset] = [Math.floor((index - FIRST_FRAME) / GOP_SIZE), (index - FIRST_FRAME) % GOP_SIZE];
  const [images, masks] = await Promise.all([decodeGop(gopIndex), backend.loadMasks(gopIndex)]);
  return { index, image: images[offset], masks: masks[offset] };
}

/** Return the pixels in a run-length encoded mask's box, one byte each. */
function decodeMask({ box: [, , width, height], runs }) {
  const pixels = new Uint8Array(width * height);
  let offset = 0;
  runs.forEach((length, i) => pixels.fill(i % 2, offset, (offset += length)));
  return pixels;
}

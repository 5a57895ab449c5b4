// The current person ids: the store's people, with the pending entries applied to them.

const KEYFRAME_FLAG = 128; // The other bits of a track's byte are 1 + percent confidence, or 0 if absent.

const people = {
  stored: new Map(),
  spans: new Map(), // Maps each id to the frames `start` to `stop` of the stored person `storedId`.

  rebuildSpans() {
    this.stored = new Map(backend.state.people.map((person) => [person.id, { ...person, track: decodeBase64(person.track) }]));
    this.spans = new Map([...this.stored.keys()].map((id) => [id, [{ storedId: id, start: FIRST_FRAME, stop: Infinity }]]));
    for (const entry of backend.pendingEntries) {
      if (entry.merge) this.reassignSpans(entry.merge[1], entry.merge[0]);
      else if (entry.split) this.reassignSpans(entry.split, entry.new_id, entry.frame);
      else if (entry.drop) this.spans.delete(entry.drop);
      else if (!this.spans.has(entry.id)) this.spans.set(entry.id, []);
    }
  },

  reassignSpans(id, newId, startFrame = FIRST_FRAME) {
    const clipSpans = (min, max) => (this.spans.get(id) ?? [])
      .map(({ storedId, start, stop }) => ({ storedId, start: Math.max(start, min), stop: Math.min(stop, max) }))
      .filter(({ start, stop }) => start < stop);
    this.spans.set(newId, [...this.spans.get(newId) ?? [], ...clipSpans(startFrame, Infinity)]);
    if (startFrame > FIRST_FRAME) this.spans.set(id, clipSpans(FIRST_FRAME, startFrame));
    else this.spans.delete(id);
  },

  getIds() { return [...this.spans.keys()].sort((a, b) => a - b); },
  getColor(id) { return this.stored.get(id)?.colour ?? [255, 255, 255]; },

  /** Return the current id of the person `storedId` on `frame`, or undefined if they are dropped. */
  resolveId(storedId, frame) {
    const hasSpan = (id) => this.spans.get(id)?.some((s) => s.storedId === storedId && s.start <= frame && frame < s.stop);
    return hasSpan(storedId) ? storedId : this.getIds().find(hasSpan);
  },

  /** Yield [frame, track byte] for each frame on which `id` has a mask. */
  *iterateFrames(id) {
    for (const { storedId, start, stop } of this.spans.get(id) ?? []) {
      const { track, first } = this.stored.get(storedId);
      for (let frame = Math.max(start, first); frame < Math.min(stop, first + track.length); frame++) {
        if (track[frame - first]) yield [frame, track[frame - first]];
      }
    }
  },
  getFrames(id) { return Array.from(this.iterateFrames(id), ([frame]) => frame); },

  getMarkedFrames(id) {
    const pendingFrames = backend.pendingEntries.filter((entry) => entry.id === id).map((entry) => entry.frame);
    return [...this.stored.get(id)?.marked ?? [], ...pendingFrames];
  },

  async loadAppearance(id) {
    const person = this.stored.get(id) ?? this.stored.get(this.spans.get(id)?.[0]?.storedId);
    const appearance = person && await backend.loadAppearance(person).catch(() => null);
    return { thumbnail: appearance?.thumbnail, histogram: appearance?.colours ?? [] };
  },

  getNextId() {
    return Math.max(backend.state.freeId, ...backend.pendingEntries.map((entry) => (entry.new_id ?? entry.id ?? 0) + 1));
  },
};

// The timeline. Drawing costs a search per pixel of the rows in sight, however many events there are.

const GUTTER = 72, AXIS_HEIGHT = 22, TRACK_GAP = 9, NARROWEST_VIEW = 2;
const HEIGHTS = { step: 14, state: 20, op: 14 };

const colourOf = (name) => ({ "safe point": "safe", redistribution: "recovery", replay: "replay" })[name];
const markColour = (category, title) =>
  ({ failure: "failure", gap: "faint" })[category] ?? (title === "resized" ? "resize" : "recovery");

/** Events that do not overlap, in order. */
class Lane {
  constructor(kind, count, buffer, offset) {
    Object.assign(this, { kind, count });
    [this.starts, this.ends, this.numbers] = [0, 1, 2].map(
      (column) => new Float64Array(buffer, offset + 8 * count * column, count));
    this.labels = new Uint32Array(buffer, offset + 24 * count, count);
    this.bytes = 28 * count + (count % 2) * 4;
    this.sums = new Float64Array(count + 1);
    for (let i = 0; i < count; i++) this.sums[i + 1] = this.sums[i] + this.ends[i] - this.starts[i];
  }

  /** The first event that ends after `time`. */
  after(time) {
    let low = 0, high = this.count;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > time) high = middle; else low = middle + 1;
    }
    return low;
  }

  timeBefore(time) {
    const i = this.after(time);
    return this.sums[i] + (i < this.count ? Math.max(0, time - this.starts[i]) : 0);
  }
}

class Timeline {
  constructor(summary, buffer) {
    this.summary = summary;
    this.canvas = document.getElementById("timeline");
    this.frame = document.getElementById("tracks");
    this.rows = [];
    this.height = 0;
    let offset = 0;
    for (const track of summary.tracks) {
      const lanes = track.lanes.map(({ kind, count }) => {
        const lane = new Lane(kind, count, buffer, offset);
        offset += lane.bytes;
        return lane;
      });
      const ofKind = (...kinds) => kinds.flatMap((kind) => lanes.filter((lane) => lane.kind === kind));
      const isFirst = this.rows.at(-1)?.track.rank !== track.rank;
      const add = (kind, lanes) => {
        this.rows.push({ kind, lanes, track, isFirst, top: this.height });
        this.height += HEIGHTS[kind] + 1;
      };
      if (ofKind("step", "upkeep").length) add("step", ofKind("step", "upkeep"));
      add("state", ofKind("waiting", "transfer"));
      ofKind("op").forEach((lane) => add("op", [lane]));
      this.height += TRACK_GAP;
    }
    this.spacer = this.frame.appendChild(document.createElement("div"));
    this.listen();
    this.show(summary.start, summary.end);
  }

  show(from, to) {
    const { start, end } = this.summary, margin = (end - start) / 200;
    const length = Math.max(Math.min(to - from, end - start + margin), NARROWEST_VIEW);
    this.from = Math.max(start, Math.min(from, end + margin - length));
    this.to = this.from + length;
    this.draw();
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  pan(time) { this.show(this.from + time, this.to + time); }
  get scale() { return (this.to - this.from) / (this.width - GUTTER); }
  timeAt(x) { return this.from + (x - GUTTER) * this.scale; }
  xOf(time) { return Math.min(Math.max(GUTTER + (time - this.from) / this.scale, GUTTER), this.width); }

  listen() {
    const canvas = this.canvas, tip = document.getElementById("tip");
    const on = (target, type, act) => target.addEventListener(type, act, { passive: false });
    on(document.getElementById("zoom-in"), "click", () => this.zoom(0.5));
    on(document.getElementById("zoom-out"), "click", () => this.zoom(2));
    on(document.getElementById("zoom-all"), "click", () => this.show(-Infinity, Infinity));
    on(window, "resize", () => this.draw());
    on(matchMedia("(prefers-color-scheme: dark)"), "change", () => this.draw());
    on(this.frame, "scroll", () => this.draw());
    on(canvas, "dblclick", (event) => this.zoom(0.25, this.timeAt(event.offsetX)));
    on(canvas, "pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
    on(canvas, "pointerleave", () => { tip.hidden = true; });
    on(canvas, "wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(Math.max(-0.5, Math.min(event.deltaY / 100, 0.5))), this.timeAt(event.offsetX));
    });
    on(canvas, "keydown", ({ key }) => {
      const stride = (this.to - this.from) / 5;
      if (key === "+" || key === "-") this.zoom(key === "+" ? 0.5 : 2);
      if (key === "ArrowLeft" || key === "ArrowRight") this.pan(key === "ArrowLeft" ? -stride : stride);
    });
    on(canvas, "pointermove", (event) => {
      if (event.buttons) this.pan(-event.movementX * this.scale);
      tip.textContent = event.buttons ? "" : this.describe(event.offsetX, event.offsetY + this.frame.scrollTop);
      tip.hidden = !tip.textContent;
      tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
      tip.style.top = `${event.clientY + 16}px`;
    });
  }

  nameOf(lane, i) {
    const [category, name] = this.summary.labels[lane.labels[i]], number = lane.numbers[i];
    if (category === "step") return name === "replay" ? `replay of step ${number}` : `step ${number}`;
    if (category === "upkeep") return `${name} before step ${number}`;
    if (category === "item") return `${name} ${number}`;
    if (category === "pair") return `${name} (${number < 0 ? "any rank" : `rank ${number}`})`;
    return number > 0 ? `${name} #${number}` : name;
  }

  describe(x, y) {
    const row = this.rows.find(({ top, kind }) => top <= y && y <= top + HEIGHTS[kind]);
    if (!row || x < GUTTER) return "";
    const near = this.summary.incidents.filter(
      ({ time, ranks }) => ranks.includes(row.track.rank) && Math.abs(time - this.timeAt(x)) < 3 * this.scale);
    if (near.length) return near.map(({ title, text }) => `${title}\n${text}`.trim()).join("\n\n");
    for (const lane of row.kind === "step" ? [...row.lanes].reverse() : row.lanes) {
      const i = lane.after(this.timeAt(x));
      if (i === lane.count || lane.starts[i] > this.timeAt(x + 1)) continue;
      const [, name, data, bytes, isIncomplete] = this.summary.labels[lane.labels[i]];
      const length = duration(lane.ends[i] - lane.starts[i]), late = lane.numbers[i];
      if (lane.kind === "transfer") return `transfer in ${name}\n${length}`;
      if (lane.kind === "waiting") return `waiting${late < 0 ? "" : ` for rank ${late}`} in ${name}\n${length}`;
      const lines = [this.nameOf(lane, i), `${data} ${size(bytes)}`.trim(), length, isIncomplete && "not completed"];
      return lines.filter(Boolean).join("\n");
    }
    return "";
  }

  pen(canvas, height) {
    canvas.width = this.width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    Object.assign(canvas.style, { width: `${this.width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    return Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  }

  draw() {
    const style = getComputedStyle(document.body), colours = {};
    this.colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    const height = Math.min(this.height, parseFloat(getComputedStyle(this.frame).maxHeight));
    this.spacer.style.height = `${this.height - height}px`;
    this.canvas.style.height = `${height}px`;
    this.width = this.frame.clientWidth;
    const pen = this.pen(this.canvas, height), scrolled = this.frame.scrollTop;
    this.drawAxis(this.pen(document.getElementById("axis"), AXIS_HEIGHT), pen, height);
    pen.translate(0, -scrolled);
    for (const row of this.rows) {
      if (row.top + HEIGHTS[row.kind] < scrolled || row.top > scrolled + height) continue;
      if (row.kind === "state") this.drawState(pen, row);
      else row.lanes.forEach((lane) => this.drawBoxes(pen, lane, row));
    }
    this.canvas.dataset.view = duration(this.to - this.from);
  }

  drawAxis(axis, pen, height) {
    const rough = 110 * this.scale, power = Math.floor(Math.log10(rough));
    const stride = [1, 2, 5, 10].map((factor) => factor * 10 ** power).find((value) => value >= rough);
    const [unit, exponent] = this.to - this.summary.start >= 1e6 ? ["s", 6] : ["ms", 3];
    const digits = Math.max(0, exponent - Math.floor(Math.log10(stride)));
    axis.fillStyle = this.colour("faint");
    pen.fillStyle = this.colour("line");
    for (let n = Math.ceil((this.from - this.summary.start) / stride); ; n++) {
      const x = this.xOf(this.summary.start + n * stride);
      if (!(x < this.width - 30)) break;
      axis.fillText(`${((n * stride) / 10 ** exponent).toFixed(digits)} ${unit}`, x, AXIS_HEIGHT / 2);
      pen.fillRect(Math.round(x), 0, 1, height);
    }
  }

  /** Each pixel shows how its stretch of time was shared. */
  drawState(pen, { lanes, track, top, isFirst }) {
    const height = HEIGHTS.state, isStraggler = isFirst && track.rank === this.summary.straggler;
    pen.save();
    pen.font = `${isStraggler ? "bold " : ""}${isFirst ? 13 : 10}px system-ui, sans-serif`;
    pen.fillStyle = this.colour(isFirst ? "ink" : "faint");
    const name = isFirst ? `rank ${track.rank}` : track.thread.replace("paradev-", "").slice(0, 14);
    pen.fillText(name, 0, top + height / 2, GUTTER - 6);
    pen.restore();
    pen.fillStyle = this.colour(isFirst ? "compute" : "page");
    for (const [start, end] of this.summary.ranks.find(({ rank }) => rank === track.rank).lives)
      pen.fillRect(this.xOf(start), top, this.xOf(end) - this.xOf(start), height);
    const filled = new Float32Array(this.width);
    for (const lane of lanes) {
      pen.fillStyle = this.colour(lane.kind);
      for (let x = GUTTER, before = lane.timeBefore(this.from); x < this.width; x++) {
        const upTo = lane.timeBefore(this.timeAt(x + 1)), share = (height * (upTo - before)) / this.scale;
        before = upTo;
        filled[x] += share;
        if (share > 0.05) pen.fillRect(x, top + height - filled[x], 1, share);
      }
    }
    for (const { time, category, title, ranks } of isFirst ? this.summary.incidents : []) {
      if (!ranks.includes(track.rank) || time < this.from || time > this.to) continue;
      pen.fillStyle = this.colour(markColour(category, title));
      const half = category === "failure" ? 0 : height / 2;  // so that a recovery hides no failure
      pen.fillRect(this.xOf(time) - 2, top + half, 4, height - half);
    }
  }

  drawBoxes(pen, lane, { top, kind }) {
    const height = HEIGHTS[kind];
    for (let i = lane.after(this.from); i < lane.count && lane.starts[i] < this.to; ) {
      const x = this.xOf(lane.starts[i]), width = this.xOf(lane.ends[i]) - x;
      const [, title, , , isIncomplete] = this.summary.labels[lane.labels[i]];
      pen.fillStyle = this.colour(isIncomplete ? "failure" : (kind === "step" && colourOf(title)) || "box");
      pen.fillRect(x, top, Math.max(width - 1, 1), height);
      const name = this.nameOf(lane, i), room = Math.floor((width - 6) / 6.2);
      if (room >= Math.min(name.length, 6)) {
        pen.fillStyle = this.colour(isIncomplete || lane.kind === "upkeep" ? "card" : "ink");
        pen.fillText(name.length > room ? `${name.slice(0, room - 1)}…` : name, x + 3, top + height / 2 + 1, width - 5);
      }
      i = Math.max(i + 1, lane.after(this.timeAt(x + 1)));
    }
  }
}

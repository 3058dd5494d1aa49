// The memory curve and the lifetime chart. They share a time axis, and the cost of drawing one
// depends on its pixels more than on the length of the log.
const GUTTER = 72, AXIS = 18, PHASE_STRIP = 16, TALLEST_ROW = 22, SHORTEST_TIME = 200;

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// How many of the sorted `items` have a `key` of at most `limit`.
function countUpTo(items, key, limit) {
  let low = 0, high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The part of an axis that is in view.
class Extent {
  constructor(whole, shortest) {
    Object.assign(this, { whole, shortest: Math.min(shortest, whole), from: 0, length: whole });
  }

  get isWhole() { return this.length >= this.whole; }
  at(share) { return this.from + share * this.length; }
  shareOf(value) { return (value - this.from) / this.length; }
  pan(share) { this.set(this.at(share), this.length); }

  set(from, length) {
    this.length = Math.min(Math.max(length, this.shortest), this.whole);
    this.from = Math.min(Math.max(from, 0), this.whole - this.length);
  }

  // What lies at `share` stays there.
  zoom(factor, share) {
    const fixed = this.at(share);
    this.set(this.from, this.length / factor);
    this.set(fixed - share * this.length, this.length);
  }
}

const time = new Extent(report.duration, SHORTEST_TIME);

function timeTicks(count) {
  const rough = time.length / Math.max(count, 1), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => power * multiple >= rough);
  const unit = Math.min(Math.max(Math.floor(Math.log10(time.at(1)) / 3), 0), 3);
  const decimals = Math.max(3 * unit - Math.floor(Math.log10(step) + 1e-9), 0);
  const ticks = [];
  for (let at = Math.ceil(time.from / step) * step; at <= time.at(1); at += step) {
    const label = `${(at / 1000 ** unit).toFixed(decimals)} ${TIME_UNITS[unit]}`;
    ticks.push({ at, label });
  }
  return ticks;
}

class Chart {
  constructor(canvas, top) {
    Object.assign(this, { canvas, top, context: canvas.getContext("2d") });
  }

  get width() { return Math.max(this.canvas.clientWidth - GUTTER, 1); }
  get height() { return this.canvas.clientHeight - this.top - AXIS; }
  x(at) { return time.shareOf(at) * this.width; }

  // Where a mouse event is, in shares of the plot.
  locate(event) {
    const box = this.canvas.getBoundingClientRect();
    return {
      x: (event.clientX - box.left - GUTTER) / this.width,
      y: (event.clientY - box.top - this.top) / this.height,
    };
  }

  fill(style, from, until, y, height) {
    const left = Math.max(this.x(from), -2), right = Math.min(this.x(until), this.width + 2);
    if (right < left) return;
    this.context.fillStyle = style;
    this.context.fillRect(left, y, Math.max(right - left, 1), height);
  }

  text(style, words, x, y, textAlign = "left") {
    Object.assign(this.context, { fillStyle: style, textAlign }).fillText(words, x, y);
  }

  clipped(top, draw) {
    this.context.save();
    this.context.beginPath();
    this.context.rect(0, top, this.width, this.height - top);
    this.context.clip();
    draw();
    this.context.restore();
  }

  draw() {
    const { canvas, context } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(GUTTER, this.top);
    Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    for (const { at, label } of timeTicks(this.width / 110)) {
      this.fill(colour("line"), at, at, 0, this.height);
      if (this.x(at) > this.width - 30) continue;
      this.text(colour("faint"), label, this.x(at), this.height + 11, "center");
    }
    this.drawContent();
  }
}

class MemoryChart extends Chart {
  static STACK = ["parameter", "input", "gradient", "activation"].map((k) => KINDS.indexOf(k));

  constructor(canvas) {
    super(canvas, PHASE_STRIP + 6);
    this.ops = [...report.ops].sort((a, b) => a.start - b.start);
    this.phases = [];
    for (const { phase, start, length } of this.ops) {
      if (this.phases.at(-1)?.phase !== phase) this.phases.push({ phase, start });
      this.phases.at(-1).end = start + length;
    }
  }

  y(bytes) { return this.height * (1 - bytes / (1.12 * Math.max(report.peak.total, 1))); }
  indexAt(at) { return countUpTo(report.memory, (point) => point.time, at) - 1; }
  zoom(factor, { x }) { time.zoom(factor, x); }
  pan({ x }) { time.pan(x); }

  drawContent() {
    const step = 2 ** Math.ceil(Math.log2(Math.max(report.peak.total / 4, 1)));
    for (let bytes = 0; this.y(bytes) >= 0; bytes += step) {
      this.fill(colour("line"), 0, report.duration, this.y(bytes), 1);
      this.text(colour("faint"), formatBytes(bytes).replace(".0", ""), -8, this.y(bytes), "right");
    }
    this.clipped(-this.top, () => {
      this.drawCurve();
      this.drawPhases();
      this.drawPeak();
    });
  }

  // A column of pixels shows the highest point within it, so no peak is lost.
  drawCurve() {
    const colours = KINDS.map(colour), columns = this.width * devicePixelRatio;
    for (let column = 0; column < columns; ++column) {
      const last = this.indexAt(time.at((column + 1) / columns));
      let point = null;
      for (let i = Math.max(this.indexAt(time.at(column / columns)), 0); i <= last; ++i) {
        if (!point || report.memory[i].total > point.total) point = report.memory[i];
      }
      if (!point) continue;
      let top = point.total;
      for (const kind of [...MemoryChart.STACK].reverse()) {
        const y = this.y(top);
        top -= point.bytes[kind];
        this.context.fillStyle = colours[kind];
        this.context.fillRect(column / devicePixelRatio, y, 1 / devicePixelRatio, this.y(top) - y);
      }
    }
  }

  drawPhases() {
    const [ground, ink] = ["line", "ink"].map(colour);
    let drawn = -Infinity;
    for (const { phase, start, end } of this.phases) {
      const left = Math.max(this.x(start), 0), right = Math.min(this.x(end), this.width);
      if (right < left || right < drawn + 2) continue;
      drawn = right;
      this.fill(ground, start, end - time.length / this.width, -this.top, PHASE_STRIP);
      if (right - left < 64) continue;
      this.text(ink, PHASES[phase], (left + right) / 2, PHASE_STRIP / 2 - this.top, "center");
    }
  }

  drawPeak() {
    const { time: at, total } = report.peak, isLeft = this.x(at) < this.width / 2;
    this.fill(colour("ink"), at, at, this.y(total) - 14, 14);
    this.text(colour("ink"), `peak ${formatBytes(total)}`, this.x(at) + (isLeft ? 6 : -6),
      this.y(total) - 9, isLeft ? "left" : "right");
  }

  explain({ x }) {
    const at = time.at(x), point = report.memory[this.indexAt(at)];
    if (!point) return [];
    const op = this.ops[countUpTo(this.ops, ({ start }) => start, at) - 1];
    return [
      `${formatBytes(point.total)} at ${formatTime(at)}`,
      ...KINDS.map((kind, i) => `${kind}s: ${formatBytes(point.bytes[i])}`),
      ...(op && at <= op.start + op.length ? [`in ${op.name} ${op.module}`] : []),
    ];
  }
}

// A row for each tensor, by kind and then by birth. Its height grows as the root of its bytes.
class LifetimeChart extends Chart {
  static ORDER = ["activation", "gradient", "input", "parameter"].map((k) => KINDS.indexOf(k));

  constructor(canvas) {
    super(canvas, 0);
    this.selected = null;
  }

  setTensors(tensors) {
    const place = (tensor) => LifetimeChart.ORDER.indexOf(tensor.kind);
    const largest = tensors.reduce((most, { bytes }) => Math.max(most, bytes), 1);
    let end = 0;
    const ordered = [...tensors].sort((a, b) => place(a) - place(b) || a.start - b.start);
    this.rows = ordered.map((tensor) => {
      const from = end;
      end += Math.max(Math.sqrt(tensor.bytes / largest), 0.1);
      return { tensor, from, until: end, area: tensor.bytes * (tensor.end - tensor.start) };
    });
    this.range = new Extent(Math.max(end, this.height / TALLEST_ROW), this.height / TALLEST_ROW / 6);
  }

  y(offset) { return this.range.shareOf(offset) * this.height; }
  indexAt(share) { return countUpTo(this.rows, (row) => row.until, this.range.at(share)); }

  tensorAt({ y }) {
    const lines = this.height * devicePixelRatio;
    return y >= 0 && y < 1 ? this.rowOfLine(Math.floor(y * lines), lines)?.tensor : undefined;
  }

  zoom(factor, { x, y }) {
    time.zoom(factor, x);
    this.range.zoom(factor, y);
  }

  pan({ x, y }) {
    time.pan(x);
    this.range.pan(y);
  }

  reveal(tensor) {
    const row = this.rows.find((candidate) => candidate.tensor === tensor);
    const life = tensor.end - tensor.start, length = this.range.shortest * 4;
    time.set(tensor.start - 0.1 * life, 1.2 * life);
    this.range.set(row.from - length / 2, length);
  }

  drawContent() {
    this.colours = Object.fromEntries(
      [...KINDS, "idle", "ink", "hover"].map((name) => [name, colour(name)]));
    const lines = this.height * devicePixelRatio;
    this.clipped(0, () => {
      for (let line = 0, drawn = null; line < lines; ++line) {
        const row = this.rowOfLine(line, lines);
        if (row && row !== drawn) this.drawRow(drawn = row, line);
      }
    });
    this.drawKindNames();
  }

  // Of the rows that share a line of pixels, the one with the most bytes x lifetime is drawn.
  rowOfLine(line, lines) {
    const first = this.indexAt((line + 0.5) / lines), end = this.indexAt((line + 1.5) / lines);
    let row = this.rows[first];
    for (let i = first + 1; i < end; ++i) if (this.rows[i].area > row.area) row = this.rows[i];
    return row;
  }

  drawRow({ tensor, from, until }, line) {
    const lineOf = (offset) => Math.round(this.y(offset) * devicePixelRatio);
    const { colours } = this, top = Math.min(lineOf(from), line), y = top / devicePixelRatio;
    const room = Math.max(lineOf(until) - top, 1) / devicePixelRatio;
    const height = room > 4 ? room - 1 : room;
    if (tensor === this.selected) this.fill(colours.hover, 0, report.duration, y - 1, height + 2);
    this.fill(colours[KINDS[tensor.kind]], tensor.start, tensor.end, y, height);
    if (tensor.isSaved) {
      this.fill(colours.idle, tensor.idleFrom, tensor.idleFrom + tensor.idle, y, height);
    }
    const { accesses } = tensor, startOf = (access) => opOf(access).start;
    const first = Math.max(countUpTo(accesses, startOf, time.from) - 1, 0);
    const stride = Math.ceil((countUpTo(accesses, startOf, time.at(1)) - first) / this.width) || 1;
    for (let i = first; i < accesses.length && startOf(accesses[i]) <= time.at(1); i += stride) {
      const { start, length } = opOf(accesses[i]);
      this.fill(colours.ink, start, start + length, y + 0.75 * height, height / 4);
    }
    if (room >= 11) this.drawName(tensor, y + 0.42 * height);
  }

  // Within the bar if it fits there, and otherwise beside it.
  drawName(tensor, y) {
    const name = tensor.name.slice(0, 120), width = this.context.measureText(name).width + 12;
    const left = Math.max(this.x(tensor.start), 0), right = Math.min(this.x(tensor.end), this.width);
    if (right < left) return;
    if (right - left < width && right + width > this.width) {
      this.text(this.colours.ink, name, left - 6, y, "right");
    } else {
      this.text(this.colours.ink, name, (right - left < width ? right : left) + 6, y);
    }
  }

  drawKindNames() {
    const placeOf = (row) => LifetimeChart.ORDER.indexOf(row.tensor.kind);
    LifetimeChart.ORDER.forEach((kind, place) => {
      const [first, end] = [place - 1, place].map((limit) => countUpTo(this.rows, placeOf, limit));
      if (first === end) return;
      const top = Math.max(this.y(this.rows[first].from), 0);
      const bottom = Math.min(this.y(this.rows[end - 1].until), this.height);
      if (bottom - top > 12) this.text(colour("faint"), KINDS[kind], -8, (top + bottom) / 2, "right");
    });
  }

  explain(place) {
    const tensor = this.tensorAt(place);
    return tensor ? [tensor.name, ...describe(tensor)] : [];
  }
}

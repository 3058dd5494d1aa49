// Fills the page, and connects the charts and tables to the pointer and the filters.
const memoryChart = new MemoryChart(byId("memory"));
const lifetimeChart = new LifetimeChart(byId("lifetimes"));

let isDrawPending = false;
function redraw() {
  byId("range").value = `${formatTime(time.length)} in view`;
  if (isDrawPending) return;
  isDrawPending = true;
  requestAnimationFrame(() => {
    isDrawPending = false;
    memoryChart.draw();
    lifetimeChart.draw();
  });
}

function painted(className, name, width = "") {
  const made = element("i", { className });
  Object.assign(made.style, { background: `var(--${name})`, width });
  return made;
}

function showSummary() {
  const { tensors, ops, peak, modules: [all] } = report;
  const saved = tensors.filter((tensor) => tensor.isSaved).length;
  const bytesOf = (kind) => peak.bytes[KINDS.indexOf(kind)];
  const figure = (title, value, note) => element(
    "div", {}, element("small", {}, title), element("b", {}, value), element("small", {}, note));
  const share = (part, whole) => `${Math.round((100 * part) / Math.max(whole, 1))}%`;
  const timeFigure = (title, spent) => figure(
    title, formatTime(spent), `${share(spent, report.duration)} of the time tracked`);
  byId("summary").textContent = `${formatTime(report.duration)}, ${formatCount(ops.length)} ops, ` +
    `${formatCount(tensors.length)} tensors, ${formatCount(saved)} saved for backward`;
  byId("truncated").hidden = !report.truncated;
  byId("figures").append(
    figure("Peak memory", formatBytes(peak.total), `on ${report.device}, at ${formatTime(peak.time)}`),
    figure("Activations at the peak", formatBytes(bytesOf("activation")),
      `${share(peak.saved, bytesOf("activation"))} saved for backward`),
    figure("Parameters at the peak", formatBytes(bytesOf("parameter")),
      `and ${formatBytes(bytesOf("gradient"))} of gradients`),
    timeFigure("Forward", all.forward),
    timeFigure("Backward", all.backward));
}

function showSlowLines() {
  byId("slow").hidden = report.slowLines.length === 0;
  for (const { place, code, percent, finding, advice } of report.slowLines) {
    byId("slow-lines").append(element(
      "div", {}, element("b", {}, `${percent}% of the step`), ` ${place}: ${finding}`,
      element("code", { hidden: !code }, code), element("span", { className: "hint" }, advice)));
  }
}

function showModules() {
  const total = (module) => module.forward + module.backward;
  const meter = (name, spent) => (
    painted("meter", name, `${(300 * spent) / Math.max(total(report.modules[0]), 1)}px`));
  new Table(byId("modules"), [
    { ...textColumn("Module", (m) => m.path), show: (m) => m.path || "(all)" },
    numberColumn("Forward", (m) => m.forward, formatTime),
    numberColumn("Backward", (m) => m.backward, formatTime),
    numberColumn("Both", total, formatTime),
    { title: "Share", value: (m) => -total(m),
      show: (m) => [meter("activation", m.forward), meter("gradient", m.backward)] },
  ]).setRows(report.modules);
}

const accessTable = new Table(byId("accesses"), [
  textColumn("Phase", (access) => PHASES[opOf(access).phase]),
  textColumn("Access", (access) => (isWrite(access) ? "write" : "read")),
  textColumn("Op", (access) => opOf(access).name),
  textColumn("Module", (access) => opOf(access).module),
  numberColumn("Op's start", (access) => opOf(access).start, formatTime),
  numberColumn("Op's time", (access) => opOf(access).length, formatTime),
], { pageRows: 10 });

function select(tensor) {
  const details = byId("details");
  lifetimeChart.selected = tensor;
  details.hidden = !tensor;
  if (tensor) {
    details.querySelector("h3").textContent = tensor.name;
    details.querySelector("p").textContent = describe(tensor).join("; ");
    accessTable.setRows(tensor.accesses);
  }
  redraw();
}

const tensorTable = new Table(byId("tensors"), [
  textColumn("Name", (t) => t.name),
  { ...textColumn("Kind", (t) => KINDS[t.kind]),
    show: (t) => [painted("swatch", KINDS[t.kind]), KINDS[t.kind]] },
  textColumn("Shape", (t) => t.shape),
  numberColumn("Size", (t) => t.bytes, formatBytes),
  numberColumn("Idle", (t) => (t.isSaved ? t.idle : -1), formatTime),
  numberColumn("Size \u00d7 idle", (t) => (t.isSaved ? t.bytes * t.idle : -1),
    (product) => `${formatBytes(product / 1e9)}\u00b7s`),
  numberColumn("Made", (t) => (t.op ? t.start : -1), formatTime),
  numberColumn("Freed", (t) => (t.isFreed ? t.end : -1), formatTime),
  textColumn("Saved by", (t) => t.savedBy),
  textColumn("Read again by", (t) => t.readBy),
], {
  sortBy: "Size \u00d7 idle",
  onClick(tensor) {
    lifetimeChart.reveal(tensor);
    select(tensor);
    byId("lifetimes").scrollIntoView({ block: "nearest" });
  },
});

const kindBoxes = KINDS.map((kind) => {
  const box = element("input", { type: "checkbox", checked: true, onchange: applyFilters });
  box.style.accentColor = `var(--${kind})`;
  byId("kinds").append(element("label", {}, box, kind));
  return box;
});

function applyFilters() {
  const words = byId("search").value.toLowerCase(), savedOnly = byId("saved-only").checked;
  const kinds = kindBoxes.map((box) => box.checked);
  const matches = (t) => [t.name, t.module, t.op].some((text) => text.toLowerCase().includes(words));
  const shown = report.tensors.filter(
    (t) => kinds[t.kind] && (t.isSaved || !savedOnly) && (!words || matches(t)));
  lifetimeChart.setTensors(shown);
  tensorTable.setRows(shown);
  redraw();
}

function showTooltip(lines, event) {
  const tooltip = Object.assign(byId("tooltip"), { hidden: !lines.length, textContent: lines.join("\n") });
  const beside = (at, size, room) => `${Math.max(at + 14 + size > room ? at - 14 - size : at + 14, 0)}px`;
  Object.assign(tooltip.style, { left: 0, top: 0 });
  Object.assign(tooltip.style, {
    left: beside(event.clientX, tooltip.offsetWidth, innerWidth),
    top: beside(event.clientY, tooltip.offsetHeight, innerHeight),
  });
}

function zoomFromButton(factor) {
  lifetimeChart.zoom(factor, { x: 0.5, y: 0.5 });
  redraw();
}

function followPointer(chart) {
  const { canvas } = chart;
  let held = null, travel = 0;
  canvas.addEventListener("wheel", (event) => {
    // With nothing left to zoom out of, the wheel scrolls the page.
    if (event.deltaY >= 0 && time.isWhole && (chart.range?.isWhole ?? true)) return;
    event.preventDefault();
    chart.zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.1 : 0.003)), chart.locate(event));
    redraw();
  }, { passive: false });
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    [held, travel] = [chart.locate(event), 0];
  };
  canvas.onpointermove = (event) => {
    const place = chart.locate(event);
    showTooltip(held || place.x < 0 ? [] : chart.explain(place), event);
    if (!held) return;
    chart.pan({ x: held.x - place.x, y: held.y - place.y });
    travel += Math.hypot((held.x - place.x) * chart.width, (held.y - place.y) * chart.height);
    held = place;
    redraw();
  };
  canvas.onlostpointercapture = () => { held = null; };
  canvas.onpointerleave = (event) => showTooltip([], event);
  canvas.onclick = (event) => travel < 4 && chart.tensorAt && select(chart.tensorAt(chart.locate(event)));
  canvas.ondblclick = () => zoomFromButton(0);
}

[memoryChart, lifetimeChart].forEach(followPointer);
byId("zoom-in").onclick = () => zoomFromButton(2);
byId("zoom-out").onclick = () => zoomFromButton(0.5);
byId("zoom-reset").onclick = () => zoomFromButton(0);
byId("search").oninput = byId("saved-only").onchange = applyFilters;
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
showSummary();
showSlowLines();
showModules();
applyFilters();

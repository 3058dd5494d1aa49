// The report as page.cpp wrote it, and the words for its numbers. Text from it is never markup.
const KINDS = ["input", "parameter", "activation", "gradient"];
const PHASES = ["forward", "backward", "optimizer"];
const TIME_UNITS = ["ns", "\u00b5s", "ms", "s"];

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function readReport() {
  const data = JSON.parse(byId("data").textContent);
  const texts = data.texts;
  const [duration, truncated, device, peakTime, peakSaved, ...peakBytes] = data.summary;
  const readTensor = (row, id) => {
    const [name, kind, shape, dtype, device, bytes, module, op, start, freed, idleFrom, idleUntil,
      savedBy, readBy] = row;
    return {
      name: texts[name], kind, shape: texts[shape], dtype: texts[dtype], device: texts[device],
      bytes, module: texts[module], op: texts[op], start, end: freed < 0 ? duration : freed,
      isFreed: freed >= 0, isSaved: idleFrom >= 0, idleFrom, idle: idleUntil - idleFrom,
      savedBy: texts[savedBy], readBy: texts[readBy], accesses: data.accesses[id],
    };
  };
  return {
    duration: Math.max(duration, 1),
    truncated,
    device: texts[device],
    peak: { time: peakTime, saved: peakSaved, bytes: peakBytes, total: sum(peakBytes) },
    tensors: data.tensors.map(readTensor),
    ops: data.ops.map(([name, module, phase, start, length]) => (
      { name: texts[name], module: texts[module], phase, start, length })),
    memory: data.memory.map(([time, ...bytes]) => ({ time, bytes, total: sum(bytes) })),
    modules: data.modules.map(([path, forward, backward]) => (
      { path: texts[path], forward, backward })),
    slowLines: data.slowLines.map(([file, line, code, percent, finding, advice]) => ({
      place: `${texts[file]}:${line}`, code: texts[code], percent, finding: texts[finding],
      advice: texts[advice],
    })),
  };
}

const report = readReport();
const opOf = (access) => report.ops[Math.floor(access / 2)];
const isWrite = (access) => access % 2 === 1;

function scaled(value, step, fine, units) {
  let unit = 0;
  for (; value >= step - 0.05 && unit + 1 < units.length; ++unit) value /= step;
  return `${value.toFixed(unit === 0 ? 0 : value < fine ? 2 : 1)} ${units[unit]}`;
}
const formatBytes = (bytes) => scaled(bytes, 1024, 0, ["B", "KiB", "MiB", "GiB", "TiB"]);
const formatTime = (nanoseconds) => scaled(nanoseconds, 1000, 10, TIME_UNITS);
const formatCount = (count) => count.toLocaleString("en");

function describe(tensor) {
  return [
    `${KINDS[tensor.kind]} ${tensor.shape} ${tensor.dtype} on ${tensor.device}, ` +
      formatBytes(tensor.bytes),
    tensor.op && `made by ${tensor.op} at ${formatTime(tensor.start)}`,
    tensor.isSaved && `saved by ${tensor.savedBy || "an unseen op"}, idle for ${formatTime(tensor.idle)}`,
    tensor.readBy && `read again by ${tensor.readBy}`,
    tensor.isFreed ? `freed at ${formatTime(tensor.end)}` : "alive at the end",
  ].filter(Boolean);
}

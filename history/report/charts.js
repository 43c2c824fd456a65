// Elements and SVG charts. Nothing here parses markup, so text from the database can only ever be text.
//
// The charts are our own because no plotting library suits both toolchains. conda-forge lacks Chart.js and dygraphs.
// D3 is release 3 in Debian 12 and 5 in conda-forge, whose interfaces differ. Debian's Plotly is an 8.7 MB script from
// 2021, major releases behind conda-forge's, and every report would carry it.
"use strict";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const grouped = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const figure = (value, digits = 3) => (value >= 1e6 ? value.toExponential(1) : String(+value.toPrecision(digits)));
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function duration(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([least]) => ns >= least) ?? [1, "ns"];
  return `${figure(ns / size)} ${unit}`;
}

// A ratio as a change: +1.6%, −63%, ×12.
function percent(ratio) {
  if (ratio >= 3) return `×${figure(ratio, 2)}`;
  const size = Math.abs(ratio - 1) * 100;
  return size < 0.05 ? "0%" : `${ratio > 1 ? "+" : "−"}${+size.toFixed(size < 10 ? 1 : 0)}%`;
}

const PLOT = { width: 350, height: 170, left: 46, right: 336, top: 20, bottom: 146 };
const scale = (low, high, from, to) => (value) =>
  high === low ? (from + to) / 2 : from + ((value - low) / (high - low)) * (to - from);
const trace = (points) => svg("polyline", { class: "trace", points: points.join(" ") });

// Round values between the two, about four of them.
function linearTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 5);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

// `yTicks` and `xTicks` are pairs of a position and a label.
function chart(title, note, yTicks, xTicks, ...marks) {
  const anchor = (x, label) => (x + 3.3 * label.length > PLOT.width ? "end" : "middle");
  return html("figure", {},
    html("figcaption", {}, html("b", {}, title), html("span", { class: "faint" }, note)),
    svg("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": `${title}: ${note}` },
      yTicks.map(([y, label]) => [
        svg("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y, y2: y }),
        svg("text", { x: PLOT.left - 6, y: y + 4, "text-anchor": "end" }, label),
      ]),
      xTicks.map(([x, label]) => svg("text", { x, y: PLOT.height - 7, "text-anchor": anchor(x, label) }, label)),
      marks));
}

// A strip of the plot that explains itself under the pointer.
const hover = (x, width, text) =>
  svg("rect", { class: "hover", x: x - width / 2, width, y: 0, height: PLOT.bottom }, svg("title", {}, text));

// Points are {value, label, tip, mark}, where a mark is {text, tone, step}; `step` colours the line to the point too.
// The axis is relative to the first point. It spans at least `least` either way, so that noise stays flat and
// a small step does not.
function historyChart(title, note, points, least) {
  const ratios = points.map((point) => point.value / points[0].value);
  const lowest = Math.min(...ratios), highest = Math.max(...ratios);
  const pad = Math.max(least - (highest - lowest) / 2, (highest - lowest) * 0.08);
  const low = Math.max(lowest - pad, 0), high = highest + pad;
  const x = scale(0, points.length - 1, PLOT.left + 20, PLOT.right - 20), y = scale(low, high, PLOT.bottom, PLOT.top);
  const at = (n) => [x(n), y(ratios[n])];
  const longest = Math.max(...points.map((point) => point.label.length));
  const stride = Math.max(1, Math.ceil((points.length - 1) / Math.floor(250 / (7 * longest + 8))));
  const labelled = []; // Where marks crowd, the latest keep their labels.
  const mark = (n) => {
    const { text, tone, step } = points[n].mark, [cx, cy] = at(n);
    const room = labelled.every(([lx, ly]) => Math.abs(lx - cx) > 52 || Math.abs(ly - cy) > 13);
    if (room) labelled.push([cx, cy]);
    // A line that falls to the point would cross a label above it.
    const place = n === 0 || ratios[n] >= ratios[n - 1]
      ? { x: Math.min(cx, PLOT.width - 4 * text.length), y: cy - 9, "text-anchor": "middle" }
      : cx < PLOT.right - 45 ? { x: cx + 5, y: cy - 8 } : { x: cx, y: cy + 15, "text-anchor": "middle" };
    return svg("g", { class: `change ${tone}` }, step && n > 0 && trace([at(n - 1), at(n)]),
      svg("circle", { cx, cy, r: 4 }), room && svg("text", place, text));
  };
  const indices = points.map((_, n) => n);
  return chart(title, note,
    linearTicks(low - 1, high - 1).map((tick) => [y(1 + tick), percent(1 + tick)]),
    indices.filter((n) => (points.length - 1 - n) % stride === 0).map((n) => [x(n), points[n].label]),
    svg("g", { class: "series" }, trace(indices.map(at)),
      points.length <= 40 && indices.map((n) => svg("circle", { cx: x(n), cy: y(ratios[n]), r: 2.6 }))),
    indices.filter((n) => points[n].mark).reverse().map(mark),
    indices.map((n) => hover(x(n), Math.min(40, 250 / Math.max(1, points.length - 1)), points[n].tip)));
}

// Each of `series` is {source, bins}. Both axes are logarithmic.
function lengthChart(title, series) {
  const bins = series.flatMap((one) => one.bins);
  const range = (values) => [Math.floor(Math.log2(Math.min(...values))), Math.ceil(Math.log2(Math.max(...values)))];
  const powers = ([low, high], most) => {
    const step = Math.max(1, Math.ceil((high - low) / most));
    return Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, n) => low + n * step);
  };
  const across = range(bins.map((bin) => bin.kv_len));
  const up = range([1, 2, ...bins.flatMap((bin) => [bin.low, bin.high])]);
  const x = scale(...across, PLOT.left + 8, PLOT.right - 8), y = scale(...up, PLOT.bottom, PLOT.top - 10);
  const at = (member) => (bin) => [x(Math.log2(bin.kv_len)), y(Math.log2(bin[member]))];
  const draw = ({ source, bins }) => svg("g", { class: `series ${source}` },
    svg("polygon", { class: "band", points: [...bins.map(at("low")), ...bins.map(at("high")).reverse()].join(" ") }),
    trace(bins.map(at("median"))),
    bins.map((bin) => svg("circle", { cx: at("median")(bin)[0], cy: at("median")(bin)[1], r: 2.6 },
      svg("title", {},
        `kv_len up to ${grouped(bin.kv_len)}: median ${figure(bin.median)}, ${counted(bin.cases, "case")}`))));
  return chart(title, "rms by kv_len",
    powers(up, 5).map((power) => [y(power), power < -3 ? `1/${2 ** -power}` : figure(2 ** power, 5)]),
    powers(across, 6).map((power) => [x(power), power < 10 ? `${2 ** power}` : `${2 ** (power - 10)}k`]),
    series.map(draw));
}

// Each cell is the worst ratio of error to budget in its part of the output.
function errorMap(map) {
  const width = Math.min(40, 190 / map[0].length), height = Math.min(24, 130 / map.length);
  const gap = Math.min(width, height) > 8 ? 1 : 0.4;
  const axes = map.length * map[0].length === 1 ? "The output has one element." : "The first failing case: rows down, channels across.";
  const cell = (ratio, row, column) => svg("rect", {
    class: ratio > 1 ? "beyond" : "within",
    opacity: ratio > 1 ? Math.min(1, 0.55 + 0.15 * Math.log10(ratio)) : 0.12 + 0.25 * ratio,
    x: column * width, y: row * height, width: width - gap, height: height - gap,
  }, svg("title", {}, ratio >= 1e6 ? "not finite, or a million times the budget" : `${figure(ratio)}× the budget`));
  return html("figure", {},
    svg("svg",
      { class: "map", width: 190, height: height * map.length, role: "img", "aria-label": "Map of the errors" },
      map.map((cells, row) => cells.map((ratio, column) => cell(ratio, row, column)))),
    html("p", { class: "faint" }, `${axes} `, html("span", { class: "worse" }, "Red"), " is over budget."));
}

// Parts are [share of the whole, tone]. One that is not zero stays visible.
function bar(parts) {
  return html("div", { class: "bar" }, parts.filter(([share]) => share > 0).map(([share, tone]) => {
    const part = html("span", { class: tone });
    part.style.width = `${Math.max(1, 100 * share)}%`;
    return part;
  }));
}

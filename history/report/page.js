// The sections of the report, from the JSON that history/report/data.h describes.
"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const DTYPES = ["f16", "bf16", "f32"];
const SHOWN_ROWS = 10, SHOWN_CHANGES = 4;

const note = (...text) => html("p", { class: "faint" }, text);
const command = (text) => html("code", { class: "command" }, text);
const toned = (tone, text) => html("span", { class: tone }, text);
const folded = (summary, ...body) => html("details", {}, html("summary", {}, summary), body);
const terms = (pairs) => html("dl", {}, pairs.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
const shortCommit = (entry) => entry.commit_id.replace(/^([0-9a-f]{7})[0-9a-f]{9,}/, "$1");
const tone = (change) => (change.worse ? "worse" : "better");
const isOpen = (finding) => finding.status === "open";

// A heading that starts with # is that of a column of numbers.
function table(headings, rows) {
  const cell = (tag) => (value, n) => html(tag, headings[n].startsWith("#") ? { class: "number" } : {}, value);
  return html("div", { class: "scroll" }, html("table", {},
    html("tr", {}, headings.map((heading) => heading.replace(/^#/, "")).map(cell("th"))),
    rows.map((row) => html("tr", {}, row.map(cell("td"))))));
}

function longTable(headings, rows) {
  const rest = rows.slice(SHOWN_ROWS);
  return [table(headings, rows.slice(0, SHOWN_ROWS)),
    rest.length > 0 && folded(`${grouped(rest.length)} more`, table(headings, rest))];
}

// The block of each kernel for which `draw` gives one. After the first few, only those that moved start unfolded.
function perKernel(draw) {
  const blocks = report.kernels.map((kernel) => [kernel, draw(kernel)]).filter(([, block]) => block);
  return blocks.map(([{ name, steps }, block], n) =>
    (n < 6 || steps.some((step) => step.changes.length > 0) ? [html("h3", {}, name), block] : folded(name, block)));
}

const widestFirst = (changes) => [...changes].sort((a, b) => b.cases - a.cases);

function stepRow(kernel, step) {
  const [before, after] = [kernel.entries[step.before], kernel.entries[step.after]];
  const changes = widestFirst(step.changes).map((change) => [toned(tone(change), tone(change)), change.text]);
  const rest = changes.splice(SHOWN_CHANGES);
  return [kernel.name,
    [toned("unbroken", `${shortCommit(before)} → ${shortCommit(after)}`), note(clipped(after.subject, 80))],
    [terms(changes), rest.length > 0 && folded(`${grouped(rest.length)} more, on fewer cases`, terms(rest)),
      note(step.notes.join("; "))]];
}

function overview() {
  const moved = (kernel) => kernel.steps.filter((step) => step.changes.length > 0).reverse();
  const rows = report.kernels.flatMap((kernel) => moved(kernel).map((step) => stepRow(kernel, step)));
  const compared = report.kernels.reduce((sum, kernel) => sum + kernel.steps.length, 0);
  const open = report.findings.filter(isOpen), corners = open.filter((finding) => finding.corner).length;
  return [
    html("p", {}, html("b", { class: open.length > corners ? "worse" : "" },
      counted(open.length - corners, "open finding")),
      corners > 0 && `, and ${grouped(corners)} in corners`, ". ",
      compared === 0 ? "No two runs of a kernel share pinned cases or timings, so none were compared."
        : [html("b", {}, rows.length > 0 ? "Something moved" : "Nothing moved"),
          ` in ${rows.length || "any"} of ${counted(compared, "comparison")} of a run with the one before it.`]),
    rows.length > 0 && longTable(["Kernel", "Commits", "Changes"], rows),
  ];
}

// The mark on a point that is `ratio` times the one before: the widest change in the plotted figure, or else the name
// of another figure that got worse.
function markOf(changes, metric, ratio) {
  const main = widestFirst(changes).find((change) => change.metric === metric);
  if (!main) {
    const other = changes.find((change) => change.worse);
    return other && { tone: "worse", text: other.metric, step: false };
  }
  const partial = Math.abs(Math.log(main.ratio / ratio)) > 0.2 * Math.abs(Math.log(main.ratio));
  return { tone: tone(main), text: partial ? `${percent(main.ratio)}*` : percent(ratio), step: true };
}

function historyCharts(kernel, series, metric, describe, least) {
  const dtypes = DTYPES.filter((dtype) => series[dtype]);
  if (dtypes.length === 0) return null;
  if (dtypes.every((dtype) => series[dtype].length === 1)) {
    return html("p", {}, dtypes.map((dtype) => `${dtype}: ${describe(series[dtype][0].value)}`).join(", "), ". ",
      toned("faint", "There is one run of these cases; a second will give a plot."));
  }
  const chartOf = (name) => name.match(/^(time|dq|dk|dv|dsinks)?/)[0];
  const belongs = (change, dtype) => chartOf(change.metric) === chartOf(metric) && change.dtypes.includes(dtype);
  const draw = (dtype) => historyChart(dtype, `latest ${describe(series[dtype].at(-1).value)}`,
    series[dtype].map(({ entry: index, value, cases }, n, all) => {
      const entry = kernel.entries[index];
      const changes = kernel.steps.filter((step) => step.after === index).flatMap((step) => step.changes)
        .filter((change) => belongs(change, dtype));
      const tip = [`${entry.commit_id} ${entry.subject}`, `${describe(value)} over ${counted(cases, "case")}`,
        `run ${entry.run}, ${entry.started} UTC`, ...changes.map((change) => change.text)].join("\n");
      const mark = markOf(changes, metric, value / all[Math.max(n - 1, 0)].value);
      return { value, tip, mark, label: clipped(shortCommit(entry), 13) };
    }), least);
  return html("div", { class: "charts" }, dtypes.map(draw));
}

function errorHistory() {
  const blocks = perKernel((kernel) => {
    const chartsOf = (series, name) => historyCharts(kernel, series, name, (rms) => `${name} ${figure(rms, 4)}`, 0.015);
    const forward = chartsOf(kernel.error, "rms");
    return forward && [forward, kernel.gradients.map(({ output, error }) => chartsOf(error, `${output}_rms`))];
  });
  if (blocks.length === 0) {
    return note("Fuzzed cases differ from run to run, so this takes pinned ones. At each commit, run ",
      command("attnfuzz replay drift -k KERNEL"), ".");
  }
  return [note("Mean rms on the same pinned cases, against the first commit; lower is better. Marks are ",
    html("code", {}, "drift"), "'s changes (* on some cases only)."), blocks];
}

function timeHistory() {
  const blocks = perKernel((kernel) => {
    const charts = historyCharts(kernel, kernel.time, "time", duration, kernel.benched ? 0.1 : 0.5);
    return charts && [!kernel.benched && note("Rough: one call of each replayed case. For steady times, run ",
      command("attnfuzz bench"), "."), charts];
  });
  if (blocks.length === 0) {
    return note("Nothing was timed. At each commit, run ", command("attnfuzz bench -k KERNEL"), ".");
  }
  return [note("Mean time of a call on the same cases and kind of machine, against the first commit."), blocks];
}

function lengths() {
  const blocks = perKernel((kernel) => kernel.lengths.length > 0 && html("div", { class: "charts" },
    DTYPES.map((dtype) => [dtype, kernel.lengths.filter((series) => series.dtype === dtype)])
      .map(([dtype, series]) => series.length > 0 && lengthChart(dtype, series))));
  if (blocks.length === 0) return note("No case has an error to plot.");
  return [note("Median rms of the latest passing cases, in a band from the 10th to the 90th percentile. ",
    "A correctly rounded answer scores 1; cases that need no rounding are left out. ",
    "Solid lines are pinned cases, and dashed lines a sample of fuzzed ones."), blocks];
}

function sideBySide() {
  if (report.side_by_side.length === 0) {
    return note("No two kernels passed the same cases. Give -k more than once: ",
      command("attnfuzz replay drift -k A -k B"), ".");
  }
  const relative = (value, rows, member) => value === null ? ["", ""]
    : [`${figure(value)}×`, bar([[value / Math.max(...rows.map((row) => row[member] ?? 0)), "plain"]])];
  const rows = report.side_by_side.map((row) => {
    const group = report.side_by_side.filter((other) => other.dtype === row.dtype && other.baseline === row.baseline);
    const first = row === group[0];
    return [first && row.dtype, first ? html("b", {}, row.kernel) : row.kernel, grouped(row.cases), figure(row.rms),
      ...relative(row.rms_ratio, group, "rms_ratio"), ...relative(row.time_ratio, group, "time_ratio")];
  });
  return [note("The latest results of each kernel against the bold one above it, on the cases that both passed. ",
    "Times are of single calls, and so are rough."),
  table(["dtype", "Kernel", "#Cases", "#rms", "#Relative rms", "", "#Relative time", ""], rows)];
}

// Rounded down, so that 100% is all.
const metShare = (share) => (share?.possible ? `${Math.floor((1000 * share.met) / share.possible) / 10}%` : "");

function coverageRow(kernel) {
  const entry = kernel.entries[kernel.covered.entry];
  const { pass = 0, undecided = 0, refused = 0, ...failures } = entry.verdicts;
  const failed = Object.values(failures).reduce((sum, count) => sum + count, 0);
  const parts = [[pass, "better"], [undecided, "faint"], [refused, "warn"], [failed, "worse"]];
  const total = pass + undecided + refused + failed;
  return [kernel.name, `${entry.command} at ${shortCommit(entry)}`,
    ...parts.map(([count, kind]) => toned(count > 0 ? kind : "faint", grouped(count))),
    grouped(entry.skipped),
    ...["pairs", "triples"].map((size) => metShare(kernel.covered.combinations?.[size])),
    pass + failed > 0 ? bar(parts.map(([count, kind]) => [count / total, kind]))
      : toned("worse", "nothing was judged")];
}

function coverageDetails({ name, covered: { counts = {}, largest = {}, combinations } }) {
  const fields = Object.entries(counts).map(([field, words]) =>
    [field, Object.entries(words).sort((a, b) => b[1] - a[1])]);
  const constant = fields.filter(([, words]) => words.length === 1).map(([field, [[word]]]) => `${field}=${word}`);
  return fields.length > 0 && folded(`The options and sizes that ${name} took`, terms([
    ["largest", Object.entries(largest).map(([size, value]) => `${size} ${grouped(value)}`).join(", ")],
    ...(combinations ? [
      ["missing", combinations.missing.map((only) => `--only '${only}'`).join("\u2003") || "no pair or triple of classes"],
      ["more time", combinations.rising ? "will meet more combinations" : "would only vary the sizes and values"],
    ] : []),
    ["never varied", constant.join(" ") || "nothing"],
    ...fields.filter(([, words]) => words.length > 1).map(([field, words]) =>
      [field, words.map(([word, count]) => [word, toned("faint", ` ${grouped(count)}\u2003`)])]),
  ]));
}

// Those of the run in the table, and of the last run if that is another.
const refusalRows = (kernel) => [...new Set([kernel.entries[kernel.covered.entry], kernel.entries.at(-1)])]
  .flatMap((entry) => entry.refusals.map(({ message, count }) =>
    [kernel.name, `${entry.command} at ${shortCommit(entry)}`, grouped(count), message]));

function refusals() {
  const rows = report.kernels.flatMap(refusalRows);
  return rows.length > 0 && longTable(["Kernel", "Run", "#Refused", "With the message"], rows);
}

const coverage = () => [
  note("Each kernel's latest search, or else its largest replay. Undecided, refused and skipped cases prove nothing. ",
    "Pairs and triples are the shares of the combinations of classes that the searches of that code have judged."),
  table(["Kernel", "Run", "#Passed", "#Undecided", "#Refused", "#Failed", "#Skipped", "#Pairs", "#Triples", ""],
    report.kernels.map(coverageRow)),
  refusals(),
  report.kernels.map(coverageDetails),
];

function invariantCell({ pairs, differ, in_gradients: inGradients, promised }) {
  if (pairs === 0) return toned("faint", "no pairs");
  if (differ === 0) return [toned("better", "held"), toned("faint", ` ${grouped(pairs)}`)];
  return [toned(promised ? "worse" : "warn", inGradients === differ ? "broke in gradients" : "broke"),
    toned("faint", ` ${grouped(differ)} of ${grouped(pairs)}`)];
}

function invariants() {
  const kernels = report.kernels.filter((kernel) => kernel.covered.invariants);
  if (kernels.length === 0) return note("Only a search compares the bits of related calls: ", command("attnfuzz fuzz -k KERNEL"), ".");
  const names = Object.keys(kernels[0].covered.invariants);
  return [note("Whether related calls had the same bits in each kernel's latest search, and in how many pairs. ",
    "A difference is a fault only where the kernel promises that there is none, which is shown in red."),
  table(["Kernel", ...names],
    kernels.map(({ name, covered }) => [name, ...names.map((key) => invariantCell(covered.invariants[key]))]))];
}

function findingCard(finding) {
  const [label, kind] = !isOpen(finding) ? ["FIXED", "better"] : finding.corner ? ["WARN", "warn"] : ["FAIL", "worse"];
  const lines = finding.explanation.map(([name, text]) =>
    [name, ["rerun", "shrink"].includes(name) ? command(text) : text]);
  return html("article", { class: "finding", id: `finding-${finding.id}` },
    html("div", {},
      html("h3", {}, toned(kind, label), ` ${finding.id} · ${finding.kernel} · ${finding.title} `,
        finding.count > 1 && toned("faint", `(seen ${grouped(finding.count)} times)`)),
      terms(lines), folded(toned("faint", "case line"), html("code", {}, finding.line))),
    finding.error_map[0]?.length > 0 && errorMap(finding.error_map));
}

function findings() {
  const open = report.findings.filter(isOpen), fixed = report.findings.filter((finding) => !isOpen(finding));
  return [open.length === 0 && note("No open findings."), open.map(findingCard),
    fixed.length > 0 && folded(`${grouped(fixed.length)} fixed`, fixed.map(findingCard))];
}

const SECTIONS = [
  ["error", "Error over commits", errorHistory],
  ["time", "Time over commits", timeHistory],
  ["length", "Error against length", lengths],
  ["kernels", "Kernels side by side", sideBySide],
  ["coverage", "What was covered", coverage],
  ["invariants", "Invariants", invariants],
  ["findings", "Findings", findings],
];

document.body.append(html("main", {},
  html("h1", {}, "attnfuzz report"),
  note(`${report.database}: ${counted(report.kernels.length, "kernel")}, ${counted(report.runs, "run")}, `,
    `${counted(report.results, "result")}. Written by attnfuzz ${report.version}.`),
  html("nav", {}, SECTIONS.map(([id, title]) => html("a", { href: `#${id}` }, title))),
  html("section", { id: "overview" }, html("h2", {}, "What moved"), overview()),
  SECTIONS.map(([id, title, draw]) => html("section", { id }, html("h2", {}, title), draw()))));

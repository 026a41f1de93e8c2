// Draws the charts that page.py has laid out, from the data of charts.py, and makes the controls work.
"use strict";

const { runs } = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls").elements;
const COLOURS = ["#1f77b4", "#e8710a", "#2ca02c", "#9467bd", "#17a2b8", "#8c564b", "#d957a8", "#a3a520", "#34495e", "#b22222"];
const MARKS = {
  resume: { symbol: "triangle-down", color: "#8a93a3", height: 0.99 },
  branch: { symbol: "diamond", color: "#000000", height: 0.99 },
  averaging: { symbol: "square", color: "#1b7f3b", height: 0.99 },
  incident: { symbol: "circle", color: "#e00000", height: 0.95 },
  "not finite": { symbol: "x", color: "#e00000", height: 0.91 },
};
const STEP_SYMBOLS = ["circle-open", "square-open", "triangle-up-open", "diamond-open", "cross-open", "star-open"];
const PLACES = { step: "", time: ", after %{x:,.4~g} s", "learning rate": ", rate %{x:.3~g}" };
const FEW = 10; // up to so many lines have a legend, and their raw values behind the smoothed ones

// Plotly reads tags such as <a> in a label.
const asText = (text) => String(text).replace(/[&<>]/g, (one) => `&#${one.charCodeAt(0)};`);
const shortened = (text, most) => asText(text.length > most ? `${text.slice(0, most - 1)}…` : text);
const colourOf = (index) => COLOURS[index % COLOURS.length];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const asNumber = (text) => (text.trim() === "" ? NaN : Number(text));
const shownRuns = () => runs.filter((run) => !run.off);

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return [...groups.values()];
}

// Curves. Each is {x, y}, with x rising.

function indexAt({ x }, at) {
  let [low, high] = [0, x.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (x[middle] < at) low = middle + 1;
    else high = middle;
  }
  return low;
}

function valueAt(curve, at) {
  const { x, y } = curve, after = indexAt(curve, at), before = after - 1;
  if (before < 0 || x[after] <= at) return y[after];
  return y[before] + ((y[after] - y[before]) * (at - x[before])) / (x[after] - x[before]);
}

// A mean over `reach` steps to each side, with weights that fall to zero. A moving average with a long tail would lag,
// and would spread one loss of 1e20 over the whole curve.
function smoothed(curve, reach) {
  if (!reach) return curve;
  const points = curve.means ?? curve, { x, y } = points;
  const around = (middle) => {
    let [sum, weights] = [0, 0];
    for (let at = indexAt(points, middle - reach); x[at] < middle + reach; at++) {
      const weight = reach - Math.abs(x[at] - middle);
      sum += weight * y[at];
      weights += weight;
    }
    return sum / weights;
  };
  return { x, y: x.map(around) };
}

// At the steps of the longest, over the repeats that have come so far. A spike between two steps counts for the next.
function overRepeats(curves) {
  const longest = curves.reduce((one, other) => (other.x.at(-1) > one.x.at(-1) ? other : one));
  const columns = longest.x.map((at) =>
    curves.filter(({ x }) => x[0] <= at && at <= x.at(-1)).map((curve) => valueAt(curve, at)));
  const [low, high] = [Math.min, Math.max].map((pick) => columns.map((values) => pick(...values)));
  for (const { x, y } of curves) {
    y.forEach((value, index) => {
      const at = indexAt(longest, x[index]);
      [low[at], high[at]] = [Math.min(low[at], value), Math.max(high[at], value)];
    });
  }
  return { x: longest.x, y: columns.map(mean), low, high, counts: columns.map((values) => values.length) };
}

// A step whose update was dropped logs a rate of 0.
function ratesOf(run) {
  const { x, y } = run.curves["train/lr"] ?? { x: [], y: [] };
  return { x: x.filter((_, at) => y[at] > 0), y: y.filter((rate) => rate > 0) };
}

// From a step to its place on the chosen x axis; null if a run has not logged what that needs.
function placer(repeats) {
  const axis = controls.axis.value;
  if (axis === "step") return (step) => step;
  const maps = repeats.map((run) => (axis === "time" ? run.clock : ratesOf(run))).filter((one) => one?.x.length);
  const covering = (step) => maps.filter(({ x }) => step <= x.at(-1));
  return maps.length ? (step) => mean((covering(step).length ? covering(step) : maps).map((one) => valueAt(one, step))) : null;
}

// A chart of curves

function linesOf(tags) {
  const reach = (controls.smoothing.value ** 2 / 10) * Math.max(0, ...shownRuns().map((run) => run.curves[tags[0]]?.x.at(-1) ?? 0));
  return tags.flatMap((tag, index) => {
    const logged = shownRuns().filter((run) => run.curves[tag]);
    return grouped(logged, (run) => (controls.bands.checked ? run.setting : run)).flatMap((repeats) => {
      const [first] = repeats, place = placer(repeats);
      const raw = repeats.map((run) => run.curves[tag]).filter(({ x }) => x.length);
      const drawn = raw.map((curve) => smoothed(curve, reach));
      const line = { tag, repeats, place, raw: reach && raw.length === 1 ? raw[0] : null, x: [], y: [] };
      Object.assign(line, drawn.length > 1 ? overRepeats(drawn) : drawn[0]);
      line.colour = runs.length > 1 ? first.setting : index;
      line.name = runs.length === 1 ? tag : repeats.length === 1 ? first.name : first.settingName;
      return place ? [line] : [];
    });
  });
}

// Plotly is slow with hundreds of traces, so the lines of one colour are one trace, with gaps between them.
function joined(lines, pointsOf) {
  const trace = { x: [], y: [], text: [], type: "scatter", mode: "lines", showlegend: false };
  for (const line of lines) {
    const { x, y, counts } = pointsOf(line), name = shortened(line.name, 120);
    x.forEach((step, at) => {
      trace.x.push(line.place(step));
      trace.y.push(y[at]);
      trace.text.push(counts ? `${name}<br>step ${step}, mean of ${counts[at]}` : `${name}<br>step ${step}`);
    });
    for (const column of [trace.x, trace.y, trace.text]) column.push(null);
  }
  return trace;
}

function lineTraces(lines) {
  const hasLegend = runs.length === 1; // several runs have one for all charts
  const outline = ({ x, low, high }) => ({ x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()] });
  const [behind, front] = [[], []];
  for (const alike of grouped(lines, (line) => (hasLegend ? line.colour : colourOf(line.colour)))) {
    const color = colourOf(alike[0].colour), faint = { hoverinfo: "skip", line: { color, width: 1 }, opacity: 0.2 };
    const [banded, smooth] = [alike.filter((line) => line.low), alike.filter((line) => line.raw)];
    if (banded.length) behind.push({ ...joined(banded, outline), ...faint, fill: "toself", fillcolor: color });
    if (smooth.length && lines.length <= FEW) behind.push({ ...joined(smooth, (line) => line.raw), ...faint });
    const isSparse = alike.every(({ x }) => x.length < 40);
    front.push({
      ...joined(alike, (line) => line),
      name: shortened(alike[0].name, 60),
      legendrank: alike[0].colour + 1,
      showlegend: hasLegend,
      mode: isSparse ? "lines+markers" : "lines",
      line: { color, width: isSparse ? 1.5 : 1 },
      marker: { size: 4 },
      hovertemplate: `%{text}${PLACES[controls.axis.value]}<br><b>%{y:.6~g}</b><extra></extra>`,
    });
  }
  // On top: the first run, or of one run's tags that with the fewest points.
  return [...behind, ...(hasLegend ? front.sort((one, other) => other.x.length - one.x.length) : front.reverse())];
}

// Those of one kind and place are one mark.
function marksOf(lines) {
  const marks = lines.flatMap(({ tag, repeats, place }) =>
    repeats.flatMap((run) => {
      const broken = (run.curves[tag].broken ?? []).map((step) => ({ step, kind: "not finite", text: tag }));
      return [...run.marks, ...broken].map(({ step, kind, text }) => {
        const told = `<b>${kind}</b> at step ${step}: ${shortened(run.name, 80)}${text && "<br>"}${shortened(text, 120)}`;
        return { kind, told, x: place(step) };
      });
    }));
  return grouped(marks, ({ kind, x }) => `${kind} ${x}`).map((alike) => {
    const told = [...new Set(alike.map((mark) => mark.told))];
    return { ...alike[0], told: [...told.slice(0, 5), ...(told[5] ? [`and ${told.length - 5} more`] : [])].join("<br>") };
  });
}

// They stand along the chart's upper edge.
function markTraces(marks) {
  return grouped(marks, (mark) => mark.kind).map((alike) => ({
    type: "scatter",
    mode: "markers",
    yaxis: "y2",
    name: alike[0].kind,
    x: alike.map((mark) => mark.x),
    y: alike.map(() => MARKS[alike[0].kind].height),
    text: alike.map((mark) => mark.told),
    marker: { symbol: MARKS[alike[0].kind].symbol, color: MARKS[alike[0].kind].color, size: 9 },
    hovertemplate: "%{text}<extra></extra>",
    cliponaxis: false,
  }));
}

function curveChart({ tags }) {
  const lines = linesOf(tags), marks = marksOf(lines), axis = controls.axis.value;
  const xaxis = {
    title: { text: axis === "time" ? "seconds of training and validation" : axis },
    type: axis === "learning rate" ? "log" : "linear",
    uirevision: axis,
  };
  const rules = (marks.length <= 3 * FEW ? marks : []).map(({ kind, x }) => ({
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: MARKS[kind].color, width: 1, dash: "dot" },
  }));
  return { traces: [...lineTraces(lines), ...markTraces(marks)], xaxis, rules, values: lines.flatMap((line) => line.y) };
}

// A chart of scores. Those of different steps do not compare, so each step has its own symbol.

function scoreChart({ metric, key }) {
  const scored = runs.filter((run) => run.metric === metric && run.score !== null && key in run.settings);
  const numbers = scored.map((run) => asNumber(run.settings[key])), isNumeric = numbers.every(Number.isFinite);
  const steps = [...new Set(scored.map((run) => run.scoredAt))].sort((one, other) => (other ?? Infinity) - (one ?? Infinity));
  const traces = steps.map((step, index) => {
    const there = scored.filter((run) => !run.off && run.scoredAt === step);
    const points = grouped(there, (run) => (controls.bands.checked ? run.setting : run));
    const scores = points.map((repeats) => repeats.map((run) => run.score)), y = scores.map(mean);
    const reach = (pick) => scores.map((each, at) => Math.abs(pick(...each) - y[at]));
    return {
      type: "scatter",
      mode: "markers",
      name: step === null ? "at the end" : `up to step ${step}`,
      showlegend: steps.some((one) => one !== null),
      x: points.map(([run]) => (isNumeric ? Number : asText)(run.settings[key])),
      y,
      error_y: { array: reach(Math.max), arrayminus: reach(Math.min), thickness: 1, width: 0, color: "#8a93a3" },
      text: points.map(([run, ...more]) =>
        more.length ? `${shortened(run.settingName, 120)}<br>mean of ${more.length + 1}` : shortened(run.name, 120)),
      marker: {
        size: 9,
        color: points.map(([run]) => colourOf(run.setting)),
        symbol: step === null ? "circle" : STEP_SYMBOLS[index % STEP_SYMBOLS.length],
      },
      hovertemplate: "%{text}<br><b>%{y:.6~g}</b><extra></extra>",
    };
  });
  const xaxis = { title: { text: asText(key) }, type: isNumeric ? (spansWidely(numbers, 10) ? "log" : "linear") : "category" };
  if (isNumeric && new Set(numbers).size <= FEW) xaxis.tickvals = [...new Set(numbers)];
  return { traces, xaxis, values: traces.flatMap((trace) => trace.y) };
}

// Drawing. Only the charts in sight are drawn, one at a time, so that the page answers in between.

function spansWidely(values, ratio) {
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((one, other) => pick(one, other), values[0]));
  return low > 0 && high >= ratio * low;
}

// Tukey's outer fences, within the values' own range. `at` gives their quantiles.
function withoutOutliers(at) {
  const reach = 3 * (at(0.75) - at(0.25)), low = Math.max(at(0), at(0.25) - reach), high = Math.min(at(1), at(0.75) + reach);
  return reach > 0 ? { range: [low - (high - low) / 20, high + (high - low) / 20] } : { autorange: true };
}

function yAxis(values) {
  const sorted = Float64Array.from(values).sort(), at = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const choice = controls.scale.value, isLog = choice === "log" || (choice === "auto" && at(0) > 0 && at(1) > 20 * at(0.5));
  return { type: isLog ? "log" : "linear", ...(choice === "without outliers" && withoutOutliers(at)) };
}

function styled(axis, values) {
  // With more ticks over a decade or two, Plotly labels every digit, and the labels overlap.
  const nticks = axis.type === "log" ? (spansWidely(values, 1000) ? 6 : 3) : 0;
  return { gridcolor: "#eceef2", zeroline: false, tickformat: ",.6~g", minorloglabels: "complete", automargin: true, nticks, ...axis };
}

function draw(chart) {
  const wanted = JSON.parse(chart.dataset.chart);
  const { traces, xaxis, rules, values } = (wanted.tags ? curveChart : scoreChart)(wanted);
  const yaxis = yAxis(values), places = traces.flatMap(({ x }) => x).filter((place) => place !== null);
  const layout = {
    xaxis: styled({ ...xaxis, ...(xaxis.type === "linear" && { tickformat: ",.12~g" }) }, places),
    yaxis: styled({ ...yaxis, uirevision: `${controls.scale.value} ${yaxis.type} ${xaxis.uirevision}` }, values),
    yaxis2: { overlaying: "y", range: [0, 1], fixedrange: true, visible: false },
    shapes: rules ?? [],
    margin: { l: 55, r: 15, t: 25, b: 40 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#1d2330" },
    showlegend: true,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", font: { size: 11 } },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: "white", font: { color: "#1d2330" } },
    annotations: traces.some(({ x }) => x.length) ? [] : [{ text: "Nothing to show", showarrow: false, xref: "paper", yref: "paper" }],
    uirevision: true,
  };
  const buttons = [["toImage", "zoom2d", "pan2d", "autoScale2d"]];
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: buttons };
  const filename = chart.previousElementSibling.textContent.replace(/[^\w.]+/g, "_");
  return Plotly.react(chart, traces, layout, { ...config, toImageButtonOptions: { filename } });
}

const charts = [...document.querySelectorAll(".chart")], inSight = new Set();
let isDrawing = false;

async function drawWhatIsDue() {
  if (isDrawing) return;
  isDrawing = true;
  try {
    for (let chart; (chart = charts.find((one) => inSight.has(one) && one.ariaBusy === "true")); ) {
      chart.ariaBusy = "false";
      await draw(chart);
      await new Promise((resolve) => setTimeout(resolve));
    }
  } finally {
    isDrawing = false;
  }
}

function redraw() {
  for (const chart of charts) chart.ariaBusy = "true";
  setTimeout(drawWhatIsDue);
}

const watcher = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) inSight[isIntersecting ? "add" : "delete"](target);
  drawWhatIsDue();
});
charts.forEach((chart) => watcher.observe(chart));
document.getElementById("controls").addEventListener("input", redraw);
redraw();

// Tables and sliders

function addSwitches(table) {
  const add = (cell, name) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true, ariaLabel: name });
    box.addEventListener("click", (event) => event.stopPropagation()); // or the header would sort
    cell.prepend(box);
    return box;
  };
  const all = add(table.tHead.rows[0].cells[0], "all runs");
  const boxes = runs.map((run, index) => add(table.tBodies[0].rows[index].cells[0], run.name));
  boxes.forEach((box, index) => (box.style.accentColor = colourOf(runs[index].setting)));
  table.addEventListener("change", ({ target }) => {
    if (target === all) boxes.forEach((box) => (box.checked = all.checked));
    runs.forEach((run, index) => (run.off = !boxes[index].checked));
    all.checked = shownRuns().length === runs.length;
    redraw();
  });
}

function addLegend() {
  const settings = grouped(runs, (run) => run.setting), legend = document.getElementById("legend");
  for (const [{ setting, settingName }] of runs.length > 1 && settings.length <= FEW ? settings : []) {
    const entry = legend.appendChild(Object.assign(document.createElement("span"), { textContent: settingName }));
    entry.style.borderColor = colourOf(setting);
  }
}

// Numbers come before text, and empty cells last.
function sortBy(header) {
  const body = header.closest("table").tBodies[0], way = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = way > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => {
    const text = row.cells[header.cellIndex].textContent, number = asNumber(text.replace(/,(?=\d{3})|%$/g, ""));
    return { row, text, number, kind: text ? +Number.isNaN(number) : 2 };
  });
  rows.sort((one, other) =>
    one.kind - other.kind || way * (one.kind ? one.text.localeCompare(other.text, "en", { numeric: true }) : one.number - other.number));
  body.append(...rows.map(({ row }) => row));
}

addLegend();
document.querySelectorAll(".runs table").forEach(addSwitches);
for (const header of document.querySelectorAll("th")) {
  header.tabIndex = 0;
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", ({ key, target }) => key === "Enter" && target === header && sortBy(header));
}
for (const slider of document.querySelectorAll(".frames input")) {
  const frames = slider.closest("figure").querySelectorAll(":scope > div");
  slider.addEventListener("input", () => frames.forEach((frame, index) => (frame.hidden = index !== slider.valueAsNumber)));
}

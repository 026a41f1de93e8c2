// Draws the charts that page.py has laid out, from the data of charts.py, and makes the controls work.
"use strict";

const { runs } = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls")?.elements;
const darkness = matchMedia("(prefers-color-scheme: dark)");
// Okabe and Ito's colours, which stay apart for colour-blind readers. With the dashes, they make 28 styles.
const THEMES = {
  light: { paper: "#ffffff", ink: "#1d2330", grid: "#e6e9ef", grey: "#a3aab6", alarm: "#d00000",
    colours: ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"] },
  dark: { paper: "#15181e", ink: "#e3e6ec", grid: "#2c323d", grey: "#727b8a", alarm: "#ff6060",
    colours: ["#2f95d6", "#f0742a", "#10b888", "#d98cb7", "#f0e442", "#a5dcfa", "#ffffff"] },
};
let pageTheme = THEMES[darkness.matches ? "dark" : "light"];
const DASHES = ["solid", "9px,4px", "2px,3px", "10px,3px,2px,3px"];
const STYLES = THEMES.light.colours.length * DASHES.length;
const MARKS = {
  resume: { symbol: "triangle-down", colour: "grey", height: 0.9 },
  branch: { symbol: "diamond", colour: "ink", height: 0.9 },
  averaging: { symbol: "square", colour: "grey", height: 0.9 },
  incident: { symbol: "circle", colour: "alarm", height: 0.55 },
  "not finite": { symbol: "x", colour: "alarm", height: 0.15 },
};
const STEP_SYMBOLS = ["circle-open", "square-open", "triangle-up-open", "diamond-open", "cross-open", "star-open"];
const FEW = 10; // up to so many lines have their logged values behind the smoothed ones

// Plotly reads tags such as <a> in a label.
const asText = (text) => String(text).replace(/[&<>]/g, (one) => `&#${one.charCodeAt(0)};`);
const shortened = (text, most) => asText(text.length > most ? `${text.slice(0, most - 1)}…` : text);
const styleOf = (index, { colours }) =>
  ({ color: colours[index % colours.length], dash: DASHES[Math.floor(index / colours.length) % DASHES.length] });
const digits = (value, count = 6) => String(Number(value.toPrecision(count))).replace(/^-?\d{10,}$/, (all) => Number(all).toExponential());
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

// The curve's points for which `keeps` accepts the step.
function part(curve, keeps) {
  const chosen = ({ x, y }) => ({ x: x.filter(keeps), y: y.filter((_, at) => keeps(x[at])) });
  return { ...chosen(curve), means: curve.means && chosen(curve.means) };
}

// At each of the curve's steps, a mean over `reach` steps to each side, with weights that fall to zero. A moving average
// with a long tail would lag, and would spread one loss of 1e20 over the whole curve.
function smoothed(curve, reach) {
  const points = curve.means?.x.length ? curve.means : curve, { x, y } = points;
  return curve.x.map((middle) => {
    let [sum, weights] = [0, 0];
    for (let at = indexAt(points, middle - reach); x[at] < middle + reach; at++) {
      const weight = Math.max(0, reach - Math.abs(x[at] - middle));
      sum += weight * y[at];
      weights += weight;
    }
    return weights ? sum / weights : valueAt(points, middle);
  });
}

// At the steps of the longest, over the repeats that have come so far. A spike between two steps counts for the next.
// Of a thinned curve only the extremes were logged, so its stretches' means go into the mean.
function overRepeats(curves) {
  const sources = curves.map((curve) => (curve.means?.x.length ? curve.means : curve));
  const longest = sources.reduce((one, other) => (other.x.at(-1) > one.x.at(-1) ? other : one));
  const there = longest.x.map((at) => sources.filter((_, index) => curves[index].x[0] <= at && at <= curves[index].x.at(-1)));
  const columns = there.map((some, index) => some.map((curve) => valueAt(curve, longest.x[index])));
  const [low, high] = [Math.min, Math.max].map((pick) => columns.map((values) => pick(...values)));
  for (const { x, y } of curves) {
    y.forEach((value, index) => {
      const at = indexAt(longest, x[index]);
      if (curves[0].means || longest.x[at] === x[index]) [low[at], high[at]] = [Math.min(low[at], value), Math.max(high[at], value)];
    });
  }
  const names = there.map((some, index) => {
    const isLogged = some.every((curve) => curve.x[indexAt(curve, longest.x[index])] === longest.x[index]);
    const how = curves.some((curve) => curve.means) ? ", over the steps nearby" : isLogged ? "" : ", interpolated";
    return `mean of ${some.length}${how}`;
  });
  return { x: longest.x, y: columns.map(mean), low, high, names };
}

const ratesOf = (run) => {
  const rates = run.curves["train/lr"] ?? { x: [], y: [] }, positive = new Set(rates.x.filter((_, at) => rates.y[at] > 0));
  return part(rates, (step) => positive.has(step));
};

// From a step to its place on the chosen x axis; null if a run has not logged what that needs.
function placer(repeats) {
  const axis = controls.axis.value;
  if (axis === "step") return (step) => step;
  const maps = repeats.map((run) => (axis === "time" ? run.clock : ratesOf(run))).filter((one) => one?.x.length);
  const covering = (step) => maps.filter(({ x }) => step <= x.at(-1));
  return maps.length ? (step) => mean((covering(step).length ? covering(step) : maps).map((one) => valueAt(one, step))) : null;
}

// A chart of curves

// A line has the logged values, or their mean over repeats, as `y`, and what is drawn as `drawn`.
function linesOf({ tags, isCount }) {
  const last = Math.max(0, ...shownRuns().map((run) => run.curves[tags[0]]?.x.at(-1) ?? 0));
  const reach = isCount ? 0 : (controls.smoothing.value ** 2 / 10) * last;
  return tags.flatMap((tag, index) => {
    const logged = shownRuns().filter((run) => run.curves[tag] && !(controls.bands.checked && run.isSpare));
    return grouped(logged, (run) => (controls.bands.checked && !isCount ? run.setting : run)).flatMap((repeats) => {
      const [first] = repeats, place = placer(repeats), changedAt = first.changedAt || -1;
      const name = runs.length === 1 ? tag : repeats.length === 1 ? first.name : first.settingName;
      const lineOf = (keeps, isEarlier) => {
        const curves = repeats.map((run) => part(run.curves[tag], keeps)).filter(({ x }) => x.length);
        const points = curves.length > 1 ? overRepeats(curves) : curves[0] ?? { x: [], y: [] };
        const style = runs.length > 1 ? first.setting : index, drawn = reach ? smoothed(points, reach) : points.y;
        return { ...points, drawn, isSmoothed: reach > 0, tag, repeats, place, style, name, isEarlier };
      };
      // The steps before a change are grey. The line of the later ones begins at the last of them, so that the two join.
      const joint = first.curves[tag].x.findLast((step) => step <= changedAt) ?? changedAt;
      const earlier = changedAt > 0 ? [lineOf((step) => step <= changedAt, true)] : [];
      return place ? [...earlier, lineOf((step) => step >= joint, false)] : [];
    });
  });
}

// Plotly is slow with hundreds of traces, so the lines of one style are one trace, with gaps between them.
function joined(lines, pointsOf) {
  const trace = { x: [], y: [], text: [], type: "scatter", mode: "lines", showlegend: false };
  for (const line of lines) {
    const { x, y, told } = pointsOf(line);
    x.forEach((step, at) => {
      trace.x.push(line.place(step));
      trace.y.push(y[at]);
      trace.text.push(told?.(at));
    });
    for (const column of [trace.x, trace.y, trace.text]) column.push(null);
  }
  return trace;
}

// The value in bold is always a logged one, or the mean of logged ones.
function withHoverText(line) {
  const told = (at) => {
    const step = line.x[at], place = { step: "", time: `, after ${digits(line.place(step), 4)} s`,
      "learning rate": `, rate ${digits(line.place(step), 3)}` }[controls.axis.value];
    const smooth = line.isSmoothed ? `<br>smoothed: ${digits(line.drawn[at])}` : "";
    const name = shortened(line.name, 120) + (step <= line.repeats[0].changedAt ? "<br>before the change of settings" : "");
    return `${name}<br>step ${step}${place}<br>${line.names?.[at] ?? "logged"}: <b>${digits(line.y[at])}</b>${smooth}`;
  };
  return { x: line.x, y: line.drawn, told };
}

function lineTraces(lines, theme, isCount) {
  const outline = ({ x, low, high }) => ({ x: [...x, ...[...x].reverse()], y: [...high, ...[...low].reverse()] });
  const [earlier, behind, front] = [[], [], []];
  for (const alike of grouped(lines, (line) => (line.isEarlier ? "earlier" : line.style % STYLES))) {
    const [{ isEarlier, style, name }] = alike, line = isEarlier ? { color: theme.grey } : styleOf(style, theme);
    const faint = { hoverinfo: "skip", line: { color: line.color, width: 1 }, opacity: 0.2 };
    const [banded, smooth] = [alike.filter((one) => one.low), alike.filter((one) => one.isSmoothed && !one.low)];
    if (banded.length) behind.push({ ...joined(banded, outline), ...faint, fill: "toself", fillcolor: line.color });
    if (smooth.length && lines.length <= FEW) behind.push({ ...joined(smooth, (one) => one), ...faint });
    const isSparse = alike.every(({ x }) => x.length < 40);
    (isEarlier ? earlier : front).push({
      ...joined(alike, withHoverText),
      name: shortened(name, 60),
      legendrank: style + 1,
      showlegend: runs.length === 1, // Several runs have one legend for all charts.
      mode: isSparse && !isCount ? "lines+markers" : "lines",
      line: { ...line, width: isSparse || isCount ? 1.6 : 1.1, shape: isCount ? "hv" : "linear" },
      marker: { size: 4 },
      hovertemplate: "%{text}<extra></extra>",
    });
  }
  // On top: the best setting, or of one run's tags that with the fewest points.
  return [...earlier, ...behind, ...(runs.length === 1 ? front.sort((one, other) => other.x.length - one.x.length) : front.reverse())];
}

// Those of one kind and place are one mark.
function marksOf(lines) {
  const marks = lines.flatMap(({ tag, repeats, place }) =>
    repeats.flatMap((run) => {
      const broken = ((run.curves[tag] ?? run.layers[tag]).broken ?? []).map((step) => ({ step, kind: "not finite", text: tag }));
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

// They stand in a strip above the chart, where they cannot be taken for values.
function markTraces(marks, theme) {
  return grouped(marks, (mark) => mark.kind).map((alike) => ({
    type: "scatter",
    mode: "markers",
    yaxis: "y2",
    name: alike[0].kind,
    x: alike.map((mark) => mark.x),
    y: alike.map(() => MARKS[alike[0].kind].height),
    text: alike.map((mark) => mark.told),
    marker: { symbol: MARKS[alike[0].kind].symbol, color: theme[MARKS[alike[0].kind].colour], size: 8 },
    hovertemplate: "%{text}<extra></extra>",
    cliponaxis: false,
  }));
}

function curveChart(wanted, theme) {
  const lines = linesOf(wanted), marks = marksOf(lines), axis = controls.axis.value;
  const xaxis = {
    title: { text: axis === "time" ? "seconds of training and validation" : axis, standoff: 8 },
    type: axis === "learning rate" ? "log" : "linear",
    uirevision: axis,
  };
  const rules = (marks.length <= FEW ? marks : []).map(({ kind, x }) => ({
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: theme[MARKS[kind].colour], width: 1, dash: "dot" },
  }));
  const traces = [...lineTraces(lines, theme, wanted.isCount), ...markTraces(marks, theme)];
  const values = lines.flatMap((line) => [...line.drawn, ...(line.low ?? []), ...(line.high ?? [])]);
  return { traces, xaxis, rules, values, shown: lines.flatMap((line) => (line.x.length ? line.repeats : [])) };
}

// A chart of scores. Those of different steps do not compare, so each step has its own symbol.

function scoreChart({ board, key }, theme) {
  const scored = runs.filter((run) => run.board === board && run.score !== null && run.settings[key] !== null);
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
      error_y: { array: reach(Math.max), arrayminus: reach(Math.min), thickness: 1, width: 0, color: theme.grey },
      text: points.map(([run, ...more]) =>
        more.length ? `${shortened(run.settingName, 120)}<br>mean of ${more.length + 1}` : shortened(run.name, 120)),
      marker: {
        size: 9,
        color: points.map(([run]) => styleOf(run.setting, theme).color),
        symbol: step === null ? "circle" : STEP_SYMBOLS[index % STEP_SYMBOLS.length],
      },
      hovertemplate: "%{text}<br><b>%{y:.6~g}</b><extra></extra>",
    };
  });
  const xaxis = { title: { text: asText(key), standoff: 8 }, type: isNumeric ? (spansWidely(numbers, 10) ? "log" : "linear") : "category" };
  if (isNumeric && new Set(numbers).size <= FEW) xaxis.tickvals = [...new Set(numbers)];
  return { traces, xaxis, values: traces.flatMap((trace) => trace.y), shown: scored.filter((run) => !run.off) };
}

// A heat map of one statistic, with a row for each layer. `z` is the logarithm of the value.

const heatMapHeight = ({ names }) => 150 + Math.max(Math.min(18 * names.length, 720), 3 * names.length, 90);

function heatMap(statistic, theme, width) {
  const { names, x, spans, values } = runs[0].layers[statistic], y = names.map(asText);
  const logs = Float64Array.from(values.flat().filter((value) => value > 0), Math.log10).sort();
  const at = (share) => logs[Math.round(share * (logs.length - 1))] ?? 0;
  // One value of 1e30 must not give all others the same colour.
  const [zmin, zmax] = [Math.max(at(0), at(0.1) - 2) - 0.05, Math.min(at(1), at(0.9) + 2) + 0.05];
  const text = values.map((row, layer) => row.map((value, column) => {
    const [first, last] = spans[column], when = first < last ? `steps ${first} to ${last}, at most` : `step ${first}`;
    return `${shortened(names[layer], 120)}<br>${when}: <b>${value}</b>`;
  }));
  const cells = (zOf) => ({ type: "heatmap", x, y, text, z: values.map((row) => row.map(zOf)), hoverongaps: false, hovertemplate: "%{text}<extra></extra>" });
  const stride = Math.ceil((zmax - zmin) / 4);
  const tickvals = zmax - zmin < 2 ? [zmin, (zmin + zmax) / 2, zmax] : [0, 1, 2, 3, 4].map((index) => Math.ceil(zmin) + stride * index);
  const colorbar = { orientation: "h", yref: "container", y: 0, yanchor: "bottom", thickness: 10, outlinewidth: 0, tickvals,
    ticktext: tickvals.map((z) => (Math.abs(z) < 3.5 ? digits(10 ** z, 2) : (10 ** z).toExponential(Number.isInteger(z) ? 0 : 1))) };
  const data = [
    { ...cells((value) => (typeof value === "number" ? Math.max(zmin, Math.log10(value)) : null)), zmin, zmax, colorscale: "Viridis", colorbar },
    { ...cells((value) => (typeof value === "string" ? 1 : null)), zmin: 0, zmax: 1, colorscale: [[0, theme.alarm], [1, theme.alarm]], showscale: false },
    ...markTraces(marksOf([{ tag: statistic, repeats: runs, place: (step) => step }]), theme),
  ];
  // Names keep their ends, which tell them apart, and leave two thirds of the width to the map.
  const most = Math.floor(width / 21), strip = 26 / (heatMapHeight({ names }) - 100);
  const labelalias = Object.fromEntries(names.map((name) => [asText(name), asText(name.length > most ? `…${name.slice(1 - most)}` : name)]));
  const margin = (index, other) => x[index] + (x[index] - (x[other] ?? x[index] + (index < other ? 1 : -1))) / 2;
  const layout = {
    xaxis: styled({ title: { text: "step", standoff: 4 }, tickformat: ",.12~g", showgrid: false, range: [margin(0, 1), margin(x.length - 1, x.length - 2)],
      ...(x.at(-1) - x[0] <= 6 && { dtick: 1 }) }, x, theme),
    yaxis: { type: "category", autorange: "reversed", domain: [0, 1 - strip], labelalias, automargin: true, showgrid: false, tickfont: { size: 11 } },
    yaxis2: { domain: [1 - strip, 1], range: [0, 1], fixedrange: true, visible: false },
    margin: { l: 40, r: 15, t: 8, b: 92 },
    showlegend: false,
  };
  return { data, layout: { ...themed(theme), ...layout }, shown: runs };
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

// Left to itself, Plotly shows a constant from one below to one above, which makes a rate of 0.001 look like zero.
function aroundConstant(value, isLog) {
  const ends = value ? [value - Math.abs(value) / 10, value + Math.abs(value) / 10] : [-0.05, 1];
  return { range: isLog ? [value / 3, value * 3].map(Math.log10) : ends, autorange: false };
}

function yAxis(values, isCount) {
  const sorted = Float64Array.from(values).sort(), at = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const choice = controls.scale.value, isLog = choice === "log" || (choice === "auto" && at(0) > 0 && at(1) > 20 * at(0.5));
  if (isCount) return { type: "linear", rangemode: "tozero", ...(at(1) <= 6 && { dtick: 1 }) };
  const isConstant = sorted.length > 0 && at(0) === at(1) && !(isLog && at(0) <= 0);
  const range = isConstant ? aroundConstant(at(0), isLog) : choice === "without outliers" && withoutOutliers(at);
  return { type: isLog ? "log" : "linear", ...range };
}

function styled(axis, values, theme) {
  // With more ticks over a decade or two, Plotly labels every digit, and the labels overlap.
  const nticks = axis.type === "log" ? (spansWidely(values, 1000) ? 6 : 3) : 0;
  const lines = { gridcolor: theme.grid, zeroline: false, showline: true, linecolor: theme.grey };
  return { ...lines, tickformat: ",.6~g", minorloglabels: "complete", automargin: true, nticks, ...axis };
}

const themed = (theme) => ({
  paper_bgcolor: theme.paper,
  plot_bgcolor: theme.paper,
  font: { family: "system-ui, sans-serif", size: 12, color: theme.ink },
  hovermode: "closest",
  hoverlabel: { align: "left", bgcolor: theme.paper, font: { color: theme.ink } },
  uirevision: true,
});

function figureOf(chart, theme) {
  const wanted = JSON.parse(chart.dataset.chart);
  if (wanted.statistic) return heatMap(wanted.statistic, theme, chart.clientWidth);
  const { traces, xaxis, rules, values, shown } = (wanted.tags ? curveChart : scoreChart)(wanted, theme);
  const yaxis = yAxis(values, wanted.isCount), places = traces.flatMap(({ x }) => x).filter((place) => place !== null);
  const hasFewSteps = xaxis.uirevision === "step" && places.every((step) => Math.abs(step - places[0]) <= 6);
  const title = { text: asText(wanted.label), standoff: 8 };
  const layout = {
    xaxis: styled({ ...xaxis, ...(xaxis.type === "linear" && { tickformat: ",.12~g" }), ...(hasFewSteps && { dtick: 1 }) }, places, theme),
    yaxis: styled({ ...yaxis, title, domain: [0, traces.some((trace) => trace.yaxis) ? 0.9 : 1], uirevision: `${controls.scale.value} ${yaxis.type} ${xaxis.uirevision}` }, values, theme),
    yaxis2: { domain: [0.91, 1], range: [0, 1], fixedrange: true, visible: false },
    shapes: rules ?? [],
    margin: { l: 55, r: 15, t: 12, b: 40 },
    ...themed(theme),
    showlegend: true,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", font: { size: 11 } },
    annotations: traces.some(({ x }) => x.some((place) => place !== null)) ? [] : [{ text: "Nothing to show", showarrow: false, xref: "paper", yref: "paper" }],
  };
  return { data: traces, layout, shown };
}

function draw(chart) {
  const { data, layout } = figureOf(chart, pageTheme);
  return Plotly.react(chart, data, layout, { responsive: true, displayModeBar: false, showTips: false });
}

// A saved picture must stand alone, so it gets the title and the legend that the page has around the chart.
function save(chart, format) {
  const title = chart.parentNode.querySelector("figcaption").textContent, { data, layout, shown } = figureOf(chart, THEMES.light);
  const isOfCurves = "tags" in JSON.parse(chart.dataset.chart);
  const settings = runs.length > 1 ? grouped(shown, (run) => run.setting).map(([run]) => run) : [];
  const keys = settings.map(({ setting, settingName }) => {
    const line = styleOf(setting, THEMES.light), name = shortened(settingName, 100);
    return { type: "scatter", mode: isOfCurves ? "lines" : "markers", x: [null], y: [null], name, line, marker: { color: line.color, size: 9 } };
  });
  for (const axis of chart.layout ? ["xaxis", "yaxis"] : []) {
    if (chart.layout[axis].autorange === false) Object.assign(layout[axis], { range: chart.layout[axis].range, autorange: false });
  }
  const smoothing = isOfCurves && controls.smoothing.value > 0 ? " (smoothed)" : "";
  const names = [...data, ...keys].filter((trace) => trace.name && trace.showlegend !== false).map((trace) => trace.name);
  const size = { width: 760 + 7 * Math.max(0, ...names.map((name) => name.length)), height: Math.max(460, chart.clientHeight, 130 + 20 * names.length) };
  Object.assign(layout, { title: { text: asText(title + smoothing), x: 0.02 }, legend: {}, margin: { l: 70, r: 20, t: 55, b: Math.max(55, layout.margin.b) } });
  const filename = title.replace(/[^\w.]+/g, "_");
  return Plotly.downloadImage({ data: [...keys, ...data], layout }, { format, filename, ...size, scale: format === "png" ? 2 : 1 });
}

const charts = [...document.querySelectorAll(".chart")], inSight = new Set();
let isDrawing = false;
for (const chart of charts) {
  const { statistic } = JSON.parse(chart.dataset.chart);
  if (statistic) chart.style.height = `${heatMapHeight(runs[0].layers[statistic])}px`;
}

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
document.getElementById("controls")?.addEventListener("input", redraw);
darkness.addEventListener("change", ({ matches }) => {
  pageTheme = THEMES[matches ? "dark" : "light"];
  showSwitches();
  redraw();
});
addEventListener("beforeprint", () => charts.forEach(draw));
for (const button of document.querySelectorAll(".save button")) {
  button.addEventListener("click", () => save(button.closest("figure").querySelector(".chart"), button.value));
}
redraw();

// Runs are switched on and off in the legend, by setting, and in their table, one by one.

const settings = grouped(runs, (run) => run.setting), legend = document.getElementById("legend");
const boxes = new Map(); // each with the runs that it switches

function switchRuns(some, isOn) {
  for (const run of some) run.off = !isOn;
  showSwitches();
  redraw();
}

function showSwitches() {
  for (const [box, some] of boxes) box.checked = some.every((run) => !run.off);
  [...(legend?.children ?? [])].forEach((button, index) => {
    const { color, dash } = styleOf(settings[index][0].setting, pageTheme);
    button.setAttribute("aria-pressed", settings[index].some((run) => !run.off));
    Object.assign(button.querySelector("line").style, { stroke: color, strokeWidth: 2.5, strokeDasharray: dash === "solid" ? "none" : dash });
  });
}

function addBoxes(table) {
  const add = (row, name, some) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox", ariaLabel: name });
    box.addEventListener("click", (event) => event.stopPropagation()); // or the header would sort
    box.addEventListener("change", () => switchRuns(some, box.checked));
    row.cells[0].prepend(box);
    boxes.set(box, some);
  };
  add(table.tHead.rows[0], "all runs", runs);
  runs.forEach((run, index) => add(table.tBodies[0].rows[index], run.name, [run]));
}

function addLegend() {
  for (const repeats of runs.length > 1 ? settings : []) {
    const button = legend.appendChild(Object.assign(document.createElement("button"), { type: "button" }));
    button.title = "Click to hide or show it; double-click to see it alone.";
    button.innerHTML = '<svg><line x1="0" x2="30" y1="4" y2="4"/></svg>';
    button.append(repeats[0].settingName);
    button.addEventListener("click", () => switchRuns(repeats, repeats.every((run) => run.off)));
    button.addEventListener("dblclick", () => {
      const wasAlone = shownRuns().every((run) => repeats.includes(run));
      switchRuns(runs, wasAlone);
      switchRuns(repeats, true);
    });
  }
}

// Tables and sliders

// Numbers come before text, and empty cells last.
function sortBy(header) {
  const body = header.closest("table").tBodies[0], way = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentNode.cells) other.ariaSort = null;
  header.ariaSort = way > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex], text = cell.textContent, number = asNumber(cell.dataset.value ?? text);
    return { row, text, number, kind: text ? +Number.isNaN(number) : 2 };
  });
  rows.sort((one, other) =>
    one.kind - other.kind || way * (one.kind ? one.text.localeCompare(other.text, "en", { numeric: true }) : one.number - other.number));
  body.append(...rows.map(({ row }) => row));
}

addLegend();
document.querySelectorAll(".runs table").forEach(addBoxes);
showSwitches();
for (const header of document.querySelectorAll(".table:not(.matrix) th")) {
  header.tabIndex = 0;
  header.addEventListener("click", () => sortBy(header));
  header.addEventListener("keydown", ({ key, target }) => key === "Enter" && target === header && sortBy(header));
}
for (const slider of document.querySelectorAll(".frames input")) {
  const frames = slider.closest("figure").querySelectorAll(":scope > div");
  slider.addEventListener("input", () => frames.forEach((frame, index) => (frame.hidden = index !== slider.valueAsNumber)));
}

// Draws each GPU from the finest layer that has the time in view. Thinning keeps each column's least and most.
const trace = JSON.parse(document.getElementById("trace").textContent);
const MISSING = 255, COLUMNS = 700;
const overview = trace.layers[0];
let windows = trace.layers.slice(1);
// In the portal, the address that has the run's samples.
const source = document.querySelector("[data-samples]")?.dataset.samples;
for (const layer of trace.layers) {
  layer.until = layer.from + layer.count * layer.stepMs;
  for (const [key, texts] of Object.entries(layer.series)) {
    const rows = texts.map(text => {
      const letters = atob(text), values = new Float32Array(letters.length);
      for (let at = 0; at < letters.length; at++) values[at] = letters.charCodeAt(at) === MISSING ? NaN : letters.charCodeAt(at);
      return values;
    });
    layer.series[key] = rows.length === 1 ? [rows[0], rows[0], rows[0]] : rows;
  }
}
const charts = [...document.querySelectorAll("#timeline .chart")];
let view = trace.views[0][1], span = [0, trace.lengthMs], drawing = false;

function stretches([since, until]) {
  const found = [];
  if (source || (until - since) / COLUMNS < overview.stepMs) {
    for (const layer of windows.filter(layer => layer.until > since && layer.from < until)) {
      if (layer.from > since) found.push([overview, since, layer.from]);
      found.push([layer, Math.max(since, layer.from), since = Math.min(until, layer.until)]);
    }
  }
  if (since < until) found.push([overview, since, until]);
  // Samples may begin a moment after the run, and a minute's mean would only mislead there.
  return found.filter(([layer, from, to]) => !source || layer !== overview || to - from > (span[1] - span[0]) / 20);
}

const groupOf = layer => Math.max(1, Math.floor((span[1] - span[0]) / COLUMNS / layer.stepMs));

function thinned(line, gpu) {
  const x = [], least = [], mean = [], most = [];
  for (const [layer, since, until] of stretches(span)) {
    const [lows, means, highs] = layer.series[line.key], group = groupOf(layer), row = gpu * layer.count;
    const last = Math.min(layer.count, Math.ceil((until - layer.from) / layer.stepMs));
    for (let first = Math.max(0, Math.floor((since - layer.from) / layer.stepMs)); first < last; first += group) {
      const end = Math.min(last, first + group);
      let low = Infinity, high = 0, sum = 0, count = 0;
      for (let at = row + first; at < row + end; at++) {
        if (Number.isNaN(means[at])) continue;
        low = Math.min(low, lows[at]); high = Math.max(high, highs[at]); sum += means[at]; count++;
      }
      // Each value stands for the whole of its column.
      for (const edge of [first, end]) {
        x.push(Math.min(until, Math.max(since, layer.from + edge * layer.stepMs)) / trace.unitMs);
        least.push(count ? low * line.step : null);
        mean.push(count ? sum / count * line.step : null);
        most.push(count ? high * line.step : null);
      }
    }
  }
  return {x, least, mean, most};
}

// One outline for each unbroken stretch, so that no band is drawn across a gap.
function band({x, least, most}) {
  const outline = {x: [], y: []};
  for (let first = 0, end; first < x.length; first = end + 1) {
    for (end = first; end < x.length && most[end] !== null; end++);
    if (end === first) continue;
    outline.x.push(...x.slice(first, end), ...x.slice(first, end).reverse(), null);
    outline.y.push(...most.slice(first, end), ...least.slice(first, end).reverse(), null);
  }
  return outline;
}

function lengthText(ms) {
  return ms < 1000 ? `${ms} ms` : ms < 120e3 ? `${+(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60e3)} min`;
}

// Plotly's own ticks would read 93.4172 h when zoomed far in.
function ticks() {
  const steps = [.1, .2, .5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
  const most = Math.max(3, charts[0].clientWidth / 110), wanted = (span[1] - span[0]) / 1000 / most;
  const stepMs = 1000 * (steps.find(step => step >= wanted) ?? 86400 * Math.ceil(wanted / 86400));
  const moments = [];
  for (let nth = Math.ceil(span[0] / stepMs); nth * stepMs <= span[1]; nth++) moments.push(Math.round(nth * stepMs));
  const text = ms => {
    const clock = new Date(ms).toISOString().slice(trace.lengthMs < 3600e3 ? 14 : 11, stepMs < 1000 ? 21 : 19);
    return (ms >= 86400e3 ? `${Math.floor(ms / 86400e3)}-` : "") + clock;
  };
  return {tickvals: moments.map(ms => ms / trace.unitMs), ticktext: moments.map(text), ticksuffix: ""};
}

async function draw() {
  drawing = true;
  const across = {...ticks(), range: span.map(ms => ms / trace.unitMs), autorange: false};
  await Promise.all(charts.map(chart => {
    const gpu = chart.id.startsWith("gpu") ? Number(chart.id.slice(3)) : null;
    const layout = structuredClone(gpu === null ? chart.layout : view.layout);
    Object.assign(layout.xaxis, structuredClone(across));
    layout.xaxis.unifiedhovertitle = {text: " "};
    const data = gpu === null ? chart.data : view.lines.flatMap(line => {
      const points = thinned(line, gpu), shade = line.colour + (line.key === "busy" && view.lines[1] ? "18" : "40");
      return [
        {...band(points), mode: "none", fill: "toself", fillcolor: shade, hoverinfo: "skip", showlegend: false},
        {x: points.x, y: points.mean, name: line.name, mode: "lines", line: {color: line.colour, width: 1.3},
         customdata: points.least.map((low, at) => [low, points.most[at]]),
         hovertemplate: "%{y:.3~r} (%{customdata[0]:.3~r} to %{customdata[1]:.3~r})"},
      ];
    });
    // A sample can lie above every minute's mean.
    if (gpu !== null) layout.yaxis.range[1] = data.flatMap(part => part.y).reduce((top, y) => Math.max(top, y), layout.yaxis.range[1]);
    return Plotly.react(chart, data, layout, {displayModeBar: false, responsive: true, showTips: false, doubleClick: false});
  }));
  const lengths = stretches(span).map(([layer]) => groupOf(layer) * layer.stepMs);
  const [finest, coarsest] = [Math.min(...lengths), Math.max(...lengths)];
  const single = windows.length && coarsest === windows[0].stepMs && !windows[0].isThinned;
  document.getElementById("grain").value = single ? `Each step is one sample of ${lengthText(finest)}.` :
    `Each step is the mean of ${lengthText(finest)}${coarsest > finest ? ` to ${lengthText(coarsest)}` : ""}, and the band spans its least and most.`;
  drawing = false;
}

function show(since, until) {
  span = [Math.max(0, since), Math.min(trace.lengthMs, Math.max(until, since + 500))];
  if (span[0] >= span[1]) span = [0, trace.lengthMs];
  span = span.map(Math.round);
  if (!source) return draw();
  history.replaceState(null, "", span[1] - span[0] < trace.lengthMs ? `#ms=${span.join("-")}` : location.pathname + location.search);
  return draw().then(fetchSamples);
}

async function fetchSamples() {
  const asked = span;
  if (asked[1] - asked[0] > trace.longestCloseUpMs) return;
  const wanted = new URLSearchParams([["since_ms", asked[0]], ["until_ms", asked[1]], ...trace.gpus.map(uuid => ["gpu", uuid])]);
  const found = await fetch(`${source}&${wanted}`).then(reply => reply.ok ? reply.json() : null, () => null);
  if (span !== asked) return;
  if (!found) return void (document.getElementById("grain").value += " The samples could not be fetched.");
  if (!found.steps) return void (document.getElementById("grain").value += " The store has no single samples of this time.");
  const layer = {from: found.since_ms, stepMs: found.step_ms, count: found.steps, isThinned: found.step_ms > found.sample_ms, series: {}};
  layer.until = layer.from + layer.count * layer.stepMs;
  for (const line of trace.views.flatMap(([, view]) => view.lines)) {
    layer.series[line.key] = ["least", "mean", "most"].map(which => Float32Array.from(
      trace.gpus.flatMap(uuid => found.gpus.find(gpu => gpu.gpu_uuid === uuid)?.series[line.key]?.[which] ?? Array(layer.count).fill(null)),
      value => value === null ? NaN : value / line.divisor / line.step));
  }
  windows = [layer];
  await draw();
}

// The view moves by `shift` of its lengths, and grows by `factor`.
function move(shift, factor) {
  const old = span[1] - span[0], length = Math.min(trace.lengthMs, Math.max(500, old * factor));
  const since = Math.min(Math.max(0, span[0] + old * (shift + 0.5) - length / 2), trace.lengthMs - length);
  show(since, since + length);
}

let mark = -1;
function goToStall(direction) {
  const centre = (span[0] + span[1]) / 2, isWhole = span[1] - span[0] >= trace.lengthMs;
  const isAtMark = !isWhole && mark >= 0 && trace.marks[mark] >= span[0] - overview.stepMs && trace.marks[mark] <= span[1];
  const next = isWhole ? 0 : trace.marks.filter(ms => ms <= centre).length;
  mark = (trace.marks.length + (isAtMark ? mark + direction : next - (direction < 0))) % trace.marks.length;
  const at = trace.marks[mark], layer = windows.find(layer => layer.from <= at && at < layer.until) ?? overview;
  const length = Math.min(Math.max(trace.closeUpMs, 30 * layer.stepMs), layer.until - layer.from);
  const since = Math.min(Math.max(layer.from, at - length / 3), layer.until - length);
  show(since, since + length);
}

const viewButtons = [...document.querySelectorAll("[data-view]")];
for (const button of viewButtons) {
  button.onclick = () => {
    view = trace.views[button.dataset.view][1];
    for (const other of viewButtons) other.setAttribute("aria-pressed", other === button);
    draw();
  };
}
for (const button of document.querySelectorAll("[data-stall]")) button.onclick = () => goToStall(Number(button.dataset.stall));
for (const button of document.querySelectorAll("[data-zoom], [data-shift]")) {
  button.onclick = () => move(0.8 * (button.dataset.shift ?? 0), Number(button.dataset.zoom ?? 1));
}
document.getElementById("latest")?.addEventListener("click", () => {
  // A running job is longer than its stored samples.
  const means = Object.values(overview.series)[0][1];
  const steps = means.reduce((last, value, at) => Number.isNaN(value) ? last : Math.max(last, at % overview.count + 1), 0);
  const end = Math.min(trace.lengthMs, steps * overview.stepMs);
  show(end - Math.min(trace.closeUpMs, end / 3), end);
});
document.getElementById("whole").onclick = () => show(0, trace.lengthMs);
draw().then(() => {
  const linked = location.hash.match(/^#ms=(\d+)-(\d+)$/);
  if (linked) document.getElementById("timeline").scrollIntoView();
  if (source) show(...linked ? linked.slice(1).map(Number) : span);
  for (const chart of charts) {
    chart.on("plotly_doubleclick", () => show(0, trace.lengthMs));
    chart.on("plotly_relayout", change => {
      if (!drawing && "xaxis.range[0]" in change) show(...chart.layout.xaxis.range.map(x => x * trace.unitMs));
    });
  }
});

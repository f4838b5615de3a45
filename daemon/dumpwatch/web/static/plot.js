// Plots over the iterations. plotly reads markup in its labels, so no user's text is ever given to it.

const MARGIN = { l: 64, r: 12, t: 0, b: 26 };
/** In pixels: the line of a panel's title, and a strip of markers. */
const [TITLE_HEIGHT, STRIP_HEIGHT] = [20, 14];
const MAX_RULES = 30;
const MAX_READ_OUT = 4;
/** By kind: plotly's symbol, the colour, the legend's glyph and its words. */
const MARKERS = {
  critical: ["triangle-down", "critical", "\u25bc", "critical incident"],
  warning: ["triangle-down", "warning", "\u25bc", "warning"],
  info: ["triangle-down", "accent", "\u25bc", "noted"],
  launch: ["triangle-right", "quiet", "\u25b6", "the job started again"],
  checkpoint: ["square", "healthy", "\u25a0", "checkpoint"],
  NaN: ["x", "critical", "\u2716", "NaN"],
  infinity: ["diamond", "infinite", "\u25c6", "infinity"],
  "-infinity": ["diamond-open", "infinite", "\u25c7", "-infinity"],
};

function colour(name) {
  const probe = document.body.appendChild(element("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

function figure(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(5));
  return size && (size >= 1e6 || size < 1e-3) ? rounded.toExponential() : `${rounded}`;
}

/** How to place values on the y axis. A log scale that has to show zero or both signs is linear near zero. */
function scaleFor(values, wanted) {
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const [usual, largest] = [sizes[sizes.length >> 2], sizes.at(-1)];
  if (!sizes.length || wanted === "linear" || (wanted === "auto" && largest < 1e3 * usual)) {
    return { place: (y) => y, axis: { type: "linear", tickmode: "auto" } };
  }
  if (values.every((y) => y === null || y > 0)) return { place: (y) => y, axis: { type: "log", tickmode: "auto" } };
  const low = Math.floor(Math.log10(usual));
  const decades = (size) => Math.log10(size + 10 ** low) - low;
  const place = (y) => (y === null ? null : Math.sign(y) * decades(Math.abs(y)));
  const step = Math.ceil(decades(largest) / 3);
  const ticks = [0];
  for (let power = low + step; power <= Math.min(Math.log10(largest) + 0.5, 308); power += step) {
    ticks.push(Number(`1e${power}`), -Number(`1e${power}`));
  }
  return { place, axis: { type: "linear", tickmode: "array", tickvals: ticks.map(place), ticktext: ticks.map(figure) } };
}

/**
 * Panels above each other, on one axis of iterations. What it draws is a table of points:
 *   iteration, execution  a value for each point
 *   panels                each has a title, a share of the height, `lines` of a name and a `y` for each point, and
 *                         `signs`: for each point, null or the word for what is not finite in it
 *   marks                 each has an iteration, a kind of MARKERS, a text and perhaps a label
 *   extent                the least and greatest iteration, for when it is not zoomed
 *   starts                by execution, its first iteration. What a later one went over again is drawn in grey
 */
class Chart {
  /** The first and last iteration that the reader has zoomed to, if any. */
  range = null;
  points = [];

  /** `root` holds what the template's macro `chart` makes. */
  constructor(root, onZoom) {
    const part = (name) => root.querySelector(`.${name}`);
    Object.assign(this, { onZoom, plot: part("plot"), readOut: part("read-out"), rule: part("rule") });
    Object.assign(this, { legend: part("legend"), scale: part("scale"), whole: part("whole"), csv: part("csv") });
    this.scale.addEventListener("change", () => this.draw());
    this.whole.addEventListener("click", () => this.zoom(null));
    this.csv.addEventListener("click", () => this.data && save(this.csv, this.asCsv()));
    for (const name of ["pointermove", "pointerdown"]) this.plot.addEventListener(name, (event) => this.point(event));
    this.plot.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || this.point(null));
    new ResizeObserver(() => this.plot.clientWidth !== this.width && this.draw()).observe(this.plot);
  }

  zoom(range) {
    this.range = range && [Math.max(0, Math.floor(range[0])), Math.max(0, Math.ceil(range[1]))];
    this.point(null);
    this.onZoom();
  }

  draw(data = this.data) {
    this.data = data;
    if (!data || !this.plot.clientWidth) return;
    this.width = this.plot.clientWidth;
    const [first, last] = this.range ?? data.extent;
    const inside = (iteration) => first <= iteration && iteration <= last;
    const padding = Math.max(0.5, (last - first) / 100);
    this.span = [first - padding, last + padding];
    this.points = [...data.iteration.keys()].filter((at) => inside(data.iteration[at]));
    // A checkpoint after the last step bears the number of the next.
    this.marks = data.marks.filter(({ iteration }) => this.span[0] <= iteration && iteration <= this.span[1]);
    const { traces, layout, kinds } = new Sketch(this).finish(last - first);
    const fresh = !this.plot.data;
    Plotly.react(this.plot, traces, layout, { displayModeBar: false, showTips: false, doubleClick: false });
    if (fresh) this.listen();
    this.whole.disabled = !this.range;
    const key = (tone, glyph, text) => element("li", {}, element("b", { className: `tone-${tone}` }, glyph), text);
    const keys = [...kinds].map((kind) =>
      kind === "redone" ? key("quiet", "\u2014", "done again by a later start") : key(...MARKERS[kind].slice(1)),
    );
    this.legend.replaceChildren(...keys);
    this.point(this.pointer);
  }

  listen() {
    this.plot.on("plotly_doubleclick", () => this.zoom(null));
    this.plot.on("plotly_relayout", (change) => {
      if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) this.zoom(this.plot.layout.xaxis.range);
    });
  }

  /** The read-out of the point nearest the pointer. It always names that point's own iteration. */
  point(event) {
    this.pointer = event;
    this.readOut.hidden = this.rule.hidden = !event || !this.points.length;
    if (this.readOut.hidden) return;
    const [{ iteration }, [from, to]] = [this.data, this.span];
    const perPixel = (to - from) / (this.width - MARGIN.l - MARGIN.r);
    const x = from + (event.clientX - this.plot.getBoundingClientRect().left - MARGIN.l) * perPixel;
    const nearest = iteration[this.points.reduce((a, b) => (Math.abs(iteration[b] - x) < Math.abs(iteration[a] - x) ? b : a))];
    const points = this.points.filter((at) => iteration[at] === nearest).slice(-MAX_READ_OUT);
    const marks = this.marks.filter((mark) => Math.abs(mark.iteration - x) <= Math.max(0.5, 5 * perPixel)).slice(-MAX_READ_OUT);
    this.readOut.replaceChildren(
      ...points.flatMap((at) => this.describe(at)),
      ...marks.map((mark) => element("small", {}, `${plain(mark.text)} at iteration ${whole(mark.iteration)}`)),
    );
    const left = MARGIN.l + (nearest - from) / perPixel;
    const sides = left < this.width / 2 ? [`${left + 12}px`, "auto"] : ["auto", `${this.width - left + 12}px`];
    [this.rule.style.left, this.readOut.style.left, this.readOut.style.right] = [`${left}px`, ...sides];
  }

  describe(at) {
    const { iteration, execution, panels } = this.data;
    const row = (name, text) => element("div", {}, element("span", {}, name), " ", text);
    const rows = panels.flatMap(({ lines, signs }) => {
      const finite = lines.filter(({ y }) => y[at] !== null).map(({ name, y }) => row(name, figure(y[at])));
      const name = lines.length === 1 && !finite.length ? lines[0].name : "holds";
      return signs[at] ? [...finite, row(name, signs[at])] : finite;
    });
    const start = execution.at(-1) ? `, start ${execution[at] + 1}` : "";
    return [element("strong", {}, `Iteration ${whole(iteration[at])}${start}`), ...rows];
  }

  /** The very points that are drawn. */
  asCsv() {
    const { iteration, execution, panels } = this.data;
    const columns = panels.flatMap(({ lines, signs }) => [
      ...lines.map(({ name, y }) => [name, y]),
      [panels.length > 1 ? `${lines[0].name} not finite` : "not finite", signs],
    ]);
    columns.unshift(["execution", execution], ["iteration", iteration]);
    // A spreadsheet would take a word that begins with a minus for a formula.
    const cell = (value) => (value === "-infinity" ? "minus infinity" : value);
    const rows = this.points.map((at) => columns.map(([, values]) => cell(values[at])));
    return [columns.map(([name]) => name.replaceAll(" ", "_")), ...rows].map((row) => `${row.join(",")}\n`).join("");
  }
}

/** What plotly is given for one drawing of a chart, put together from the top down. */
class Sketch {
  traces = [];
  kinds = new Set();
  layout = { annotations: [] };
  axes = 0;

  constructor({ data, points, marks, span, plot, scale }) {
    Object.assign(this, { data, points, marks, span, plot });
    const tones = ["accent", "quiet", "line", "text", "critical", "warning", "healthy", "infinite"];
    this.tones = Object.fromEntries(tones.map((name) => [name, colour(name)]));
    this.top = this.height = plot.clientHeight - MARGIN.t - MARGIN.b;
    const spoilt = data.panels.map(({ signs }) => points.filter((at) => signs[at]));
    const strips = 1 + spoilt.filter((each) => each.length).length;
    const titles = data.panels.filter(({ title }) => title).length;
    const room = this.height - strips * STRIP_HEIGHT - titles * TITLE_HEIGHT;
    const shares = data.panels.reduce((sum, { share }) => sum + share, 0);
    this.strip(marks);
    data.panels.forEach((panel, number) => {
      if (panel.title) this.title(panel.title);
      if (spoilt[number].length) this.strip(spoilt[number].map((at) => ({ iteration: data.iteration[at], kind: panel.signs[at] })));
      this.panel(panel, (room * panel.share) / shares, scale.value);
    });
  }

  /** Takes the next so many pixels for a y axis, and gives its name. */
  axis(pixels, properties) {
    const domain = [Math.max(0, this.top - pixels) / this.height, this.top / this.height];
    const number = ++this.axes > 1 ? this.axes : "";
    this.top -= pixels;
    this.layout[`yaxis${number}`] = { domain, fixedrange: true, ...properties };
    return (this.lowest = `y${number}`);
  }

  title(text) {
    const place = { xref: "paper", x: 0, xanchor: "left", yref: "paper", y: (this.top - TITLE_HEIGHT) / this.height, yanchor: "bottom" };
    this.layout.annotations.push({ text, showarrow: false, font: { color: this.tones.text, size: 12, weight: 600 }, ...place });
    this.top -= TITLE_HEIGHT;
  }

  strip(marks) {
    const yaxis = this.axis(STRIP_HEIGHT, { range: [-1, 1], visible: false });
    for (const [kind, own] of Map.groupBy(marks, (mark) => mark.kind)) {
      const [symbol, color] = [MARKERS[kind][0], this.tones[MARKERS[kind][1]]];
      const [x, text] = [own.map((mark) => mark.iteration), own.map((mark) => (own.length <= 8 && mark.label) || "")];
      const look = { mode: "markers+text", marker: { symbol, color, size: 8 }, textposition: "middle left", textfont: { color } };
      this.traces.push({ name: kind, x, y: x.map(() => 0), text, yaxis, cliponaxis: false, ...look });
      this.kinds.add(kind);
    }
  }

  panel({ lines, signs }, pixels, scale) {
    const { iteration, execution, starts } = this.data;
    const later = (number) => Object.entries(starts).flatMap(([other, first]) => (Number(other) > number ? [first] : []));
    const redoneFrom = Object.fromEntries(Object.keys(starts).map((number) => [number, Math.min(...later(Number(number)))]));
    const { place, axis } = scaleFor(lines.flatMap(({ y }) => this.points.map((at) => y[at])), scale);
    const grid = { gridcolor: this.tones.line, zerolinecolor: this.tones.line, nticks: Math.max(3, Math.round(pixels / 18)) };
    const yaxis = this.axis(pixels, { ...axis, ...grid, exponentformat: "e", minorloglabels: "complete", autorange: true });
    if (!lines.length) this.traces.push({ x: [], y: [], yaxis }); // an axis with no trace is left out
    const groups = Map.groupBy(this.points, (at) => iteration[at] >= redoneFrom[execution[at]]);
    for (const redone of [true, false].filter((each) => groups.has(each))) {
      if (redone) this.kinds.add("redone");
      for (const { name, y, faint } of lines) {
        const shown = groups.get(redone).filter((at) => y[at] !== null || signs[at]);
        // A line breaks at a new start, and where nothing is finite.
        const broken = shown.flatMap((at, n) => (n && execution[at] !== execution[shown[n - 1]] ? [null, at] : [at]));
        const [xs, ys] = [broken.map((at) => iteration[at] ?? null), broken.map((at) => place(y[at] ?? null))];
        const color = this.tones[redone ? "quiet" : "accent"];
        const look = { name, yaxis, opacity: redone ? 0.5 : 1, marker: { size: faint ? 3 : 5, color } };
        const line = { color, width: faint || shown.length > 500 ? 1 : 2, dash: faint && shown.length <= 500 ? "dot" : "solid" };
        const few = shown.length <= 120;
        this.traces.push({ ...look, x: xs, y: ys, line, mode: few ? "lines+markers" : "lines", ...(faint && { opacity: 0.5 }) });
        const alone = few ? [] : [...ys.keys()].filter((n) => ys[n] !== null && (ys[n - 1] ?? ys[n + 1] ?? null) === null);
        if (alone.length) this.traces.push({ ...look, x: alone.map((n) => xs[n]), y: alone.map((n) => ys[n]), mode: "markers" });
      }
    }
  }

  finish(iterations) {
    const { tones, plot } = this;
    const rules = this.marks.filter(({ kind }) => kind !== "checkpoint").slice(-MAX_RULES);
    Object.assign(this.layout, {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: MARGIN,
      font: { family: getComputedStyle(plot).fontFamily, size: 11, color: tones.quiet },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      hovermode: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
      xaxis: { range: [...this.span], anchor: this.lowest, tickformat: ",d", tickangle: 0, showgrid: false, zeroline: false },
      shapes: rules.map(({ iteration: x, kind }) => {
        const line = { color: tones[MARKERS[kind][1]], width: 1, dash: kind === "launch" ? "dot" : "dash" };
        return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1 - STRIP_HEIGHT / this.height, layer: "below", line };
      }),
    });
    // Left to itself, plotly would put ticks between whole iterations, and their labels would repeat.
    const ticks = Math.max(5, Math.floor(plot.clientWidth / 100));
    Object.assign(this.layout.xaxis, iterations < ticks ? { dtick: 1 } : { nticks: ticks });
    return this;
  }
}

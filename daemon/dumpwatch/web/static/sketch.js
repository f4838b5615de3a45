// Draws a chart as SVG. The points come thinned, so this takes far less time than a plotting library needs to load.

/** In pixels. */
const MARGIN = { left: 64, right: 12, bottom: 22 };
const [TITLE_HEIGHT, STRIP_HEIGHT, PANEL_PADDING] = [20, 14, 5];
const [PIXELS_PER_X_TICK, PIXELS_PER_Y_TICK] = [80, 28];
const [MAX_RULES, MAX_LABELS, MAX_DOTS] = [30, 8, 120];

const [DOWN, DIAMOND] = ["m-4.5 -3.5h9l-4.5 8z", "m0 -5l5 5l-5 5l-5 -5z"];
/** By kind: the symbol as a path from its centre, the class of its colour, and its words in the legend. */
const MARKERS = {
  critical: [DOWN, "critical", "critical incident"],
  warning: [DOWN, "warning", "warning"],
  info: [DOWN, "info", "noted"],
  launch: ["m-3.5 -4.5v9l8 -4.5z", "unchecked", "new launch"],
  checkpoint: ["m-3.5 -3.5h7v7h-7z", "healthy", "checkpoint"],
  NaN: ["m-3 -3l6 6m0 -6l-6 6", "critical stroked", "NaN"],
  infinity: [DIAMOND, "infinite", "infinity"],
  "-infinity": [DIAMOND, "infinite stroked", "-infinity"],
  redone: ["m-6 0h12", "unchecked stroked", "done again by a later launch"],
};

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function figure(value, digits = 5) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size && (size >= 1e6 || size < 1e-3) ? rounded.toExponential() : `${rounded}`;
}

/** At most about `count` round numbers between two others, and no closer to each other than `least`. */
function roundNumbers(low, high, count, least = 0) {
  const rough = Math.max(high / count - low / count, least);
  if (!(rough > 1e-300)) return [low];
  const power = Number(`1e${Math.floor(Math.log10(rough))}`);
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= rough);
  const [first, last] = [Math.ceil(low / step), Math.floor(high / step)];
  const numbers = Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step + 0);
  return numbers.length ? numbers : [low];
}

/** How values are spread along the y axis, and its ticks. A log scale with zero or both signs is linear near zero. */
function scaleFor(values, wanted, count) {
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const [usual, largest] = [sizes[sizes.length >> 2], sizes.at(-1)];
  const [low, high] = [Math.min, Math.max].map((edge) => values.reduce((a, b) => edge(a, b)));
  if (!sizes.length || wanted === "linear" || (wanted === "auto" && largest < 1e3 * usual)) {
    const floor = 0 < low && low < high / 4 ? 0 : low;
    return { low: floor, high, spread: (y) => y / (largest ?? 1), ticks: roundNumbers(floor, high, count) };
  }
  const powers = (from, share) => roundNumbers(from, Math.log10(largest), count / share, 1).map((each) => Number(`1e${each}`));
  if (low > 0) return { low, high, spread: Math.log10, ticks: high < 100 * low ? roundNumbers(low, high, count) : powers(Math.log10(low), 1) };
  const knee = Math.max(Math.floor(Math.log10(usual)), -300);
  const decades = (size) => Math.log10(size / 2 + 10 ** knee / 2); // the whole sum could overflow
  const spread = (y) => Math.sign(y) * (decades(Math.abs(y)) - decades(0));
  const ticks = powers(knee, low < 0 && high > 0 ? 2 : 1).flatMap((tick) => [tick, -tick]);
  return { low, high, spread, ticks: [0, ...ticks].filter((tick) => low <= tick && tick <= high) };
}

/** One drawing of a chart, put together from the top down. `kinds` are those of MARKERS that it uses. */
class Sketch {
  shapes = [];
  kinds = new Set();
  top = 0;

  constructor({ data, points, marks, span, plot, scale, placeOf }) {
    Object.assign(this, { data, points, right: plot.clientWidth - MARGIN.right, x: (iteration) => placeOf(iteration).toFixed(1) });
    const bottom = plot.clientHeight - MARGIN.bottom;
    const spoilt = data.panels.map(({ signs }) => points.filter((at) => signs[at]));
    const strips = 1 + spoilt.filter((each) => each.length).length;
    const room = bottom - strips * STRIP_HEIGHT - data.panels.filter(({ title }) => title).length * TITLE_HEIGHT;
    const shares = data.panels.reduce((sum, { share }) => sum + share, 0);
    for (const { iteration, kind } of marks.filter((mark) => mark.kind !== "checkpoint").slice(-MAX_RULES)) {
      this.add("path", { class: `began ${MARKERS[kind][1]}`, d: `M${this.x(iteration)} ${STRIP_HEIGHT}V${bottom}` });
    }
    this.strip(marks);
    data.panels.forEach((panel, number) => {
      if (panel.title) this.add("text", { class: "title", x: MARGIN.left, y: (this.top += TITLE_HEIGHT) - 4 }, panel.title);
      if (spoilt[number].length) this.strip(spoilt[number].map((at) => ({ iteration: data.iteration[at], kind: panel.signs[at] })));
      this.panel(panel, (room * panel.share) / shares, scale.value);
    });
    for (const tick of roundNumbers(Math.max(span[0], 0), span[1], (this.right - MARGIN.left) / PIXELS_PER_X_TICK + 1, 1)) {
      this.add("text", { class: "x-tick", x: this.x(tick), y: bottom + 16 }, whole(tick));
    }
  }

  add(...what) {
    this.shapes.push(shape(...what));
  }

  strip(marks) {
    const y = (this.top += STRIP_HEIGHT) - STRIP_HEIGHT / 2;
    for (const [kind, own] of Map.groupBy(marks, (mark) => mark.kind)) {
      const [symbol, tone] = MARKERS[kind];
      this.kinds.add(kind);
      this.add("path", { class: `marker ${tone}`, d: own.map(({ iteration }) => `M${this.x(iteration)} ${y}${symbol}`).join("") });
      for (const { iteration, label } of own.length <= MAX_LABELS ? own.filter((mark) => mark.label) : []) {
        this.add("text", { class: `label ${tone}`, x: this.x(iteration) - 7, y: y + 4 }, label);
      }
    }
  }

  panel({ lines, signs }, height, wanted) {
    const bottom = (this.top += height) - PANEL_PADDING;
    const values = lines.flatMap(({ y }) => this.points.map((at) => y[at])).filter((y) => y !== null);
    if (!values.length) return;
    const { low, high, spread, ticks } = scaleFor(values, wanted, Math.max(5, height / PIXELS_PER_Y_TICK));
    const share = (value) => (spread(high) > spread(low) ? (spread(value) - spread(low)) / (spread(high) - spread(low)) : 0.5);
    const y = (value) => bottom - share(value) * (height - 2 * PANEL_PADDING);
    const labelled = [];
    for (const tick of ticks) {
      if (labelled.some((other) => Math.abs(other - y(tick)) < 12)) continue;
      labelled.push(y(tick));
      this.add("path", { class: "grid", d: `M${MARGIN.left} ${Math.round(y(tick)) + 0.5}H${this.right}` });
      this.add("text", { class: "y-tick", x: MARGIN.left - 5, y: y(tick) + 4 }, figure(tick, low === high ? 4 : 8));
    }
    const groups = Map.groupBy(this.points, this.redoneTest());
    if (groups.has(true)) this.kinds.add("redone");
    for (const redone of [true, false]) {
      for (const line of lines) this.line(line, (groups.get(redone) ?? []).filter((at) => line.y[at] !== null || signs[at]), y, redone);
    }
  }

  /** Tells whether a later launch went over a point's iteration again. */
  redoneTest() {
    const { iteration, execution, starts } = this.data;
    const later = (number) => Object.entries(starts).flatMap(([other, first]) => (Number(other) > number ? [first] : []));
    const from = Object.fromEntries(Object.keys(starts).map((number) => [number, Math.min(...later(Number(number)))]));
    return (at) => iteration[at] >= from[execution[at]];
  }

  /** It breaks at a new launch and where nothing is finite. A stroke of no length is a dot, so a lone point shows. */
  line({ y: values, faint }, points, y, redone) {
    const { iteration, execution } = this.data;
    const place = (at) => `${this.x(iteration[at])} ${y(values[at]).toFixed(1)}`;
    const joins = (before, at) => before !== undefined && values[before] !== null && execution[before] === execution[at];
    const finite = [...points.entries()].filter(([, at]) => values[at] !== null);
    const dotted = finite.filter(([n, at]) => points.length <= MAX_DOTS || !(joins(points[n - 1], at) || joins(points[n + 1], at)));
    const look = [redone && "redone", faint && "faint", points.length > 500 && "dense"].filter(Boolean).join(" ");
    const d = finite.map(([n, at]) => `${joins(points[n - 1], at) ? "L" : "M"}${place(at)}`).join("");
    if (d) this.add("path", { class: `curve ${look}`, d });
    if (dotted.length) this.add("path", { class: `dots ${look}`, d: dotted.map(([, at]) => `M${place(at)}h0`).join("") });
  }
}

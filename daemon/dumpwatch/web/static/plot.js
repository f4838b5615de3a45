// A chart over the iterations, with its zoom, its read-out and its CSV. `sketch.js` draws it.

const MAX_READ_OUT = 4;
/** In pixels. A shorter one is a click. */
const LEAST_DRAG = 6;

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
    this.listenForDrags(part("band"));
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
    const [from, to] = [first - padding, last + padding];
    this.perPixel = (to - from) / (this.width - MARGIN.left - MARGIN.right);
    this.span = [from, to];
    this.points = [...data.iteration.keys()].filter((at) => inside(data.iteration[at]));
    // A checkpoint after the last step bears the number of the next.
    this.marks = data.marks.filter(({ iteration }) => from <= iteration && iteration <= to);
    const { shapes, kinds } = new Sketch(this);
    this.plot.replaceChildren(shape("svg", { width: this.width, height: this.plot.clientHeight }, ...shapes));
    this.whole.disabled = !this.range;
    const key = ([symbol, tone, text]) =>
      element("li", {}, shape("svg", { viewBox: "-6 -6 12 12" }, shape("path", { class: `marker ${tone}`, d: `M0 0${symbol}` })), text);
    this.legend.replaceChildren(...[...kinds].map((kind) => key(MARKERS[kind])));
    this.point(this.pointer);
  }

  /** Pixels from the plot's left edge. */
  placeOf = (iteration) => MARGIN.left + (iteration - this.span[0]) / this.perPixel;
  iterationAt = (pixel) => this.span[0] + (pixel - MARGIN.left) * this.perPixel;
  pixelOf = (event) => Math.max(MARGIN.left, Math.min(event.clientX - this.plot.getBoundingClientRect().left, this.width - MARGIN.right));

  listenForDrags(band) {
    let start = null;
    const edges = (event) => [start, this.pixelOf(event)].sort((a, b) => a - b);
    const end = () => ([start, band.hidden] = [null, true]);
    this.plot.addEventListener("pointerdown", (event) => {
      if (event.button || !this.span) return;
      start = this.pixelOf(event);
      this.plot.setPointerCapture(event.pointerId);
    });
    this.plot.addEventListener("pointermove", (event) => {
      if (start === null) return;
      const [left, right] = edges(event);
      band.hidden = right - left < LEAST_DRAG;
      Object.assign(band.style, { left: `${left}px`, width: `${right - left}px` });
    });
    this.plot.addEventListener("pointerup", (event) => {
      if (!band.hidden) this.zoom(edges(event).map(this.iterationAt));
      end();
    });
    this.plot.addEventListener("pointercancel", end);
    this.plot.addEventListener("dblclick", () => this.zoom(null));
  }

  /** The read-out of the point nearest the pointer. It always names that point's own iteration. */
  point(event) {
    this.pointer = event;
    this.readOut.hidden = this.rule.hidden = !event || !this.points.length;
    if (this.readOut.hidden) return;
    const [{ iteration }, x] = [this.data, this.iterationAt(this.pixelOf(event))];
    const nearest = iteration[this.points.reduce((a, b) => (Math.abs(iteration[b] - x) < Math.abs(iteration[a] - x) ? b : a))];
    const points = this.points.filter((at) => iteration[at] === nearest).slice(-MAX_READ_OUT);
    const marks = this.marks.filter((mark) => Math.abs(mark.iteration - x) <= Math.max(0.5, 5 * this.perPixel)).slice(-MAX_READ_OUT);
    this.readOut.replaceChildren(
      ...points.flatMap((at) => this.describe(at)),
      ...marks.map((mark) => element("small", {}, `${plain(mark.text)} at iteration ${whole(mark.iteration)}`)),
    );
    const left = this.placeOf(nearest);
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
    const launch = execution.at(-1) ? `, launch ${execution[at]}` : "";
    return [element("strong", {}, `Iteration ${whole(iteration[at])}${launch}`), ...rows];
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

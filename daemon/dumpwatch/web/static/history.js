// The search among a run's tensors, and the plot of the one that is chosen.

const MAX_LISTED = 100;
const ROLE_ORDER = { loss: 0, weight: 1, activation: 2, gradient: 3, batch: 4 };

class Explorer {
  tensors = [];
  matches = [];
  chosen = null;
  series = null;
  /** Until the reader chooses, the plot follows the incident that the verdict names. */
  following = true;

  constructor(page) {
    this.page = page;
    this.source = page.source;
    byId("search").addEventListener("input", () => this.search());
    byId("search").addEventListener("keydown", (event) => this.onKey(event));
    byId("matches").addEventListener("click", ({ target }) => {
      const item = target.closest("li");
      if (item) this.choose(this.tensors[item.dataset.tensor]);
    });
    byId("plot-rank").addEventListener("change", () => this.choose(this.chosen));
    for (const id of ["statistic", "scale"]) byId(id).addEventListener("change", () => this.draw());
  }

  async refresh() {
    await this.source.ready;
    await this.list();
    const { state } = this.page;
    const ranks = this.source.ranksWithHistory(state.ranks.map(([rank]) => rank));
    const focus = state.incidents.find((each) => each.id === state.focus);
    offer(byId("plot-rank"), ranks.map((rank) => [rank, `${rank}`]), this.following ? focus?.rank : undefined);
    const followed = (focus && this.find(focus)) ?? this.ordered[0] ?? null;
    if (this.following && followed !== this.chosen) {
      this.chosen = followed;
      this.search();
    }
    await this.fetchSeries();
  }

  /** Roles are learnt in the first steps, so the list is fetched again after those too. */
  async list() {
    const { catalog, iterations } = this.page.state;
    const stamp = `${catalog} ${Math.min(iterations, 3)}`;
    if (stamp === this.listed) return;
    this.tensors = catalog ? await this.source.tensors() : [];
    this.listed = stamp;
    for (const tensor of this.tensors) {
      tensor.words = plain(`${tensor.node} ${tensor.op_type} ${tensor.io} ${tensor.label} ${tensor.role ?? ""}`).toLowerCase();
    }
    const order = (tensor) => (tensor.io === "input" && tensor.role !== "weight" ? 9 : (ROLE_ORDER[tensor.role] ?? 8));
    const byName = new Intl.Collator("en", { numeric: true }).compare;
    this.ordered = this.tensors.toSorted((a, b) => order(a) - order(b) || byName(a.node, b.node) || a.slot - b.slot);
    this.chosen &&= this.find(this.chosen);
    this.search(false);
  }

  /** The tensor that agrees with all that `where` gives; an output if there is a choice. */
  find(where) {
    const keys = ["node", "graph", "io", "slot"].filter((key) => key in where);
    const found = this.tensors.filter((tensor) => keys.every((key) => tensor[key] === where[key]));
    return found.find((tensor) => tensor.io === "output") ?? found[0] ?? null;
  }

  /** Every word must occur. The dump spells a graph's `/` and `.` as `_`, so these are all one.
   * With no words, the tensor that is plotted comes first. */
  search(fromTop = true) {
    const alike = (text) => text.replace(/[/.]/g, "_");
    const words = alike(byId("search").value.toLowerCase()).split(/[\s*]+/).filter(Boolean);
    const found = (this.ordered ?? []).filter((tensor) => {
      tensor.key ??= alike(tensor.words);
      return words.every((word) => tensor.key.includes(word));
    });
    if (fromTop) this.pinned = this.chosen?.id;
    const pinned = words.length ? [] : found.filter((tensor) => tensor.id === this.pinned);
    this.matches = [...new Set([...pinned, ...found.slice(0, MAX_LISTED)])].slice(0, MAX_LISTED);
    const items = this.matches.map((tensor) => {
      const name = element("span", { className: "name" }, element("bdi", {}, plain(tensor.node)));
      const properties = { id: `match-${tensor.id}`, role: "option", title: plain(tensor.node) };
      const item = element("li", properties, name, element("small", {}, describe(tensor)));
      item.dataset.tensor = tensor.id;
      return item;
    });
    updateChildren(byId("matches"), element("ul", {}, ...items));
    if (fromTop) byId("matches").scrollTop = 0;
    const [count, total] = [found.length, this.tensors.length].map((number) => number.toLocaleString("en"));
    const cut = found.length > MAX_LISTED ? `; the first ${MAX_LISTED} are listed` : "";
    const more = this.page.state.catalog > this.tensors.length ? ` (of ${this.page.state.catalog.toLocaleString("en")} in all)` : "";
    byId("match-count").textContent = `${words.length ? `${count} of ` : ""}${total} tensors${more}${cut}`;
    this.mark();
  }

  mark() {
    const id = `match-${this.chosen?.id}`;
    for (const item of byId("matches").children) item.ariaSelected = item.id === id;
    if (byId(id)) byId("search").setAttribute("aria-activedescendant", id);
    else byId("search").removeAttribute("aria-activedescendant");
  }

  onKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    if (step === undefined || !this.matches.length) return;
    event.preventDefault();
    const at = this.matches.indexOf(this.chosen);
    const tensor = this.matches[at < 0 ? 0 : Math.max(0, Math.min(at + step, this.matches.length - 1))];
    this.choose(tensor);
    byId(`match-${tensor.id}`).scrollIntoView({ block: "nearest" });
  }

  /** From a name elsewhere on the page. */
  async show(where) {
    this.following = false;
    byId("history").scrollIntoView();
    byId("search").value = "";
    byId("figure").focus({ preventScroll: true });
    await this.refresh();
    const tensor = this.find(where);
    if (!tensor) throw new Error(`${plain(where.node)} was not dumped, so it has no history`);
    if ([...byId("plot-rank").options].some((each) => each.value === `${where.rank}`)) byId("plot-rank").value = where.rank;
    this.chosen = tensor;
    this.search();
    await this.choose(tensor);
  }

  async choose(tensor) {
    [this.chosen, this.following] = [tensor, false];
    this.mark();
    await this.fetchSeries().catch((error) => this.complain(error));
  }

  complain(error) {
    byId("plot-note").textContent = `Cannot plot: ${error.message}.`;
  }

  async fetchSeries() {
    const [tensor, rank] = [this.chosen, byId("plot-rank").value];
    if (!tensor || rank === "") return;
    const stamp = `${tensor.id} ${this.page.state.ranks.find(([each]) => `${each}` === rank)} ${this.page.state.focus}`;
    if (stamp === this.asked) return;
    this.asked = stamp;
    try {
      this.library ??= this.source.loadPlotly();
      const [series] = await Promise.all([this.source.series(tensor.id, rank), this.library]);
      if (stamp !== this.asked) return; // the reader has moved on
      if (series.stale) this.asked = null;
      this.series = { ...series, of: tensor, rank: Number(rank), thinned: series.steps < series.steps_in_all };
      this.draw();
    } catch (error) {
      this.asked = null;
      if (!window.Plotly) this.library = null;
      throw error;
    }
  }

  draw() {
    if (!this.series) return;
    const { series } = this;
    const { of: tensor, rank } = series;
    const { state } = this.page;
    const layout = series.layouts[series.layout.at(-1)];
    byId("plotted").textContent = plain(tensor.node);
    byId("plotted-facts").textContent = describe(tensor) + (layout ? ` \u00b7 ${plain(layout.dtype)} [${layout.shape.join(", ")}]` : "");
    if (state.live) {
      const query = { node: tensor.node, io: tensor.io, slot: tensor.slot, rank, format: "csv" };
      Object.assign(byId("csv"), { href: this.source.url("api/v1/history", query), hidden: false });
    }
    const focus = state.incidents.find((each) => each.id === state.focus);
    const [statistic, scale] = [byId("statistic").value, byId("scale").value];
    const onset = series.execution.includes(focus?.execution) ? focus.iteration : undefined;
    const known = drawPlot(byId("plot"), series, { statistic, scale, onset, identity: `${tensor.id} ${statistic} ${scale}` });
    byId("plot-note").textContent = summary(series, known);
  }
}

function describe(tensor) {
  const slot = tensor.label ? plain(tensor.label) : `${tensor.io} ${tensor.slot}`;
  const graph = tensor.graph ? `graph ${tensor.graph}` : "";
  return [plain(tensor.op_type), slot, graph, tensor.role?.replace("_", " ")].filter(Boolean).join(" \u00b7 ");
}

/** The plot in words. */
function summary(series, drawn) {
  const count = series.iteration.length;
  if (!count) return `History holds no value of this tensor on rank ${series.rank}.`;
  const first = series.iteration.findIndex((_, index) => series.nan[index] || series.inf[index]);
  const known = ["min", "mean", "max"].filter((name) => series[name].at(-1) !== null);
  const alike = known.length && series.min.at(-1) === series.max.at(-1) && series.max.at(-1) !== null;
  const latest = alike ? figure(series.max.at(-1)) : known.map((name) => `${name} ${figure(series[name].at(-1))}`).join(", ");
  return [
    `${count.toLocaleString("en")} value${count > 1 ? "s" : ""}, up to iteration ${series.iteration.at(-1)}.`,
    first >= 0 && `First ${series.nan[first] ? "NaN" : "infinity"} in iteration ${series.iteration[first]}.`,
    latest && `Latest: ${latest}.`,
    first >= 0 && "Lines show the finite elements.",
    !drawn && "This statistic is unknown: the dump does not give it, or no element is finite.",
    series.thinned && `For most tensors this report holds ${series.steps} of ${series.steps_in_all} iterations.`,
  ]
    .filter(Boolean)
    .join(" ");
}

// The search among a run's tensors, and the plot of the one that is chosen.

const MAX_LISTED = 100;
const ROLE_ORDER = { loss: 0, weight: 1, activation: 2, gradient: 3, batch: 4 };
const STATISTICS = { range: ["max", "mean", "min"], abs_mean: ["abs_mean"], sd: ["sd"], l2: ["l2"], zeros: ["zeros"] };
const LABELS = { abs_mean: "mean magnitude", sd: "standard deviation", l2: "L2 norm", zeros: "share of zeros" };

/** The dump spells a graph's `/` and `.` as `_`, so these are all one. */
const alike = (text) => text.toLowerCase().replace(/[/.]/g, "_");

class Explorer extends Section {
  tensors = [];
  ordered = [];
  matches = [];
  chosen = null;
  /** Until the reader chooses, the plot follows the incident that the verdict names. */
  following = true;
  /** The place among the matches to which the keys have moved since the search last changed. */
  cursor = -1;

  constructor(page) {
    super(page, "history");
    this.chart = new Chart(this.root, () => this.redraw());
    this.ranks = new Choice(byId("plot-rank"), () => this.ask());
    byId("search").addEventListener("input", () => this.search());
    byId("search").addEventListener("keydown", (event) => this.onKey(event));
    byId("matches").addEventListener("click", ({ target }) => {
      const item = target.closest("li");
      if (item) this.choose(this.tensors[item.dataset.tensor]);
    });
    byId("statistic").addEventListener("change", () => this.redraw());
  }

  async refresh() {
    await this.list();
    const { incident, state } = this.page;
    const rank = this.ranks.offer(state.ranks.map((each) => [each.rank, each.rank]), this.following ? incident?.rank : this.ranks.value);
    if (this.sought) this.seek();
    else if (this.following) this.pick(this.usual());
    const tensor = this.chosen;
    if (!tensor) return;
    const draw = (series) => {
      this.shown = { series, tensor, rank };
      this.redraw();
    };
    await this.fetch("series", { tensor: tensor.id, rank }, draw);
  }

  /** A log's curves are plotted above already, so it begins with another of its values. */
  usual() {
    const { incident, state } = this.page;
    const origin = incident && this.find({ node: incident.node, graph: incident.graph });
    const others = state.logged ? this.ordered.filter((tensor) => !tensor.aliases.length && !tensor.role) : [];
    const other = others.find((tensor) => tensor === origin) ?? others.find(({ words }) => words.includes("loss")) ?? others[0];
    return other ?? origin ?? this.ordered[0] ?? null;
  }

  /** Roles are learnt in the first steps, so the list is fetched again after those too. */
  async list() {
    const { catalog, iterations } = this.page.state;
    const stamp = `${catalog} ${Math.min(iterations, 3)}`;
    if (stamp === this.listed) return;
    this.tensors = catalog ? await this.page.source.tensors() : [];
    this.listed = stamp;
    for (const tensor of this.tensors) {
      const { node, aliases, op_type, io, label, role } = tensor;
      tensor.names = [node, ...aliases].map((name) => alike(plain(name)));
      tensor.words = [...tensor.names, alike(plain(`${op_type} ${io} ${label} ${role ? `${role}s` : ""}`))].join(" ");
    }
    const order = (tensor) => (tensor.io === "input" && tensor.role !== "weight" ? 9 : (ROLE_ORDER[tensor.role] ?? 8));
    const byName = new Intl.Collator("en", { numeric: true }).compare;
    this.ordered = this.tensors.toSorted((a, b) => order(a) - order(b) || byName(a.node, b.node) || a.slot - b.slot);
    this.chosen &&= this.tensors[this.chosen.id];
    this.search(false);
    if (this.entered) this.step(0);
  }

  /** The tensor that agrees with all that `where` gives; an output if there is a choice. */
  find(where) {
    const keys = ["id", "node", "graph", "io", "slot"].filter((key) => key in where);
    const found = this.tensors.filter((tensor) => keys.every((key) => tensor[key] === where[key]));
    return found.find((tensor) => tensor.io === "output") ?? found[0] ?? null;
  }

  /** Every word must occur. What bears that very name comes first; with no words, the tensor that is plotted does. */
  search(fromTop = true) {
    const words = alike(byId("search").value).split(/[\s*?]+/).filter(Boolean);
    const found = this.ordered.filter((tensor) => words.every((word) => tensor.words.includes(word)));
    if (fromTop) [this.pinned, this.cursor] = [this.chosen?.id, -1];
    const first = found.filter((tensor) => (words.length ? tensor.names.includes(words.join("_")) : tensor.id === this.pinned));
    this.matches = [...new Set([...first, ...found.slice(0, MAX_LISTED)])].slice(0, MAX_LISTED);
    const items = this.matches.map((tensor) => {
      const name = element("span", { className: "name" }, element("bdi", {}, plain(tensor.node)));
      const properties = { id: `match-${tensor.id}`, role: "option", title: plain(tensor.node) };
      const item = element("li", properties, name, element("small", {}, this.describe(tensor)));
      item.dataset.tensor = tensor.id;
      return item;
    });
    updateChildren(byId("matches"), element("ul", {}, ...items));
    if (fromTop) byId("matches").scrollTop = 0;
    const { catalog, logged } = this.page.state;
    const cut = found.length > MAX_LISTED ? `; the first ${MAX_LISTED} are listed` : "";
    const more = catalog > this.tensors.length ? ` (of ${whole(catalog)} in all)` : "";
    const total = counted(this.tensors.length, logged ? "tag" : "tensor");
    byId("match-count").textContent = `${words.length ? `${whole(found.length)} of ` : ""}${total}${more}${cut}`;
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
    if (step === undefined) return;
    event.preventDefault();
    this.step(step);
  }

  step(by) {
    this.entered = !this.listed; // a quick reader's key takes effect once the list has come
    if (!this.matches.length) return;
    this.cursor = Math.max(0, Math.min(this.cursor + by, this.matches.length - 1));
    this.choose(this.matches[this.cursor]);
    byId(`match-${this.chosen.id}`).scrollIntoView({ block: "nearest" });
  }

  /** From a name elsewhere on the page. */
  show(where) {
    [this.sought, this.following, byId("search").value] = [where, false, ""];
    this.ranks.choose(where.rank);
    this.page.place.goTo("history");
    byId("figure").focus({ preventScroll: true });
    this.ask(true);
  }

  seek() {
    const [where, tensor] = [this.sought, this.find(this.sought)];
    this.sought = null;
    this.pick(tensor);
    if (tensor) return;
    [this.shown, this.stamp] = [null, null];
    this.caption(where.node ?? "", "", "It has no history: it was not recorded, or lies past the tensors that the page lists.");
  }

  pick(tensor) {
    if (tensor === this.chosen) return;
    this.chosen = tensor;
    this.search();
  }

  choose(tensor) {
    [this.chosen, this.following] = [tensor, false];
    this.mark();
    this.ask(true);
  }

  describe(tensor) {
    const role = tensor.role?.replace("_", " ");
    if (this.page.state.logged) return (tensor.aliases[0] ?? role ?? "").replace("_", " ");
    const graph = tensor.graph && `graph ${tensor.graph}`;
    return [plain(tensor.op_type), `${tensor.io} ${tensor.slot}`, plain(tensor.label), graph, role].filter(Boolean).join(" \u00b7 ");
  }

  caption(name, facts, note, blank = true) {
    [byId("plotted").textContent, byId("plotted-facts").textContent] = [plain(name), facts];
    this.root.classList.toggle("blank", blank);
    this.say(note);
  }

  redraw() {
    if (!this.shown) return;
    const { series, tensor, rank } = this.shown;
    const { incident, state } = this.page;
    const layout = !state.logged && series?.layouts[series.layout.at(-1)];
    const facts = this.describe(tensor) + (layout ? ` \u00b7 ${plain(layout.dtype)} [${layout.shape.join(", ")}]` : "");
    if (!series) return this.caption(tensor.node, facts, lacking(`history of rank ${rank}`));
    if (!series.iteration.length) return this.caption(tensor.node, facts, `History holds no value of this tensor on rank ${rank}.`);
    const lines = linesOf(series, byId("statistic").value);
    const signs = series.iteration.map((_, at) => (series.nan[at] ? "NaN" : series.inf[at] ? "infinity" : null));
    const marks = series.execution.includes(incident?.execution) ? [markOf(incident)] : [];
    const extent = [Math.min, Math.max].map((edge) => series.iteration.reduce((a, b) => edge(a, b)));
    const starts = Object.fromEntries(series.execution.map((each, at) => [each, series.iteration[at]]).reverse());
    const total = series.totals?.[tensor.id] ?? series.iteration.length;
    const note = [summary(series, total, lines, signs), ...marks.map((mark) => mark.sentence)].join(" ");
    this.caption(tensor.node, facts, note, !lines.length && !signs.some(Boolean));
    this.chart.draw({ ...series, panels: [{ share: 1, lines, signs }], marks, extent, starts });
  }
}

/** A single number has one line, and so has a tensor of which the source gives only the norm. */
function linesOf(series, statistic) {
  const known = (name) => series[name].some((y) => y !== null);
  const line = (name) => ({ name: LABELS[name] ?? name, y: series[name], faint: /min|max/.test(name) && known("mean") });
  const names = STATISTICS[statistic].filter(known);
  if (statistic !== "range") return names.map(line);
  if (known("max") && series.max.every((y, at) => y === series.min[at])) return [{ name: "value", y: series.max }];
  return (names.length ? names : ["l2"].filter(known)).map(line);
}

function markOf({ id, severity, iteration, last_good_iteration: good }) {
  const sentence = `Incident #${id} began in iteration ${iteration}${good === null ? "" : `; the last good one is ${good}`}.`;
  return { iteration, kind: severity, text: `#${id} began`, label: `#${id}`, sentence };
}

/** The plot in words. */
function summary(series, total, lines, signs) {
  const first = signs.findIndex(Boolean);
  const latest = lines.filter(({ y }) => y.at(-1) !== null).map(({ name, y }) => `${name === "value" ? "" : `${name} `}${figure(y.at(-1))}`);
  if (signs.at(-1)) latest.push(signs.at(-1));
  return [
    `${counted(total, "value")}, up to iteration ${series.iteration.at(-1)}.`,
    total > series.iteration.length && "The highest and lowest of each stretch are drawn.",
    first >= 0 && `First ${signs[first]} in iteration ${series.iteration[first]}.`,
    latest.length && `Latest: ${latest.join(", ")}.`,
    first >= 0 && lines.length && "Lines show the finite elements.",
    !lines.length && "This statistic is unknown: the source does not give it, or no element is finite.",
    series.steps < series.steps_in_all && `For most tensors this report holds ${series.steps} of ${series.steps_in_all} iterations.`,
  ]
    .filter(Boolean)
    .join(" ");
}

// The map of operators and the weights: names by iteration. Many names share a row, which opens at a click.

const MAX_ROWS = 64;
const GROUPS = 32;

/** The edges of the rows among which lines are shared out. The origin always has a row of its own. */
function edgesOf(start, end, origin) {
  const count = end - start <= MAX_ROWS ? end - start : GROUPS;
  const edges = Array.from({ length: count + 1 }, (_, row) => start + Math.floor(((end - start) * row) / count));
  if (origin !== null && start <= origin && origin < end) edges.push(origin, origin + 1);
  return [...new Set(edges)].sort((a, b) => a - b);
}

/** Draws what `web/grids.py` describes. */
class Grids extends Section {
  /** The keys of the groups that the reader has opened. */
  opened = new Set();

  constructor(page, id) {
    super(page, id);
    this.choice = new Choice(byId(`${id}-choice`), () => this.onChoice());
    this.body = byId(`${id}-body`);
    this.body.addEventListener("click", ({ target }) => {
      const key = target.closest("[data-group]")?.dataset.group;
      if (!key) return;
      if (!this.opened.delete(key)) this.opened.add(key);
      this.draw();
    });
  }

  onChoice() {
    this.ask();
  }

  /** `where` is what a click on a name adds to its tensor. */
  async show(query, where, what) {
    await this.fetch(this.root.id, query, (answer) => {
      Object.assign(this, { grids: answer?.grids ?? [], where });
      this.draw();
      this.say(answer?.note ?? lacking(what));
    });
  }

  draw() {
    const shown = new Set();
    const tables = this.grids.map((grid) => {
      const rows = this.rows(grid, 0, grid.lines.length, shown, false);
      return element("table", { className: "map" }, element("caption", {}, grid.title), this.head(grid), element("tbody", {}, ...rows));
    });
    const key = (className, text) => element("li", {}, element("i", { className }), text);
    const keys = (this.grids[0]?.states ?? []).filter((_, state) => shown.has(state)).map((state) => key(...state));
    if (this.grids.some(({ origin }) => origin !== null)) keys.push(key("ring", "origin"));
    if (shown.has("group")) keys.push(element("li", {}, "+n: a group, which shows its worst, paler if that is under half of it"));
    const parts = [element("div", { className: "grids" }, ...tables), element("ul", { className: "legend" }, ...keys)];
    updateChildren(this.body, element("div", {}, ...parts));
  }

  head({ noun, spans, onset, lines }) {
    const digits = `${Math.max(...spans.map(([first]) => first))}`.length;
    const every = 1 + Math.floor((spans.length * (digits + 1)) / (56 / this.grids.length ** 0.7));
    const columns = spans.map(([first], column) => {
      const offset = column - (onset ?? 0);
      const className = [column === onset && "onset", offset % (3 * every) && "minor"].filter(Boolean).join(" ");
      return element("th", { scope: "col", abbr: first, className }, offset % every ? "" : element("span", {}, first));
    });
    const corner = element("th", { scope: "col", className: "operator" }, counted(lines.length, noun));
    return element("thead", {}, element("tr", {}, corner, ...columns));
  }

  rows(grid, start, end, shown, inner) {
    const edges = edgesOf(start, end, grid.origin);
    return edges.slice(1).flatMap((to, number) => {
      const from = edges[number];
      const key = to - from > 1 ? `${from}-${to}` : null;
      if (key) shown.add("group");
      const row = this.row(grid, grid.lines.slice(from, to), key, shown);
      row.className = [from === grid.origin && "origin", inner && "inner"].filter(Boolean).join(" ");
      return this.opened.has(key) ? [row, ...this.rows(grid, from, to, shown, true)] : [row];
    });
  }

  /** Each cell shows the worst state among the lines, and leads to a tensor that is in it. */
  row({ spans, onset, states, usual }, lines, key, shown) {
    const stateOf = (line, column) => line.cells.charCodeAt(column) - 97;
    const plot = (tensor) => JSON.stringify({ id: tensor, ...this.where });
    const cells = spans.map(([first, last], column) => {
      const line = lines.reduce((a, b) => (stateOf(b, column) > stateOf(a, column) ? b : a));
      const state = stateOf(line, column);
      const alike = lines.filter((each) => stateOf(each, column) === state).length;
      const [name, meaning] = states[state];
      const value = (line.values?.[column] ?? null) === null ? "" : `${figure(line.values[column])}, `;
      const whose = key ? ` (${alike} of ${lines.length}, such as ${plain(line.name)})` : "";
      const cell = element("td", {
        className: [name, state > usual && 2 * alike < lines.length && "few", column === onset && "onset"].filter(Boolean).join(" "),
        title: `${first === last ? `Iteration ${first}` : `Iterations ${first} to ${last}`}: ${value}${meaning}${whose}`,
      });
      cell.dataset.plot = plot(line.others?.[column] ?? line.tensor);
      shown.add(state);
      return cell;
    });
    const trouble = (line) => spans.reduce((sum, _, column) => sum + Math.max(0, stateOf(line, column) - usual) ** 2, 0);
    const [chief] = lines.map((line) => [line, trouble(line)]).reduce((a, b) => (b[1] > a[1] ? b : a));
    const name = element("button", { type: "button", className: "name", title: `Plot ${plain(chief.name)}` }, element("bdi", {}, plain(chief.name)));
    name.dataset.plot = plot(chief.tensor);
    const header = element("th", { scope: "row" }, element("div", {}, name, key ? this.opener(key, lines.length) : ""));
    return element("tr", {}, header, ...cells);
  }

  opener(key, count) {
    const open = this.opened.has(key);
    const properties = { type: "button", className: "opener", ariaExpanded: open, title: `${open ? "Close" : "Open"} this group of ${count}` };
    const button = element("button", properties, `${open ? "\u2212" : "+"}${whole(count - 1)}`);
    button.dataset.group = key;
    return button;
  }
}

class Weights extends Grids {
  async refresh() {
    const { ranks, incidents, focus } = this.page.state;
    const rank = this.choice.offer(ranks.map((each) => [each.rank, each.rank]), incidents.find((each) => each.id === focus)?.rank);
    await this.show({ rank }, { rank: Number(rank) }, `weights of rank ${rank}`);
  }
}

class OperatorMap extends Grids {
  onChoice() {
    const incident = this.page.state.incidents.find((each) => this.choice.value === `incident=${each.id}`);
    if (incident) this.page.turnTo(incident.id);
    this.ask();
  }

  async refresh() {
    const { incidents, ranks } = this.page.state;
    const choices = [
      ...incidents.map(({ id, rank }) => [`incident=${id}`, `around incident #${id}, on rank ${rank}`, { incident: id, rank }]),
      ...ranks.map(({ rank }) => [`rank=${rank}`, `the latest, on rank ${rank}`, { rank }]),
    ];
    const chosen = this.choice.offer(choices, this.page.incident ? `incident=${this.page.incident.id}` : `rank=${ranks[0]?.rank}`);
    const [, words, where] = choices.find(([value]) => value === chosen);
    await this.show(chosen, where, `map of ${words.replace("around ", "")}`);
  }
}

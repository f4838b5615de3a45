// Keeps the page up to date, and passes the reader's clicks from one section to another.

const POLL_MILLISECONDS = 1000;
/** After so long without an answer, the page no longer calls itself live. */
const PATIENCE_MILLISECONDS = 2500;

const readState = (root) => JSON.parse(root.querySelector("#top").dataset.state);

class Page {
  sections = [];
  seenAt = new Date();
  place = new Place();

  constructor(state, source) {
    Object.assign(this, { state, source });
    if (state.run === null) return;
    Object.assign(this, { curves: new Curves(this), map: new OperatorMap(this, "map"), explorer: new Explorer(this) });
    this.sections = [this.curves, new Weights(this, "weights"), this.map, this.explorer];
    document.addEventListener("click", ({ target }) => this.onClick(target));
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      byId("history").scrollIntoView();
      byId("search").select();
      byId("search").focus();
    });
  }

  /** The one that the map and the plot of a tensor are about: the reader's choice, or else the verdict's. */
  get incident() {
    const withId = (id) => this.state.incidents.find((each) => each.id === id);
    return withId(this.chosenIncident) ?? withId(this.state.focus);
  }

  turnTo(id) {
    this.chosenIncident = id;
    this.map.choice.choose(`incident=${id}`);
    for (const each of this.sections) each.ask();
  }

  onClick(target) {
    const { plot, around } = target.closest("[data-plot], [data-around]")?.dataset ?? {};
    const where = JSON.parse(plot ?? around ?? "{}");
    if (where.incident) this.turnTo(where.incident);
    if (plot) this.explorer.show(where);
    if (around) this.curves.showAround(where);
  }

  async poll() {
    const began = performance.now();
    if (!document.hidden || began - (this.polledAt ?? 0) > 15 * POLL_MILLISECONDS) {
      this.polledAt = began;
      const patience = setTimeout(() => this.connected(new Error("dumpwatch does not answer")), PATIENCE_MILLISECONDS);
      const error = await this.refresh().catch((error) => error);
      clearTimeout(patience);
      this.connected(error);
    }
    // A daemon that is slow to answer is asked less often.
    setTimeout(() => this.poll(), Math.min(POLL_MILLISECONDS + 3 * (performance.now() - began), 3 * POLL_MILLISECONDS));
  }

  async refresh() {
    const { path, run, token } = this.state;
    const wanted = path === "runs" ? null : (new URLSearchParams(location.search).get("run") || run);
    const parts = parsed(await (await this.source.get(`view/${path}`, {}, wanted)).text());
    const state = readState(parts);
    // Another run has taken this one's place, or another daemon has, and nothing that was fetched holds for it.
    if (state.run !== run || (token && state.token && state.token !== token)) return location.reload();
    this.state = { ...state, token: state.token ?? token };
    document.title = state.title;
    for (const part of [...parts.children]) update(byId(part.id), part);
    for (const each of this.sections) {
      each.root.hidden = !state.sections.includes(each.root.id);
      each.ask();
    }
  }

  connected(error) {
    if (!error) this.seenAt = new Date();
    const text = error ? `Not live: ${plain(error.message)}. This is how things stood at ${this.seenAt.toLocaleTimeString()}.` : "";
    if (byId("lost").textContent === text) return;
    Object.assign(byId("lost"), { hidden: !error, textContent: text });
    Object.assign(byId("connection"), { className: `connection ${error ? "off" : "on"}`, textContent: error ? "Not live" : "Live" });
    document.body.classList.toggle("stale", Boolean(error));
    if (error) document.title = "Not live \u00b7 dumpwatch";
  }
}

/** The system's choice holds until the button is pressed. */
function setUpTheme() {
  const root = document.documentElement.dataset;
  const dark = matchMedia("(prefers-color-scheme: dark)");
  root.theme = stored(() => localStorage.getItem("dumpwatch-theme")) ?? "";
  byId("theme").addEventListener("click", () => {
    root.theme = (root.theme ? root.theme === "dark" : dark.matches) ? "light" : "dark";
    stored(() => localStorage.setItem("dumpwatch-theme", root.theme));
  });
}

{
  setUpTheme();
  const state = readState(document);
  const page = new Page(state, state.live ? new Daemon(state.run) : new Report());
  if (state.live) {
    Object.assign(byId("connection"), { className: "connection on", textContent: "Live" }); // not without this script
    setTimeout(() => page.poll(), POLL_MILLISECONDS);
  }
}

// Keeps the page up to date. Parts that cost the daemon a database read are refreshed only while they can be seen.

const POLL_MILLISECONDS = 1000;
const PRELOAD_MILLISECONDS = 2000;

const readState = (root) => JSON.parse(root.querySelector("#top").dataset.state);

/** Runs `work` when asked and in view, one call at a time; and once in any case, for printing and searching. */
class Lazy {
  constructor(section, work, complain) {
    Object.assign(this, { work, complain });
    const notice = (entries) => {
      this.visible = entries.at(-1).isIntersecting;
      this.ask();
    };
    new IntersectionObserver(notice, { rootMargin: "300px" }).observe(section);
    setTimeout(() => this.ran || this.ask(true), PRELOAD_MILLISECONDS);
  }

  async ask(unseen = false) {
    this.wanted = true;
    if (this.busy || !(this.visible || unseen)) return;
    this.busy = this.ran = true;
    while (this.wanted) {
      this.wanted = false;
      await this.work().catch(this.complain);
    }
    this.busy = false;
  }
}

/** A piece of HTML that is fetched again whenever its stamp changes. */
class Part {
  constructor(source, name) {
    Object.assign(this, { source, name, body: byId(`${name}-body`) });
  }

  async show(stamp, parameters) {
    if (stamp === this.stamp) return;
    await this.source.ready;
    const { html, stale } = await this.source.part(this.name, parameters);
    updateChildren(this.body, parsed(html));
    this.stamp = stale ? null : stamp;
  }

  say(text) {
    this.stamp = null;
    this.body.replaceChildren(element("p", { className: "empty" }, text));
  }

  /** What was shown stays, under the banner that says how old it is. */
  complain = (error) => this.stamp || this.say(`Cannot be shown: ${error.message}.`);
}

class Page {
  constructor(state, source) {
    Object.assign(this, { state, source, lazy: [], seenAt: new Date() });
    if (state.run === null) return;
    const [map, hits] = [new Part(source, "map"), new Part(source, "hits")];
    const explorer = (this.explorer = new Explorer(this));
    const complain = (error) => explorer.complain(error);
    this.lazy = [
      new Lazy(byId("map"), () => this.showMap(map), map.complain),
      new Lazy(byId("history"), () => explorer.refresh(), complain),
      new Lazy(byId("watchpoints"), async () => this.state.hits && hits.show(`${this.state.hits}`), hits.complain),
    ];
    byId("map-choice").addEventListener("change", () => {
      this.mapChosen = true;
      this.lazy[0].ask();
    });
    document.addEventListener("click", ({ target }) => {
      const name = target.closest("[data-plot]") ?? target.closest(".map tr")?.querySelector("[data-plot]");
      if (name) explorer.show(JSON.parse(name.dataset.plot)).catch(complain);
    });
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input") || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      byId("history").scrollIntoView();
      byId("search").select();
      byId("search").focus();
    });
  }

  async showMap(part) {
    await this.source.ready;
    const { incidents, ranks, focus } = this.state;
    const select = byId("map-choice");
    const choices = [
      ...incidents.map((each) => [`incident=${each.id}`, `around incident #${each.id}, on rank ${each.rank}`, each.rank]),
      ...ranks.map(([rank]) => [`rank=${rank}`, `the latest, on rank ${rank}`, rank]),
    ].filter(([value]) => this.source.offersMap(value));
    const usual = focus === null ? choices.find(([value]) => value.startsWith("rank"))?.[0] : `incident=${focus}`;
    offer(select, choices, this.mapChosen ? select.value : usual);
    if (!ranks.length || !choices.length) return part.say("There is no iteration to show.");
    const rank = choices.find(([value]) => value === select.value)[2];
    const incident = incidents.find((each) => select.value === `incident=${each.id}`);
    await part.show(JSON.stringify([select.value, incident, ranks.find(([each]) => each === rank)]), select.value);
  }

  async poll() {
    const began = performance.now();
    if (!document.hidden || began - (this.polledAt ?? 0) > 15 * POLL_MILLISECONDS) {
      this.polledAt = began;
      await this.refresh().then(() => this.connected(null), (error) => this.connected(error));
    }
    // A daemon that is slow to answer is asked less often.
    setTimeout(() => this.poll(), Math.min(POLL_MILLISECONDS + 3 * (performance.now() - began), 5 * POLL_MILLISECONDS));
  }

  async refresh() {
    const parts = parsed((await this.source.part("changing")).html);
    const state = readState(parts);
    if (state.run !== this.state.run) return location.reload(); // the first run has appeared
    this.state = state;
    document.title = state.title;
    for (const part of [...parts.children]) update(byId(part.id), part);
    for (const each of this.lazy) each.ask();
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
function setUpTheme(onChange) {
  const root = document.documentElement.dataset;
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const stored = (action) => {
    try {
      return action(localStorage);
    } catch {
      return null; // browsers may deny storage, as to a file
    }
  };
  root.theme = stored((storage) => storage.getItem("dumpwatch-theme")) ?? "";
  dark.addEventListener("change", onChange);
  byId("theme").addEventListener("click", () => {
    root.theme = (root.theme ? root.theme === "dark" : dark.matches) ? "light" : "dark";
    stored((storage) => storage.setItem("dumpwatch-theme", root.theme));
    onChange();
  });
}

{
  let page = null;
  setUpTheme(() => page?.explorer?.draw());
  const state = readState(document);
  page = new Page(state, state.live ? new Daemon(state.run) : new Report());
  if (state.live) setTimeout(() => page.poll(), POLL_MILLISECONDS);
}

// What the sections that a script draws have in common. They cost the daemon a read, so only those in view are renewed.

const PRELOAD_MILLISECONDS = 2000;

/** A subclass has `refresh`, which runs when asked and in view, one call at a time; and once in any case, for printing. */
class Section {
  constructor(page, id) {
    Object.assign(this, { page, root: byId(id), note: byId(`${id}-note`) });
    this.say("Loading\u2026");
    const notice = (entries) => {
      this.visible = entries.at(-1).isIntersecting;
      this.ask();
    };
    new IntersectionObserver(notice, { rootMargin: "300px" }).observe(this.root);
    setTimeout(() => this.ran || this.ask(true), PRELOAD_MILLISECONDS);
  }

  async ask(unseen = false) {
    this.wanted = true;
    if (this.busy || this.root.hidden || !(this.visible || unseen)) return;
    this.busy = this.ran = true;
    while (this.wanted) {
      this.wanted = false;
      await this.refresh().catch((error) => this.say(`Cannot be brought up to date: ${plain(error.message)}.`));
    }
    this.busy = false;
  }

  /** Has `draw` show a part, unless neither the query nor the run has changed since it last did. */
  async fetch(name, query, draw) {
    const { version, incidents } = this.page.state;
    const stamp = JSON.stringify([query, version, incidents, this.page.incident?.id]);
    if (stamp === this.stamp) return;
    this.stamp = null;
    const { answer, stale } = await this.page.source.part(name, query);
    draw(answer);
    this.stamp = stale ? null : stamp;
  }

  say(text) {
    updateChildren(this.note, element("p", {}, ...prose(text)));
  }
}

/** A select that shows what is usual until the reader chooses. */
class Choice {
  constructor(select, onChange) {
    this.select = select;
    select.addEventListener("change", () => {
      this.choose(select.value);
      onChange();
    });
  }

  get value() {
    return this.select.value;
  }

  choose(value) {
    this.chosen = value;
  }

  /** `options` are pairs of value and text. Returns the value that is selected. */
  offer(options, usual) {
    const listed = JSON.stringify(options);
    if (listed !== this.listed) this.select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    this.listed = listed;
    const values = options.map(([value]) => `${value}`);
    const value = [`${this.chosen}`, `${usual}`].find((each) => values.includes(each)) ?? values[0];
    if (this.value !== value) this.select.value = value;
    this.select.closest("label").hidden = options.length < 2;
    return value;
  }
}

// Where the data comes from: the daemon, or the report's own file. Both answer the same questions.

const SCRIPT = document.currentScript;

function loadScript(properties) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error("the plotting library could not be loaded"));
    document.head.append(element("script", { ...properties, onload, onerror }));
    if (!properties.src) onload();
  });
}

class Daemon {
  constructor(run) {
    this.run = run;
  }

  url(path, parameters = {}) {
    const query = new URLSearchParams(parameters);
    if (this.run !== null) query.set("run", this.run);
    return `${path}?${query}`;
  }

  async get(path, parameters) {
    // A page opened as user:password@host may not fetch from such an address.
    const address = new URL(this.url(path, parameters), location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(10000) }).catch(() => {
      throw new Error("dumpwatch does not answer");
    });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => ({}));
    throw new Error(refusal.error ?? `dumpwatch answers with status ${response.status}`);
  }

  async part(name, parameters) {
    const response = await this.get(`view/${name}`, parameters);
    return { html: await response.text(), stale: response.headers.has("x-stale") };
  }

  async tensors() {
    let all = [];
    for (let start = 0; start !== null && start < 100000; ) {
      const page = await (await this.get("api/v1/tensors", { start, limit: 25000 })).json();
      [all, start] = [all.concat(page.tensors), page.next];
    }
    return all;
  }

  async series(tensor, rank) {
    const response = await this.get("view/series", { tensor, rank });
    return { ...(await response.json()), stale: response.headers.has("x-stale") };
  }

  offersMap = () => true;
  ranksWithHistory = (ranks) => ranks;
  loadPlotly = () => loadScript({ src: SCRIPT.dataset.plotly });
}

class Report {
  /** To be awaited before any question. */
  ready = Report.unpack("data").then((text) => (this.data = JSON.parse(text)));

  static unpack(name) {
    const text = atob(byId(`packed-${name}`).textContent);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  }

  part = async (name, choice) => ({ html: name === "map" ? this.data.maps[choice] : this.data[name] });
  tensors = async () => this.data.tensors;

  async series(tensor, rank) {
    const all = this.data.series[rank];
    const [start, end] = [all.tensor.indexOf(tensor), all.tensor.lastIndexOf(tensor) + 1];
    const cut = (value) => (Array.isArray(value) ? value.slice(Math.max(start, 0), end) : value);
    return Object.fromEntries(Object.entries(all).map(([name, value]) => [name, cut(value)]));
  }

  offersMap = (choice) => choice in this.data.maps;
  ranksWithHistory = (ranks) => ranks.filter((rank) => rank in this.data.series);
  loadPlotly = async () => loadScript({ textContent: await Report.unpack("plotly") });
}

// Where the data comes from: the daemon, or the report's own file. Both answer the same questions.

const lacking = (what) => `This report holds no ${what}, to stay small. \`dumpwatch run\` on the same folder shows all.`;

class Daemon {
  constructor(run) {
    this.run = run;
  }

  async get(path, parameters = {}, run = this.run) {
    const query = new URLSearchParams(parameters);
    if (run !== null) query.set("run", run);
    // A page opened as user:password@host may not fetch from such an address.
    const address = new URL(`${path}?${query}`, location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(30000) }).catch(() => {
      throw new Error("dumpwatch does not answer");
    });
    if (response.ok) return response;
    const refusal = await response.json().catch(() => ({}));
    throw new Error(refusal.error ?? `dumpwatch answers with status ${response.status}`);
  }

  /** What is `stale` must be asked for again. */
  async part(name, parameters) {
    const response = await this.get(`view/${name}`, parameters);
    return { answer: await response.json(), stale: response.headers.has("x-stale") };
  }

  async tensors() {
    let all = [];
    for (let start = 0; start !== null && start < 100000; ) {
      const page = await (await this.get("api/v1/tensors", { start, limit: 25000 })).json();
      [all, start] = [all.concat(page.tensors), page.next];
    }
    return all;
  }
}

class Report {
  data = Report.unpack("data").then(JSON.parse);

  static unpack(name) {
    const text = atob(byId(`packed-${name}`).textContent);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  }

  /** The answer is undefined if the report does not hold it. Curves come whole, whatever range is asked for. */
  async part(name, parameters) {
    const data = await this.data;
    if (name === "series") return { answer: Report.oneOf(data.series[parameters.rank], parameters.tensor) };
    const query = new URLSearchParams(name === "curves" ? { rank: parameters.rank } : parameters);
    return { answer: data.parts[`${name}?${query}`] };
  }

  static oneOf(all, tensor) {
    if (!all) return undefined;
    const [start, end] = [all.tensor.indexOf(tensor), all.tensor.lastIndexOf(tensor) + 1];
    const cut = (value) => (Array.isArray(value) ? value.slice(Math.max(start, 0), end) : value);
    return Object.fromEntries(Object.entries(all).map(([name, value]) => [name, cut(value)]));
  }

  tensors = async () => (await this.data).tensors;
}

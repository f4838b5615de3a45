// The loss, gradient norm, rate and loss scale of a whole run. A zoom asks for the points of that range.

/** By curve: its name, and its share of the height. */
const CURVES = { loss: ["loss", 3], gradient_norm: ["gradient norm", 2], rate: ["learning rate", 1], scale: ["loss scale", 1] };
const LATEST_ITERATIONS = 500;
const AROUND_INCIDENT = 50;

class Curves extends Section {
  /** Whether the range moves on with the run. */
  following = false;

  constructor(page) {
    super(page, "curves");
    this.chart = new Chart(this.root, () => {
      this.following = false;
      this.ask();
    });
    byId("curves-latest").addEventListener("click", () => {
      this.following = true;
      this.ask();
    });
    this.ranks = new Choice(byId("curves-rank"), () => this.ask());
  }

  /** From an incident's own button. */
  showAround({ iteration, rank }) {
    if (this.page.state.ranks.some((each) => each.rank === rank && each.loss)) this.ranks.choose(rank);
    this.chart.zoom([iteration - AROUND_INCIDENT, iteration + AROUND_INCIDENT]);
    this.page.place.goTo("curves");
  }

  async refresh() {
    const { ranks } = this.page.state;
    // Of a pipeline's stages, only the last has the loss.
    const withLoss = ranks.filter((each) => each.loss);
    const usual = withLoss.find((each) => each.rank === this.page.incident?.rank) ?? withLoss[0];
    const rank = this.ranks.offer(ranks.map((each) => [each.rank, each.rank]), usual?.rank);
    const last = ranks.find((each) => `${each.rank}` === rank)?.iteration ?? 0;
    if (this.following) this.chart.range = [Math.max(0, last - LATEST_ITERATIONS), last];
    const { range } = this.chart;
    const query = { rank, ...(range && { first: range[0], last: range[1] }) };
    await this.fetch("curves", query, (curves) => this.draw(curves, rank));
  }

  draw(curves, rank) {
    const panels = Object.entries(curves?.values ?? {}).map(([curve, values]) => {
      const [name, share] = CURVES[curve];
      const y = values.map((value) => (typeof value === "number" ? value : null));
      return { title: name, share, lines: [{ name, y }], signs: values.map((value) => (typeof value === "string" ? value : null)) };
    });
    this.root.classList.toggle("blank", !panels.length);
    if (!curves) return this.say(lacking(`curves of rank ${rank}`));
    if (!panels.length) return this.say("No step so far shows a loss or a gradient. `dumpwatch capture DIR -- COMMAND` records both.");
    this.chart.draw({ ...curves, panels });
    const { live } = this.page.state;
    const thinned = curves.iteration.length < curves.steps;
    const extremes = "the highest and lowest of each stretch";
    this.say(
      !thinned ? `${counted(live ? curves.steps : this.chart.points.length, "step")}.`
      : live ? `${counted(curves.steps, "step")}, drawn by ${extremes}. Zoom in for every step.`
      : `Of ${counted(curves.steps, "step")}, this report holds ${extremes}, and all that lie near an incident.`,
    );
  }
}

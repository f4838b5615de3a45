// The page of `dumpwatch compare`. plotly reads markup in its labels, so no user's text is ever given to it.

const MAX_LISTED = 300;
const LINE = ["node", "otherNode", "slot", "phase", "layout", "otherLayout", "difference", "tolerance", "state", "decides"];
const UNBOUNDED = 1e300;

const shareOf = (value) => (value === null ? "" : value > UNBOUNDED ? "∞" : value && value.toExponential(1));

function colour(name) {
  const probe = document.body.appendChild(element("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

function draw(id, traces, xaxis, yaxis, mark) {
  const [quiet, line, critical] = ["quiet", "line", "critical"].map(colour);
  const grid = { gridcolor: line, zerolinecolor: line, linecolor: line, automargin: true, exponentformat: "e" };
  const rule = { type: "line", x0: mark, x1: mark, yref: "paper", y0: 0, y1: 1, line: { color: critical, width: 1, dash: "dash" } };
  const layout = {
    margin: { l: 50, r: 10, t: 28, b: 36 },
    font: { family: getComputedStyle(byId(id)).fontFamily, size: 11, color: quiet },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { ...grid, showgrid: false, zeroline: false, tickformat: "d", ...xaxis },
    yaxis: { ...grid, ...yaxis },
    shapes: mark === null ? [] : [rule],
  };
  return Plotly.newPlot(id, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

function drawLosses([base, other], first) {
  const all = [...base.x, ...other.x];
  const xaxis = { title: { text: "iteration of BASE", standoff: 4 }, dtick: all.every((x) => Math.abs(x - all[0]) < 10) ? 1 : null };
  const mode = all.length <= 120 ? "lines+markers" : "lines";
  const curves = [
    { ...base, name: "BASE", mode, line: { color: colour("accent"), width: 2.5 }, marker: { size: 7 } },
    { ...other, name: "OTHER", mode, line: { color: colour("warning"), width: 1.2 }, marker: { size: 4 } },
  ];
  draw("losses", curves, xaxis, {}, first);
  const theirs = new Map(other.x.map((x, at) => [x, other.y[at]]));
  const y = base.y.map((ours, at) => {
    const value = theirs.get(base.x[at]) ?? null;
    return ours === null || value === null ? null : Math.abs(ours - value) / (Math.max(Math.abs(ours), Math.abs(value)) || 1);
  });
  const distance = { x: base.x, y, mode, name: "", connectgaps: true, line: { color: colour("text"), width: 1.2 } };
  draw("distance", [distance], xaxis, y.some(Boolean) && !y.includes(0) ? { type: "log" } : { rangemode: "tozero" }, first);
}

/** A log scale has no zero, so results that are equal lie on a row of their own at the bottom. */
async function drawOperators(lines, find) {
  const shown = lines.filter((each) => each.difference !== null && (each.slot.startsWith("output") || each.decides || each.state === "origin"));
  const sizes = shown.flatMap((each) => [each.difference, each.tolerance]).filter((size) => size > 0 && size < UNBOUNDED);
  const bottom = Math.floor(Math.log10(Math.max(sizes.reduce((a, b) => Math.min(a, b), 1e-2), 1e-17))) - 1;
  const place = (size) => Math.min(Math.max(Math.log10(size), bottom), 1);
  const dots = (name, tone, size, isChosen) => {
    const x = [...shown.keys()].filter((at) => isChosen(shown[at]));
    const text = x.map((at) => `${shareOf(shown[at].difference)}`);
    const marker = { color: colour(tone), size: x.map((at) => (shown[at].decides ? size + 2 : size)), line: { width: 0 } };
    return { name, x, y: x.map((at) => place(shown[at].difference)), text, mode: "markers", marker, hovertemplate: "%{text}" };
  };
  const limit = {
    name: "what rounding explains",
    y: shown.map((each) => (each.tolerance ? place(each.tolerance) : null)),
    mode: "lines",
    connectgaps: true,
    hoverinfo: "skip",
    line: { color: colour("quiet"), width: 1, shape: "hvh" },
  };
  const traces = [
    limit,
    dots("agrees", "healthy", 4, (each) => each.state === "agrees"),
    dots("differs", "warning", 4, (each) => each.state === "differs" || each.state === "reordered"),
    dots("origin", "critical", 11, (each) => each.state === "origin"),
  ];
  const powers = Array.from({ length: 1 - bottom }, (_, at) => -at).filter((power) => power === bottom || (power % 2 === 0 && power > bottom + 1) || bottom > -7);
  const yaxis = { tickvals: powers, ticktext: powers.map((power) => (power === bottom ? "equal" : power ? `1e${power}` : "1")), zeroline: false };
  const origin = shown.findIndex((each) => each.state === "origin");
  const xaxis = { title: { text: "results, in the order of BASE", standoff: 4 } };
  const plot = await draw("operators", traces.filter((each) => each.y.length), xaxis, yaxis, origin < 0 ? null : origin);
  plot.on("plotly_hover", ({ points }) => (byId("pointed").textContent = plain(shown[points[0].x].node)));
  plot.on("plotly_click", ({ points }) => find(shown[points[0].x].node));
}

function rowOf(line) {
  const cell = (text, className = "") => element("td", { className }, plain(`${text}`));
  const layouts = [...new Set([line.layout, line.otherLayout])].filter(Boolean).join(" / ");
  const tone = { origin: "critical", differs: "warning", reordered: "warning", agrees: "healthy" }[line.state] ?? "unchecked";
  return element(
    "tr",
    {},
    cell(line.node, "node"),
    line.otherNode === line.node ? cell("the same name", "quiet") : cell(line.otherNode, "node"),
    cell(line.slot),
    cell(line.phase),
    cell(layouts),
    cell(shareOf(line.difference), "n"),
    cell(shareOf(line.tolerance), "n"),
    element("td", {}, element("span", { className: `badge ${tone}` }, line.state)),
  );
}

function list(lines) {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const states = byId("state").value;
  const found = lines.filter((each) => (!states || states.includes(each.state)) && words.every((word) => each.text.includes(word)));
  byId("lines").replaceChildren(...found.slice(0, MAX_LISTED).map(rowOf));
  const count = `${found.length.toLocaleString("en")} of ${lines.length.toLocaleString("en")} tensors`;
  byId("listed").textContent = found.length > MAX_LISTED ? `${count}; the first ${MAX_LISTED} are listed.` : `${count}.`;
}

async function showComparison() {
  const report = new Report();
  const data = await report.data;
  const lines = data.lines.map((values) => ({
    ...Object.fromEntries(LINE.map((name, at) => [name, values[at]])),
    text: values.slice(0, 6).join(" ").toLowerCase(),
  }));
  const find = (text) => {
    [byId("search").value, byId("state").value] = [text, ""];
    list(lines);
  };
  if (lines.length) {
    if (lines.some((each) => each.state === "origin")) byId("state").selectedIndex = 1;
    for (const id of ["search", "state"]) byId(id).addEventListener("input", () => list(lines));
    list(lines);
  }
  document.head.append(element("script", { textContent: await Report.unpack("plotly") }));
  if (byId("losses")) drawLosses(data.curves, data.first);
  if (lines.length) await drawOperators(lines, find);
}

showComparison();

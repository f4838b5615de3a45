// One tensor's history. plotly reads markup in its labels, so no user's text is ever given to it.

const STATISTICS = {
  range: ["max", "mean", "min"],
  abs_mean: ["abs_mean"],
  sd: ["sd"],
  l2: ["l2"],
  zeros: ["zeros"],
};
const LABELS = { abs_mean: "mean magnitude", sd: "standard deviation", l2: "L2 norm", zeros: "share of zeros" };

function colour(name) {
  const probe = document.body.appendChild(element("i"));
  probe.style.color = `var(--${name})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

function figure(value) {
  if (value === null) return "unknown";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(5));
  return size && (size >= 1e6 || size < 1e-3) ? rounded.toExponential() : `${rounded}`;
}

/** How to place values on the y axis. A log scale that has to show zero or both signs is linear near zero. */
function scaleFor(values, wanted) {
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const [usual, largest] = [sizes[sizes.length >> 2], sizes.at(-1)];
  if (!sizes.length || wanted === "linear" || (wanted === "auto" && largest < 1e3 * usual)) {
    return { place: (y) => y, axis: { type: "linear", tickmode: "auto" } };
  }
  if (values.every((y) => y === null || y > 0)) return { place: (y) => y, axis: { type: "log", tickmode: "auto" } };
  const low = Math.floor(Math.log10(usual));
  const decades = (size) => Math.log10(size + 10 ** low) - low;
  const place = (y) => (y === null ? null : Math.sign(y) * decades(Math.abs(y)));
  const step = Math.ceil(decades(largest) / 4);
  const ticks = [0];
  for (let power = low + step; power <= Math.min(Math.log10(largest) + 0.5, 308); power += step) {
    ticks.push(Number(`1e${power}`), -Number(`1e${power}`));
  }
  return { place, axis: { type: "linear", tickmode: "array", tickvals: ticks.map(place), ticktext: ticks.map(figure) } };
}

function traces(series, names, place) {
  const accent = colour("accent");
  const executions = Map.groupBy(series.iteration.keys(), (index) => series.execution[index]);
  const lines = [...executions].slice(-8).flatMap(([execution, indices]) => {
    const earlier = execution !== series.execution.at(-1);
    return names.map((name) => {
      const edge = names.includes("mean") && name !== "mean";
      const label = (LABELS[name] ?? name) + (executions.size > 1 ? `, start ${execution + 1}` : "");
      return {
        name: names.length > 1 || executions.size > 1 || name in LABELS ? label : "value",
        x: indices.map((index) => series.iteration[index]),
        y: indices.map((index) => place(series[name][index])),
        text: indices.map((index) => figure(series[name][index])),
        hovertemplate: "%{text}",
        mode: indices.length <= 120 ? "lines+markers" : "lines",
        line: { color: earlier ? colour("quiet") : accent, width: edge ? 1 : 2, dash: edge ? "dot" : "solid" },
        marker: { size: edge ? 3 : 5 },
        opacity: earlier ? 0.55 : 1,
      };
    });
  });
  const marks = [
    ["inf", "infinity", "diamond", colour("infinite"), 0.25],
    ["nan", "NaN", "x", colour("critical"), 0.75],
  ].map(([column, name, symbol, color, height]) => {
    const x = series.iteration.filter((_, index) => series[column][index]);
    const marker = { symbol, color, size: 8 };
    return { name, x, y: x.map(() => height), yaxis: "y2", mode: "markers", marker, hovertemplate: `${name}<extra></extra>` };
  });
  return [...lines, ...marks.filter((mark) => mark.x.length)];
}

/** `onset` is the iteration in which an incident began. While `identity` stays the same, so does the zoom. */
function drawPlot(target, series, { statistic, scale, onset, identity }) {
  let names = STATISTICS[statistic].filter((name) => series[name].some((y) => y !== null));
  if (statistic === "range" && names.includes("max") && series.max.every((y, index) => y === series.min[index])) {
    names = ["max"];
  }
  const { place, axis } = scaleFor(names.flatMap((name) => series[name]), scale);
  const [quiet, line, critical] = ["quiet", "line", "critical"].map(colour);
  const grid = { gridcolor: line, zerolinecolor: line, linecolor: line, automargin: true };
  const few = series.iteration.every((x) => Math.abs(x - series.iteration[0]) < 10);
  const marked = series.nan.includes(1) || series.inf.includes(1);
  const began = { type: "line", x0: onset, x1: onset, yref: "paper", y0: 0, y1: 1 };
  const label = { text: "incident began\u2003", textangle: 0, textposition: "end", xanchor: "right", yanchor: "top" };
  const layout = {
    uirevision: identity,
    margin: { l: 50, r: 10, t: 28, b: 36 },
    font: { family: getComputedStyle(target).fontFamily, size: 11, color: quiet },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    hovermode: "x unified",
    hoversubplots: "axis",
    hoverlabel: { bgcolor: colour("card"), bordercolor: line, font: { color: colour("text") } },
    showlegend: target.clientWidth > 520,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { ...grid, title: { text: "iteration", standoff: 4 }, tickformat: "d", showgrid: false, dtick: few ? 1 : null },
    yaxis: { ...grid, ...axis, exponentformat: "e", domain: [0, marked ? 0.86 : 1] },
    yaxis2: { domain: [0.88, 1], range: [0, 1], visible: false, fixedrange: true },
    shapes:
      onset === undefined
        ? []
        : [{ ...began, line: { color: critical, width: 1, dash: "dash" }, label: { ...label, font: { color: critical } } }],
  };
  target.classList.toggle("blank", !names.length && !marked);
  Plotly.react(target, traces(series, names, place), layout, { displayModeBar: false, responsive: true, showTips: false });
  return names.length > 0;
}

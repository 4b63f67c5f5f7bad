// Draws the curves. A click on one sends a "step" event, and groups.js then shows that step.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const plots = [...document.querySelectorAll(".plot")];
const OPTIONS = { displayModeBar: false, responsive: true, showTips: false };

const css = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
const colour = (index) => css(`--colour-${index % 8}`);
// Escapes a label, since Plotly interprets HTML tags and %{...} in it.
const label = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);

function layout(xaxis, yaxis, more) {
  const axis = { gridcolor: css("--line"), zeroline: false, automargin: true, ticklabelstandoff: 5 };
  return {
    paper_bgcolor: css("--card"),
    plot_bgcolor: css("--card"),
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--faint") },
    hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { color: css("--ink") } },
    margin: { l: 48, r: 14, t: 10, b: 26 },
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ...yaxis },
    ...more,
  };
}

function band({ run, steps, low, high }) {
  return {
    x: [...steps, ...steps.toReversed()],
    y: [...high, ...low.toReversed()],
    mode: "lines",
    line: { width: 0 },
    fill: "toself",
    fillcolor: `${colour(run)}30`,
    hoverinfo: "skip",
  };
}

function line({ run, steps, mean }, format) {
  return {
    x: steps,
    y: mean,
    mode: steps.length <= 30 ? "lines+markers" : "lines",
    line: { color: colour(run), width: 1.8 },
    marker: { size: 5 },
    meta: run,
    hovertemplate: `${label(data.runs[run].name)}  <b>%{y:${format}}</b><extra></extra>`,
  };
}

function drawCurves(plot, { curves, share }) {
  const traces = [
    ...curves.filter((curve) => curve.band).map(band),
    ...curves.map((curve) => line(curve, share ? ".1%" : ".4~g")),
  ];
  const isShort = curves.every((curve) => curve.steps.at(-1) <= 5);
  const values = curves.flatMap((curve) => [...curve.low, ...curve.high]);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  // A nearly constant curve is drawn from zero, or rounding would look like a trend.
  const isFlat = most - least <= Math.abs(most) * 0.02;
  const margin = Math.abs(most) * 0.25 || 1;
  const fromZero = [Math.min(0, least) - margin / 20, most + margin];
  const spike = { spikethickness: -2, spikecolor: css("--faint") };
  const xaxis = { showgrid: false, tickformat: ",d", dtick: isShort ? 1 : undefined, ...spike };
  const size = Math.max(-least, most);
  const format = share ? ".2~%" : size >= 1000 ? ",d" : size && size < 0.001 ? ".2~e" : ".3~g";
  const yaxis = { nticks: 6, tickformat: format, range: isFlat ? fromZero : undefined };
  return Plotly.react(plot, traces, layout(xaxis, yaxis, { hovermode: "x unified" }), OPTIONS);
}

function drawTime(element) {
  const runs = data.runs.filter((run) => Object.keys(run.seconds).length);
  const phases = [...new Set(runs.flatMap((run) => Object.keys(run.seconds)))];
  const traces = phases.map((phase, index) => ({
    type: "bar",
    orientation: "h",
    name: phase,
    y: runs.map((run) => label(run.name)),
    x: runs.map((run) => (run.seconds[phase] ?? 0) / (run.steps || 1)),
    marker: { color: colour(phase === "other" ? 7 : [2, 6, 5, 3][index % 4]) },
    hovertemplate: `${phase}  <b>%{x:.3~g} s</b><extra></extra>`,
  }));
  element.style.height = `${84 + 30 * runs.length}px`;
  const legend = { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" };
  const margin = { l: 16, r: 14, t: 34, b: 26 };
  const more = { barmode: "stack", bargap: 0.35, showlegend: true, legend, margin };
  const yaxis = { type: "category", autorange: "reversed", showticklabels: data.runs.length > 1 };
  return Plotly.react(element, traces, layout({ fixedrange: true }, yaxis, more), OPTIONS);
}

async function draw() {
  const time = document.getElementById("time");
  for (const [index, plot] of plots.entries()) {
    await drawCurves(plot, data.charts[index]);
    await new Promise((resume) => setTimeout(resume)); // the first charts show while the rest draw
  }
  if (time) await drawTime(time);
}

draw().then(() => {
  for (const plot of plots) {
    plot.on("plotly_click", ({ points: [point] }) => {
      dispatchEvent(new CustomEvent("step", { detail: { run: point.data.meta, step: point.x } }));
    });
  }
  document.body.dataset.drawn = "true";
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

// One name's histograms: over the steps, and at the slider's step. Plotly is given only numbers.

import { h } from "./dom.js";
import { exact, figure, whole } from "./format.js";
import { bounds } from "./lines.js";
import { erase, plotlyLoaded } from "./plot.js";
import { theme, token } from "./theme.js";
import { stepTicks, valueTicks } from "./ticks.js";
import { TrialAnswer } from "./trial-answer.js";
import { ValuesCard } from "./trial-values.js";
import { change, view } from "./view.js";

const SHADES = 8;
const CONFIG = { staticPlot: true, displayModeBar: false };
const MARGIN = { l: 56, r: 6, t: 6, b: 22, pad: 0, autoexpand: false };
const BAR_MARGIN = { ...MARGIN, l: 6, r: 14 };

export class HistogramCard extends ValuesCard {
  constructor(subject) {
    super(subject);
    const plot = (label, more) => h(".plot", { role: "img", "aria-label": label, ...more });
    this.steps = plot(`${subject.name} over the steps`, { onclick: (event) => this.pick(event) });
    this.bars = plot(`${subject.name} at one step`, {
      onpointermove: (event) => this.point(event),
      onpointerleave: () => this.tell(),
    });
    this.excuse = h(".message");
    this.figures = h("p.figures");
    this.plots = h(".plots", {}, this.steps, this.bars, this.excuse);
    this.content.append(this.plots, this.figures);
    this.history = new TrialAnswer(this.plots, () => this.render());
    /** @type {number[]} The ends of each axis. */
    this.across = [];
    this.painted = new Map();
    this.resizing = new ResizeObserver(() => requestAnimationFrame(() => this.render()));
    this.resizing.observe(this.plots);
  }

  async render() {
    if (!this.visible) return;
    const { trial, name } = this.subject;
    this.history.ask({ part: "history", trial, name, rank: view.rank });
    await super.render();
  }

  notes({ values: [{ rank }, ...others] }) {
    const { count = 0, values = [] } = this.history.value ?? {};
    const isMarked = values.some(({ bins }) => bins.non_finite);
    const alike = others.filter((other) => other.rank === rank).length;
    return [
      (rank > 0 || others.length > alike) && `rank ${rank}`,
      alike > 0 && "the first of several",
      values.length < count && `thinned to ${values.length} of ${whole(count)} steps`,
      isMarked && "red: NaN or ∞",
    ].filter(Boolean);
  }

  async draw(value, excuse) {
    const all = this.history.value?.values;
    this.excuse.textContent = excuse || this.history.error;
    this.bins = excuse ? null : value.values[0].bins;
    this.tell();
    if (!this.bins || !all?.length) return this.erase();
    this.columns = columnsOf(all);
    this.across = [this.columns[0].from, this.columns.at(-1).to];
    this.heights = padded([this.bins, ...all.map(({ bins }) => bins)]);
    await plotlyLoaded;
    if (!this.visible || !this.bins) return;
    await Promise.all([this.drawSteps(value.step), this.drawBars(this.bins)]);
  }

  drawSteps(step) {
    const from = [this.history.value, step];
    const ticks = stepTicks(
      [this.across[0], this.across[1]],
      this.steps.clientWidth - MARGIN.l - MARGIN.r,
    );
    const cursor = { x: [step, step], y: this.heights, line: { color: token("--text"), width: 1 } };
    const traces = () => [
      ...shadesOf(this.columns),
      nonFiniteMarks(this.columns, this.heights),
      { type: "scatter", mode: "lines", ...cursor },
    ];
    return this.paint(this.steps, from, traces, { range: this.across, ticks, margin: MARGIN });
  }

  drawBars(bins) {
    const { counts } = bins;
    const most = Math.max(1, ...counts);
    const spans = spansOf(bins, this.heights);
    const trace = {
      type: "bar",
      orientation: "h",
      x: counts,
      y: spans.map(([low, high]) => low / 2 + high / 2),
      width: spans.map(([low, high]) => high - low),
      marker: { color: token("--accent") },
    };
    const ticks = [{ at: most, label: `×${whole(most)}` }];
    const across = { range: [0, most * 1.25], ticks, margin: BAR_MARGIN };
    return this.paint(this.bars, [bins], () => [trace], across);
  }

  async paint(element, from, traces, { range, ticks, margin }) {
    const size = { width: element.clientWidth, height: element.clientHeight };
    const key = [...from, JSON.stringify([size, this.heights, theme()])];
    if (size.width < 40 || this.painted.get(element)?.every((one, at) => one === key[at])) return;
    this.painted.set(element, key);
    const axis = (ends, marks) => ({
      type: "linear",
      range: [...ends],
      tickvals: marks.map((tick) => tick.at),
      ticktext: marks.map((tick) => tick.label),
      tickangle: 0,
      ticklabelstandoff: 4,
      fixedrange: true,
      zeroline: false,
      gridcolor: token("--grid"),
    });
    const heights = axis(this.heights, valueTicks(this.heights, { log: false, unit: "", most: 4 }));
    const layout = {
      ...size,
      margin,
      showlegend: false,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: token("--sans"), size: 11, color: token("--muted") },
      xaxis: axis(range, ticks),
      yaxis: { ...heights, showticklabels: element === this.steps },
    };
    await Plotly.react(element, traces(), layout, CONFIG);
  }

  pick(event) {
    if (!this.bins || !this.columns) return;
    const { left, width } = this.steps.getBoundingClientRect();
    const share = (event.clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r);
    const x = this.across[0] + share * (this.across[1] - this.across[0]);
    change({ trialStep: (this.columns.find(({ to }) => x < to) ?? this.columns.at(-1)).step });
  }

  point(event) {
    if (!this.bins?.counts.length || !this.heights) return;
    const { bottom, height } = this.bars.getBoundingClientRect();
    const share = (bottom - MARGIN.b - event.clientY) / (height - MARGIN.t - MARGIN.b);
    const y = this.heights[0] + share * (this.heights[1] - this.heights[0]);
    const { edges, counts } = this.bins;
    const at = Math.max(
      0,
      counts.findLastIndex((_, bin) => edges[bin] <= y),
    );
    this.figures.textContent = `${exact(counts[at])} from ${exact(edges[at])} to ${exact(edges[at + 1])}`;
  }

  tell() {
    const { counts = [], min, max, non_finite } = this.bins ?? {};
    const about = (value) => (figure(value) === exact(value) ? "" : "≈ ") + figure(value);
    const finite = counts.reduce((sum, count) => sum + count, 0);
    this.figures.replaceChildren(
      counts.length ? `${exact(finite)} values from ${about(min)} to ${about(max)}` : "",
      counts.length && non_finite ? " · " : "",
      non_finite ? h("span.error", {}, `${whole(non_finite)} NaN or ∞`) : "",
    );
  }

  erase() {
    this.painted.clear();
    erase(this.steps);
    erase(this.bars);
  }

  remove() {
    super.remove();
    this.resizing.disconnect();
    this.erase();
  }
}

// Each histogram reaches halfway to its neighbours.
function columnsOf(values) {
  return values.map(({ step, bins }, at) => {
    const [before, after] = [values[at - 1]?.step, values[at + 1]?.step];
    const left = step - (before ?? (after == null ? step - 1 : 2 * step - after));
    const right = after == null ? left : after - step;
    return { step, bins, from: step - left / 2, to: step + right / 2 };
  });
}

function padded(histograms) {
  const ends = histograms.flatMap((bins) => (isConstant(bins) ? [bins.min] : bins.edges));
  const [low, high] = bounds(ends) ?? [0, 0];
  const isFlat = high - low <= Math.abs(high) * 1e-13;
  const margin = isFlat ? Math.abs(high) * 0.1 || 1 : high * 0.04 - low * 0.04;
  return [low - margin, high + margin];
}

function isConstant({ counts, min, max }) {
  return counts.length > 0 && min === max;
}

// A constant is a thin line. The edges of its one bin are arbitrary, and would set the scale.
function spansOf(bins, heights) {
  const { edges, counts, min } = bins;
  const pad = (heights[1] - heights[0]) / 150;
  return counts.map((_, at) =>
    isConstant(bins) ? [min - pad, min + pad] : [edges[at], edges[at + 1]],
  );
}

// Every bin is drawn between its own edges, darker the nearer it is to its histogram's fullest.
function shadesOf(columns) {
  const heights = padded(columns.map(({ bins }) => bins));
  const traces = Array.from({ length: SHADES }, (_, shade) => ({
    type: "scatter",
    mode: "none",
    fill: "toself",
    fillcolor: token("--accent"),
    opacity: (shade + 1) / SHADES,
    x: [],
    y: [],
  }));
  for (const { bins, from, to } of columns) {
    const most = Math.max(...bins.counts);
    const shades = bins.counts.map((count) => Math.ceil(Math.sqrt(count / most) * SHADES) - 1);
    const spans = spansOf(bins, heights);
    let first = 0;
    shades.forEach((shade, at) => {
      if (shade !== shades[at - 1]) first = at;
      if (shade === shades[at + 1] || !(shade >= 0)) return;
      const [low, high] = [spans[first][0], spans[at][1]];
      traces[shade].x.push(from, to, to, from, null);
      traces[shade].y.push(low, low, high, high, null);
    });
  }
  return traces;
}

// NaN and infinity are in no bin, so their steps would look sound, or empty.
function nonFiniteMarks(columns, heights) {
  const [bottom, top] = heights;
  const marked = columns.filter(({ bins }) => bins.non_finite);
  const low = top * 0.96 + bottom * 0.04;
  return {
    type: "scatter",
    mode: "none",
    fill: "toself",
    fillcolor: token("--bad"),
    x: marked.flatMap(({ from, to }) => [from, to, to, from, null]),
    y: marked.flatMap(() => [low, low, top, top, null]),
  };
}

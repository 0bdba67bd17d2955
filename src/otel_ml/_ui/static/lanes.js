// A lane per GPU or worker: which attempt held it, and what happened to it there.

import { percent, timeRange, timeTicks } from "./axis.js";
import { h, refill } from "./dom.js";
import { count, duration, moment } from "./format.js";
import { colourOf, heat, scene, statusLabel, tint, trialLabel } from "./scene.js";
import { extent, Surface } from "./surface.js";
import { toggleTrial } from "./view.js";

const ROOMY_LANES = 12;
const PACKED_PX = 190;
const MARK_PX = 9;
const CRASHED = ["failed", "lost"];
const SIGNS = { checkpoint: "checkpoint", alarm: "alarm", "node failed": "crash" };

export class Lanes {
  constructor() {
    Object.assign(this, { axis: "time", range: null, all: false, about: new WeakMap() });
    this.surface = new Surface(this);
    this.surface.element.addEventListener("pointerleave", () => heat(null));
    this.labels = h(".labels", { "aria-hidden": "true" });
    this.keys = h(".notes");
    this.more = h(".more");
    this.element = h(
      "section",
      { id: "lanes", "aria-label": "Placement" },
      h("header", {}, h("h3", {}, "Placement"), this.keys),
      h(".lanes", {}, this.labels, this.surface.element),
      this.more,
    );
  }

  render() {
    const { lanes, queue, marks, version } = scene.overview;
    this.element.hidden = !lanes.length;
    this.range = timeRange();
    this.width = this.surface.element.clientWidth;
    this.surface.mark();
    const holds = (lane) => lane.bars.some((bar) => scene.shown.has(bar.trial));
    // Many lanes make way for the curves: only those of the shown trials stay, and packed if need be.
    const chosen = this.all || lanes.length <= ROOMY_LANES ? lanes : lanes.filter(holds);
    this.packed = !this.all && chosen.length > ROOMY_LANES;
    this.lanePx = this.packed ? Math.min(9, PACKED_PX / chosen.length) : 18;
    if (this.lanePx > 1.5) this.lanePx = Math.round(this.lanePx);
    const from = [
      version,
      this.range,
      this.width,
      this.all,
      [...scene.shown].map((t) => [t, colourOf(t)]),
    ];
    let rows;
    refill(this.surface.content, from, () => {
      rows = this.rows(chosen, queue, marks);
      const grid = timeTicks(this.range, this.width).map(({ at }) =>
        h(".gridline", { style: this.at(at) }),
      );
      return [grid, rows.map((row) => h("", row.properties, row.content))];
    });
    refill(this.labels, from, () => rows.map((row) => h("", row.properties, row.label)));
    refill(this.keys, from, () => this.legend(marks, lanes));
    refill(
      this.more,
      [this.all, lanes.length],
      () =>
        lanes.length > ROOMY_LANES &&
        h(
          "button.link",
          {
            "data-key": "lanes",
            onclick: () => {
              this.all = !this.all;
              this.render();
            },
          },
          this.all ? "Pack the lanes" : `Show all ${count(lanes.length, "lane")} in full`,
        ),
    );
    this.highlight();
  }

  highlight() {
    for (const element of this.surface.content.querySelectorAll("[data-trial]")) {
      const { trial } = element.dataset;
      element.classList.toggle(
        "faded",
        scene.hot == null ? !scene.shown.has(trial) : trial !== scene.hot,
      );
    }
  }

  rows(lanes, queue, marks) {
    const placed = place(marks, lanes);
    const rows = [];
    const add = (kind, label, content, rowCount = 1) => {
      rows.push({ label, content, properties: { class: kind, style: { "--rows": rowCount } } });
    };
    const loose = placed.get(null) ?? [];
    if (loose.length) add("lane", "Events", this.marks(loose));
    if (queue.bars.length)
      add(
        "lane queue",
        "Queue",
        queue.bars.map((bar) => this.bar(bar, [])),
        queue.rows,
      );
    let sinceName = Infinity;
    lanes.forEach((lane, at) => {
      const bars = lane.bars.map((bar) => this.bar(bar, placed.get(bar) ?? [], lane));
      const opens = lane.host !== lanes[at - 1]?.host;
      if (!this.packed) {
        if (opens) add("host", h("span", {}, lane.host, h("small", {}, lane.model)), null);
        return add("lane", lane.label, bars, lane.rows);
      }
      const named = opens && sinceName >= 12;
      sinceName = (named ? 0 : sinceName) + this.lanePx;
      const style = { "--rows": lane.rows, "--height": `${this.lanePx}px` };
      const label = named && h("span", { title: lane.host }, h("bdi", {}, lane.host));
      rows.push({
        label,
        content: bars,
        properties: { class: named ? "lane thin opens" : "lane thin", style },
      });
    });
    return rows;
  }

  bar(bar, marks, lane) {
    if (bar.end < this.range[0] || bar.start > this.range[1]) return null;
    const style = { ...tint(colourOf(bar.trial)), "--row": bar.row };
    const place = extent(bar.start, bar.end, this.range);
    const roomy =
      lane && !this.packed && (parseFloat(place.width) / 100) * this.width > 44 && lane.rows < 3;
    const name = [
      bar.trial,
      bar.attempt > 1 && `attempt ${bar.attempt}`,
      bar.rank != null && `rank ${bar.rank}`,
    ]
      .filter((part) => part !== false)
      .join(" · ");
    const element = h(
      ".bar",
      { "data-status": bar.status, style: place },
      roomy && h("span", {}, name),
    );
    const tell = () => [
      h(".reading.closest", {}, trialLabel(bar.trial), statusLabel(bar.status)),
      lane &&
        h(
          "",
          {},
          [
            `Attempt ${bar.attempt}`,
            bar.rank != null && `rank ${bar.rank}`,
            `${lane.host} ${lane.label}`,
          ]
            .filter(Boolean)
            .join(", "),
        ),
      h(".when", {}, `${moment(bar.start, 1)}, for ${duration(bar.end - bar.start)}`),
      bar.error && h(".error", {}, bar.error),
    ];
    this.about.set(element, { trial: bar.trial, tell });
    const crashed = CRASHED.includes(bar.status) && bar.end <= this.range[1];
    const crash = crashed && h("i.sign.crash", { style: this.at(bar.end) });
    if (crash) this.about.set(crash, { trial: bar.trial, tell });
    return h(".held", { "data-trial": bar.trial, style }, element, this.marks(marks), crash);
  }

  // Marks of one kind that would overlap are drawn once; zooming in parts them.
  marks(marks) {
    const taken = new Set();
    return marks.map((mark) => {
      const left = percent(mark.time, this.range);
      const slot = `${mark.kind} ${Math.round(((left / 100) * this.width) / MARK_PX)}`;
      if (left < 0 || left > 100 || taken.has(slot)) return null;
      taken.add(slot);
      const element = h("i.sign", { class: SIGNS[mark.kind] ?? "node", style: this.at(mark.time) });
      this.about.set(element, {
        trial: mark.trial,
        tell: () => [
          mark.trial != null && h(".reading.closest", {}, trialLabel(mark.trial)),
          h("", {}, `${mark.kind[0].toUpperCase()}${mark.kind.slice(1)}: ${mark.text}`),
          h(".when", {}, moment(mark.time, 1)),
        ],
      });
      return element;
    });
  }

  legend(marks, lanes) {
    const signs = new Set(marks.map((mark) => SIGNS[mark.kind] ?? "node"));
    if (lanes.some((lane) => lane.bars.some((bar) => CRASHED.includes(bar.status))))
      signs.add("crash");
    const words = { checkpoint: "checkpoint", alarm: "alarm", crash: "crash", node: "node change" };
    const known = Object.keys(words).filter((sign) => signs.has(sign));
    return known.map((sign) => h("span.key", {}, h("i.sign", { class: sign }), words[sign]));
  }

  at(time) {
    return { left: `${percent(time, this.range)}%` };
  }

  point(_, event) {
    const about = this.about.get(event.target);
    heat(about?.trial);
    return about?.tell();
  }

  click(event) {
    const trial = this.about.get(event.target)?.trial;
    if (trial != null && scene.overview.trials.some((known) => known.trial === trial))
      toggleTrial(trial);
  }
}

// The marks of each bar: those of its trial that come before the trial's next attempt. A mark goes
// on the lowest rank of its attempt, and under `null` if it has none.
function place(marks, lanes) {
  const attempts = new Map();
  for (const bar of lanes.flatMap((lane) => lane.bars)) {
    if (bar.aside) continue;
    if (!attempts.has(bar.trial)) attempts.set(bar.trial, []);
    const own = attempts.get(bar.trial);
    if (!own[bar.attempt] || bar.rank < own[bar.attempt].rank) own[bar.attempt] = bar;
  }
  const placed = new Map();
  for (const mark of marks) {
    const bars = attempts.get(mark.trial)?.filter(Boolean) ?? [];
    const bar = bars.findLast(({ start }) => start <= mark.time) ?? bars[0] ?? null;
    if (!bar && mark.trial != null && mark.kind === "checkpoint") continue;
    if (!placed.has(bar)) placed.set(bar, []);
    placed.get(bar).push(mark);
  }
  return placed;
}

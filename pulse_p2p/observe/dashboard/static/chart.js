// A line chart over versions. The pointer or the arrow keys choose the version that is read out.

import { element, show } from "./text.js";

const HEIGHT = 160;
const STEPS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -1e9, End: 1e9 };
const WHOLE_NUMBERS = [...Array(19).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n));
const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export class Chart {
  #points = [];
  #chosen = null; // a version, or null for the newest that has a value

  /**
   * Each of `lines` has a `label`, and a `value` function of a point. That gives a number,
   * undefined if it is unknown, or null if it was never reached, which breaks the line.
   */
  constructor(section, { lines, format, empty, remark = () => "", rollbackNote = "" }) {
    Object.assign(this, { lines, format, empty, remark, rollbackNote });
    this.readout = element("p", { className: "readout" });
    const ariaLabel = `${section.firstElementChild.textContent}. Arrow keys choose a version.`;
    this.box = element("div", { className: "plot", tabIndex: 0, role: "group", ariaLabel });
    this.marks = element("p", { className: "marks" });
    section.append(this.readout, this.box, this.marks);
    this.plot = new uPlot(this.#options(), [[], ...lines.map(() => [])], this.box);
    this.box.onkeydown = (event) => this.#step(event);
    this.box.onblur = () => {
      this.readout.ariaLive = "off";
      this.plot.setCursor({ left: -1, top: -1 });
    };
    const fit = () => this.plot.setSize({ width: this.box.clientWidth || 300, height: HEIGHT });
    new ResizeObserver(fit).observe(this.box);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.plot.redraw());
  }

  update(points) {
    this.#points = points;
    const values = this.lines.map(({ value }) => points.map(value));
    this.box.hidden = values[0].every((value) => typeof value !== "number");
    const rollback = points.findLast((point) => point.restores !== null);
    this.marks.hidden = this.box.hidden || !rollback;
    if (rollback) {
      const what = `Version ${rollback.version} is a rollback to version ${rollback.restores}.`;
      this.marks.textContent = what + this.rollbackNote;
    }
    this.plot.setData([points.map((point) => point.version), ...values]);
    this.#readOut();
  }

  #options() {
    const axis = {
      stroke: colour("quiet"),
      grid: { stroke: colour("rule"), width: 1 },
      ticks: { show: false },
    };
    const series = this.lines.map((_, place) => ({
      stroke: colour(`line${place}`),
      width: place ? 1.25 : 2,
      dash: [[], [6, 3], [2, 3]][place],
      points: { size: 5, fill: colour(`line${place}`) },
    }));
    const follow = ({ cursor }) => {
      this.#chosen = this.#points[cursor.idx]?.version ?? null;
      this.#readOut();
    };
    return {
      width: 300,
      height: HEIGHT,
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, range: (_, low, high) => [low, Math.max(high, low + 1)] },
        y: { range: (_, low, high) => [0, 1.1 * high || 1] },
      },
      axes: [
        { ...axis, size: 24, space: 70, incrs: WHOLE_NUMBERS, grid: { show: false } },
        { ...axis, size: 62, values: (_, ticks) => ticks.map(this.format) },
      ],
      series: [{}, ...series],
      hooks: { setCursor: [follow], drawAxes: [(plot) => this.#markRollbacks(plot)] },
    };
  }

  #markRollbacks(plot) {
    const width = 8 * devicePixelRatio;
    plot.ctx.save();
    plot.ctx.fillStyle = colour("mark")();
    for (const { version } of this.#points.filter((point) => point.restores !== null)) {
      const left = plot.valToPos(version, "x", true) - width / 2;
      plot.ctx.fillRect(left, plot.bbox.top, width, plot.bbox.height);
    }
    plot.ctx.restore();
  }

  #shown() {
    const hasValue = (point) => this.lines[0].value(point) !== undefined;
    return this.#points.findLastIndex(
      this.#chosen === null ? hasValue : (point) => point.version === this.#chosen,
    );
  }

  #step(event) {
    if (!Object.hasOwn(STEPS, event.key)) return;
    event.preventDefault();
    const place = Math.min(Math.max(this.#shown() + STEPS[event.key], 0), this.#points.length - 1);
    this.readout.ariaLive = "polite";
    this.plot.setCursor({ left: this.plot.valToPos(this.#points[place].version, "x"), top: 1 });
  }

  #readOut() {
    const point = this.#points[this.#shown()];
    if (!point) return show(this.readout, [element("span", {}, this.empty)]);
    const step = point.step === null ? "" : `, step ${point.step}`;
    const figures = this.lines.map(({ label, value }, place) => {
      const absent = value(point) === null ? "not reached" : "unknown";
      const text = typeof value(point) === "number" ? this.format(value(point)) : absent;
      return element("span", { className: `line${place}` }, `${label} `, element("b", {}, text));
    });
    const rollback = point.restores === null ? "" : `, a rollback to version ${point.restores}`;
    const heading = `Version ${point.version}${step}${rollback}${this.remark(point)}`;
    const title = element("span", {}, heading);
    show(this.readout, [title, ...figures]);
  }
}

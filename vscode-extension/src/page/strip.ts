/** Min, mean and max over time: at the stops, or at each step of a track. */

import type { Point } from "../shared/messages";
import { clamp, fill, html, svg } from "./dom.js";
import { rounded, spreadAndFaults } from "./format.js";

const HEIGHT = 72;
const MARGIN = { left: 62, right: 12, top: 7, bottom: 17 };
const MAX_COLUMNS = 400;
const MAX_DOTS = 60;

/** Neighbouring points, as one. */
interface Column {
  step: number;
  min: number;
  mean: number;
  max: number;
}

export class Strip {
  private readonly caption = html("figcaption");
  private readonly plot = html("div", { class: "plot", tabindex: 0, role: "application" });
  readonly element = html("figure", { class: "strip", hidden: "" }, this.caption, this.plot);

  private points: Point[] = [];
  private chosen?: number;
  private cursor = 0;

  constructor(
    private readonly unit: string,
    private readonly say: (text: string) => void,
    choose?: (step: number) => void,
  ) {
    this.plot.setAttribute(
      "aria-label",
      `History by ${unit.toLowerCase()}. The left and right arrow keys move through it.`,
    );
    this.plot.classList.toggle("choosable", Boolean(choose));
    const pick = () => choose?.(this.points[this.cursor]?.step ?? 0);
    const aim = ({ clientX }: MouseEvent) => {
      this.point(this.nearest(clientX - this.plot.getBoundingClientRect().left));
    };
    this.plot.addEventListener("pointermove", aim);
    this.plot.addEventListener("click", (event) => {
      aim(event);
      pick();
    });
    this.plot.addEventListener("keydown", ({ key }) => {
      const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[key];
      if (move) {
        this.point(this.cursor + move);
      } else if (key === "Enter") {
        pick();
      }
    });
    new ResizeObserver(this.draw.bind(this)).observe(this.plot);
  }

  /** With no caption, it is hidden. */
  show(caption: string | undefined, points: Point[], chosen?: number): void {
    [this.points, this.chosen, this.element.hidden] = [points, chosen, !caption];
    fill(this.caption, html("b", {}, caption), html("span", {}, "min, mean, max"));
    this.draw();
  }

  private x(step: number): number {
    const [first = 0, last = 0] = [this.points[0]?.step, this.points.at(-1)?.step];
    const span = this.plot.clientWidth - MARGIN.left - MARGIN.right;
    return MARGIN.left + (last > first ? (step - first) / (last - first) : 0) * span;
  }

  private nearest(x: number): number {
    const [left, right] = [MARGIN.left, this.plot.clientWidth - MARGIN.right];
    const [first = 0, last = 0] = [this.points[0]?.step, this.points.at(-1)?.step];
    const step = Math.round(first + clamp((x - left) / (right - left), 0, 1) * (last - first));
    return this.points.findIndex((point) => point.step >= step);
  }

  private point(at: number): void {
    this.cursor = clamp(at, 0, this.points.length - 1);
    const found = this.points[this.cursor];
    if (found) {
      this.say(`${this.unit} ${String(found.step)}: ${spreadAndFaults(found.statistics)}`);
      this.plot.querySelector(".pointer")?.setAttribute("d", this.upright(found.step));
    }
  }

  private upright(step: number): string {
    return `M${String(this.x(step))} 0V${String(HEIGHT - MARGIN.bottom + 3)}`;
  }

  private draw(): void {
    const { points } = this;
    const size = Math.ceil(points.length / MAX_COLUMNS);
    const groups = Array.from({ length: Math.ceil(points.length / size) }, (_, at) =>
      points.slice(at * size, (at + 1) * size),
    );
    const columns = groups.flatMap(merged);
    const [low, high] = [Math.min(...columns.map(({ min }) => min)), Math.max(...columns.map(({ max }) => max))];
    const floor = HEIGHT - MARGIN.bottom;
    const y = (value: number) => floor - (high > low ? (value - low) / (high - low) : 0.5) * (floor - MARGIN.top);
    const line = (field: keyof Column) => columns.map((at) => `${String(this.x(at.step))},${String(y(at[field]))}`);

    const faults = groups.flatMap((group) => group.find(({ statistics }) => statistics.nan + statistics.inf > 0) ?? []);
    const ends = new Set([points[0], points.at(-1)].flatMap((point) => point?.step ?? []));
    const marks = [
      ...faults.map(({ step, statistics }) =>
        svg("path", { class: statistics.nan ? "nan" : "inf", d: this.upright(step) }),
      ),
      svg("polygon", { class: "band", points: [...line("max"), ...line("min").reverse()].join(" ") }),
      ...(["min", "max", "mean"] as const).map((field) =>
        svg("polyline", { class: field, points: line(field).join(" ") }),
      ),
      ...(columns.length > MAX_DOTS ? [] : columns).flatMap((at) =>
        (["min", "max", "mean"] as const).map((field) =>
          svg("circle", { class: field, cx: this.x(at.step), cy: y(at[field]), r: field === "mean" ? 3 : 2 }),
        ),
      ),
      ...(columns.length ? [...new Set([low, high])] : []).map((value) =>
        svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, rounded(value)),
      ),
      ...[...ends].map((step, at) =>
        svg(
          "text",
          { x: this.x(step), y: HEIGHT - 3, "text-anchor": at ? "end" : "start" },
          `${this.unit} ${String(step)}`,
        ),
      ),
      this.chosen !== undefined && svg("path", { class: "chosen", d: this.upright(this.chosen) }),
      svg("path", { class: "pointer" }),
    ];
    fill(this.plot, svg("svg", { width: "100%", height: HEIGHT }, ...marks));
  }
}

function merged(group: Point[]): Column[] {
  const finite = group.flatMap(({ step, statistics: { min, mean, max } }) =>
    min === null || mean === null || max === null ? [] : [{ step, min, mean, max }],
  );
  return finite.slice(0, 1).map(({ step }) => ({
    step,
    min: Math.min(...finite.map(({ min }) => min)),
    mean: finite.reduce((total, { mean }) => total + mean / finite.length, 0),
    max: Math.max(...finite.map(({ max }) => max)),
  }));
}

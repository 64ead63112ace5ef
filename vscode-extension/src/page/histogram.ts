/** How the finite values of the slice are spread. Panes share their bins and their height scale. */

import { select, Selected } from "./debugger.js";
import { clamp, coalesced, fill, html, svg } from "./dom.js";
import { counted, rounded } from "./format.js";
import { pane, paneSize, reading, Reporter, Scene, View } from "./scene.js";

type Bins = Selected["histogram"];

const BINS = 40;
const MARGIN = { left: 52, right: 12, top: 10, bottom: 24 };

export class Histogram implements View {
  readonly element = html("div", {
    class: "view panes",
    tabindex: 0,
    role: "application",
    "aria-label": "Histogram. The left and right arrow keys move through the bars.",
  });
  private readonly logarithmic = html("input", { type: "checkbox" });
  private readonly refetch = coalesced(() => this.fetch().then(this.reporter.fail, this.reporter.fail));

  private scene?: Scene;
  private fetched?: { scene: Scene; bins: Bins[] };
  private cursor = -1;

  constructor(private readonly reporter: Reporter) {
    this.element.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) {
        this.point(this.cursor + move);
      }
    });
    this.logarithmic.addEventListener("change", this.draw.bind(this));
    new ResizeObserver(this.draw.bind(this)).observe(this.element);
  }

  show(scene: Scene): void {
    this.scene = scene;
    this.refetch();
  }

  private async fetch(): Promise<void> {
    const { scene } = this;
    if (!scene) {
      return;
    }
    if (scene.sources.every(({ statistics }) => statistics.min === null)) {
      throw new Error("There are no finite numbers to count.");
    }
    const wanted = { bins: BINS, range: [scene.low, scene.high] };
    const found = await Promise.all(scene.sources.map(({ subject }) => select(subject, wanted)));
    this.fetched = { scene, bins: found.map(({ histogram }) => histogram) };
    this.draw();
    if (this.element.isConnected) {
      this.reporter.legend(html("label", {}, this.logarithmic, "Log scale"));
    }
  }

  private draw(): void {
    if (this.fetched && this.element.clientHeight) {
      const { scene, bins } = this.fetched;
      const tallest = Math.max(1, ...bins.flatMap((found) => found?.counts ?? []));
      fill(this.element, ...scene.sources.map((source, at) => pane(source, this.chart(scene, bins[at], tallest))));
    }
  }

  private chart(scene: Scene, bins: Bins, tallest: number): Element {
    if (!bins) {
      return html("p", { class: "note" }, "No finite numbers.");
    }
    const { width, height } = paneSize(this.element, scene);
    const [floor, span] = [height - MARGIN.bottom, width - MARGIN.left - MARGIN.right];
    const scaled = this.logarithmic.checked ? Math.log1p : Number;
    const y = (count: number) => floor - (scaled(count) / scaled(tallest)) * (floor - MARGIN.top);
    const x = (bin: number) => MARGIN.left + (bin / bins.counts.length) * span;

    const levels = [0, Math.round(this.logarithmic.checked ? Math.sqrt(tallest) : tallest / 2), tallest];
    const rules = [...new Set(levels)].flatMap((count) => [
      svg("line", { class: "rule", x1: MARGIN.left, x2: x(bins.counts.length), y1: y(count), y2: y(count) }),
      svg("text", { x: MARGIN.left - 6, y: y(count) + 4, "text-anchor": "end" }, rounded(count)),
    ]);
    const marked = new Set([0, 0.25, 0.5, 0.75, 1].map((share) => Math.round(share * bins.counts.length)));
    const labels = [...marked].map((bin) => {
      const anchor = bin === 0 ? "start" : bin === bins.counts.length ? "end" : "middle";
      return svg("text", { x: x(bin), y: floor + 16, "text-anchor": anchor }, rounded(bins.edges[bin] ?? 0));
    });
    const bars = bins.counts.map((count, bin) => {
      const [across, tall] = [
        { x: x(bin), width: Math.max(x(1) - x(0) - 1, 1) },
        count && Math.max(floor - y(count), 1.5),
      ];
      const column = svg("rect", { class: "reach", ...across, y: MARGIN.top, height: Math.max(floor - MARGIN.top, 0) });
      const made = svg(
        "g",
        { "data-bin": bin },
        column,
        svg("rect", { class: "bar", ...across, y: floor - tall, height: tall }),
      );
      made.addEventListener("pointermove", () => {
        this.point(bin);
      });
      return made;
    });
    return svg("svg", { width, height }, ...rules, ...labels, ...bars);
  }

  private point(wanted: number): void {
    const { edges = [] } = this.fetched?.bins.find(Boolean) ?? {};
    if (!this.fetched) {
      return;
    }
    const [{ scene, bins }, bin] = [this.fetched, (this.cursor = clamp(wanted, 0, edges.length - 2))];
    for (const bar of this.element.querySelectorAll<SVGElement>("[data-bin]")) {
      bar.classList.toggle("cursor", bar.dataset.bin === String(bin));
    }
    const [from, to] = edges.slice(bin, bin + 2).map(rounded);
    const counts = reading(scene, (_, at) => counted(bins[at]?.counts[bin] ?? 0, "values"));
    this.reporter.point(`From ${from ?? ""} up to ${to ?? ""}    ${counts}`);
  }
}

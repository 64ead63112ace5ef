/** Draws the Model view: for each model its loss, its findings, and a row of small plots for each layer. */

import type { Finding, FromModelPage, Layer, Measure, Place, Sample, ToModelPage } from "../shared/samples";
import { button, fill, html, keepingFocus, svg } from "./dom.js";

type Point = readonly [step: number, value: Measure | undefined];
type Steps = readonly [first: number, last: number];

interface Column {
  title: string;
  of: (layer: Layer) => Measure;
  text: (value: number) => string;
  isLog?: boolean;
}

const COLUMNS: Column[] = [
  { title: "mean", of: (layer) => layer.mean, text: short },
  { title: "spread", of: (layer) => layer.spread, text: short },
  { title: "zeros", of: (layer) => layer.zeros, text: (value) => `${(100 * value).toFixed(0)}%` },
  { title: "gradient norm", of: (layer) => layer.gradientNorm, text: short, isLog: true },
  { title: "update / weight", of: (layer) => layer.updateRatio, text: short, isLog: true },
];
const SIZE = 100; // of a plot's own coordinates, which CSS stretches

const extension = acquireVsCodeApi();

function post(message: FromModelPage): void {
  extension.postMessage(message);
}

function short(value: number): string {
  const size = Math.abs(value);
  return size !== 0 && (size < 0.01 || size >= 1e4) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

function textOf(value: Measure | undefined, text = short): string {
  return typeof value === "number" ? text(value) : (value ?? "");
}

/** Steps go on a log scale, as the samples do. */
function across(step: number, [first, last]: Steps): number {
  return (SIZE * Math.log(step / first)) / (Math.log(last / first) || 1);
}

function stepsOf(samples: Sample[]): Steps {
  return [samples[0]?.step ?? 1, samples.at(-1)?.step ?? 1];
}

function numbers(points: Point[]): [step: number, value: number][] {
  return points.flatMap(([step, value]) => (typeof value === "number" ? [[step, value]] : []));
}

/** A linear scale includes 0, so that noise around a constant looks flat. */
function plot(points: Point[], steps: Steps, isLog = false, ...marks: SVGElement[]): SVGElement {
  const drawn = numbers(points).map(([step, value]) => [step, isLog ? Math.log10(value + 1e-12) : value] as const);
  const values = drawn.map(([, value]) => value);
  const high = Math.max(...values, ...(isLog ? [] : [0]));
  const low = Math.min(...values, isLog ? high - 2 : 0);
  const line = drawn.map(([step, value]) => [across(step, steps), SIZE * (1 - (value - low) / (high - low || 1))]);
  const frame = { viewBox: `0 0 ${String(SIZE)} ${String(SIZE)}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return svg("svg", frame, ...marks, svg("polyline", { points: line.join(" ") }));
}

function link(key: string, label: string, { path, line }: Place): HTMLElement {
  if (path === undefined || line === undefined) {
    return html("span", {}, label);
  }
  const open = () => {
    post({ type: "open", path, line });
  };
  return button(key, label, open, { title: `${path}:${String(line)}` });
}

function lossPlot(samples: Sample[], latest: Sample, index: number): HTMLElement {
  const points = samples.map((sample): Point => [sample.step, sample.losses[index]]);
  const steps = stepsOf(samples);
  const marks = latest.findings.map(({ step }) => {
    const x = across(step, steps);
    return svg("line", { class: "mark", x1: x, x2: x, y1: 0, y2: SIZE });
  });
  const name = latest.losses.length > 1 ? `loss ${String(index + 1)}` : "loss";
  const caption = html("figcaption", {}, `${name}: ${textOf(points[0]?.[1])} → ${textOf(latest.losses[index])}`);
  const axis = [`step ${String(steps[0])}`, "log scale", `step ${String(latest.step)}`].map((label) => html("span", {}, label));
  return html("figure", {}, caption, plot(points, steps, false, ...marks), html("div", { class: "axis" }, ...axis));
}

function findingItem(finding: Finding, key: string): HTMLElement {
  const place = finding.path ? `${finding.path.split(/[\\/]/).at(-1) ?? ""}:${String(finding.line)}` : "";
  return html("li", {}, link(key, place, finding), ` step ${String(finding.step)}: ${finding.text}`);
}

function layerRow(layer: Layer, history: Map<string, Layer>[], samples: Sample[], latest: Sample): HTMLElement {
  const finding = latest.findings.find((each) => each.layer === layer.name);
  const label = layer.depth ? layer.name.slice(layer.name.lastIndexOf("/") + 1) : layer.name;
  const name = link(`${String(latest.model)} ${layer.name}`, label, finding?.path ? finding : layer);
  const cells = COLUMNS.map(({ of, text, isLog }) => {
    const points = samples.map(({ step }, at): Point => {
      const then = history[at]?.get(layer.name);
      return [step, then && of(then)];
    });
    return html("td", {}, textOf(of(layer), text), of(layer) !== null && plot(points, stepsOf(samples), isLog));
  });
  const heading = html("th", { scope: "row" }, "\u2003".repeat(layer.depth), name, finding && " ⚠");
  return html("tr", finding ? { class: "finding", title: finding.text } : {}, heading, ...cells);
}

function section(samples: Sample[], isRunning: boolean): HTMLElement | undefined {
  const latest = samples.at(-1);
  if (!latest) {
    return undefined;
  }
  const history = samples.map(({ layers }) => new Map(layers.map((layer) => [layer.name, layer])));
  const state = `${String(samples.length)} samples${isRunning ? "" : ", ended"}`;
  const headings = ["layer", ...COLUMNS.map(({ title }) => title)].map((title) => html("th", { scope: "col" }, title));
  const findings = latest.findings.map((each, at) => findingItem(each, `${String(latest.model)} #${String(at)}`));
  return html(
    "section",
    {},
    html("h2", {}, latest.name, " ", html("small", {}, state)),
    ...latest.losses.map((_, index) => lossPlot(samples, latest, index)),
    html("table", {}, html("tr", {}, ...headings), ...latest.layers.map((row) => layerRow(row, history, samples, latest))),
    findings.length > 0 && html("ul", { "aria-label": "Findings" }, ...findings),
  );
}

window.addEventListener("message", ({ data: { models, isRunning, stoppedIn } }: MessageEvent<ToModelPage>) => {
  const waiting = isRunning ? "Waiting for a graph that takes a gradient." : "Start TensorFlow Debug on a program that trains.";
  keepingFocus(() => {
    fill(document.body, models.length === 0 && html("p", {}, waiting), ...models.map((each) => section(each, isRunning)));
  });
  if (stoppedIn !== undefined) {
    document.querySelectorAll("section")[stoppedIn]?.scrollIntoView();
  }
});
post({ type: "ready" });

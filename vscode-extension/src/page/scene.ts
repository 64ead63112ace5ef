/** What every view is given to draw, and the parts that the views share. */

import type { Sample, Subject } from "../shared/messages";
import type { Block, Selected } from "./debugger.js";
import { html } from "./dom.js";
import { rounded, spread } from "./format.js";
import type { Role } from "./layout.js";

/** One pane: a stop, or the difference of two. */
export interface Source extends Selected {
  title: string;
  sample: Sample;
  subject: Subject;
}

export interface Scene {
  sources: Source[];
  roles: Role[];
  /** Over all the panes, so that one colour means one value. */
  low: number;
  high: number;
  isDifference: boolean;
}

export interface View {
  readonly element: HTMLElement;
  show(scene: Scene): void;
}

/** How a view reports to the page around it. */
export interface Reporter {
  point: (text: string) => void;
  legend: (...parts: (Node | string)[]) => void;
  /** With nothing, the last draw has worked. */
  fail: (error?: unknown) => void;
}

export function pane({ title, statistics }: Source, body: Element): HTMLElement {
  const heading = html("h2", {}, html("b", {}, title), html("span", {}, spread(statistics)));
  return html("section", { class: "pane", "aria-label": title }, heading, body);
}

/** Below a pane's heading, with the panes side by side. The sizes are those in viewer.css. */
export function paneSize(area: HTMLElement, scene: Scene): { width: number; height: number } {
  const count = scene.sources.length;
  return { width: (area.clientWidth - 12 * (count - 1)) / count, height: area.clientHeight - 24 };
}

export function heatRange({ low, high, isDifference }: Scene): [number, number] {
  const reach = Math.max(-low, high);
  return isDifference || (low < 0 && high > 0) ? [-reach, reach] : [low, high];
}

/** From -1, coldest, to 1, hottest. Values of one sign use only their half. */
export function heat(value: number, [low, high]: [number, number]): number {
  if (low < 0 && high > 0) {
    return value / high;
  }
  return high === low ? 0 : (value - (low < 0 ? high : low)) / (high - low);
}

export function ramp(kind: string, [low, high]: [number, number]): (Node | string)[] {
  return [rounded(low), html("span", { class: `ramp ${kind}` }), rounded(high)];
}

export function exactText(source: Source, block: Block | undefined, at: number): string {
  const text = block?.text?.[at];
  if (text === undefined || (block?.stored?.[at] === 0 && source.sample.form === "ragged")) {
    return "no such element";
  }
  const shown = source.sample.dtype === "string" ? JSON.stringify(text) : text;
  return block?.stored?.[at] === 0 ? `${shown} (not stored)` : shown;
}

/** What pointing at one place says of each pane. */
export function reading(scene: Scene, describe: (source: Source, at: number) => string): string {
  const name = (source: Source) => (scene.sources.length > 1 ? `${source.title}: ` : "");
  return scene.sources.map((source, at) => name(source) + describe(source, at)).join("    ");
}

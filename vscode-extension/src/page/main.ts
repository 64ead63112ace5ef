/** Puts the viewer's page together, and draws it again when the debugger or the user changes something. */

import type { Point, State } from "../shared/messages";
import { Controls } from "./controls.js";
import { listen } from "./debugger.js";
import { coalesced, fill, html } from "./dom.js";
import { messageOf, placeOf, stopOf } from "./format.js";
import { Grid } from "./grid.js";
import { Histogram } from "./histogram.js";
import { Images } from "./image.js";
import { Model } from "./model.js";
import type { Reporter } from "./scene.js";
import { Strip } from "./strip.js";

const model = new Model();
let tracked: Point[] = [];
let sought: number[] | undefined;

const failure = html("p", { class: "failure", role: "alert", hidden: "" });
const stage = html("main");
const pointed = html("output", { "aria-live": "polite" });
const legend = html("div", { class: "legend" });

const say = (text: string) => (pointed.textContent = pointed.title = text);
const views = {
  grid: new Grid(reporter("grid")),
  image: new Images(reporter("image")),
  histogram: new Histogram(reporter("histogram")),
};
const refresh = coalesced(drawScene);
const controls = new Controls(model, changed, (what) => {
  model.seek(what).then((index) => {
    sought = index;
    changed();
  }, fail);
});
const stops = new Strip("Stop", say, (stop) => {
  model.compared = stop === model.compared ? undefined : stop;
  changed();
});
const steps = new Strip("Step", say);
let isSceneValid = false;

/** A view that has been left may still be waiting for an answer. */
function reporter(mode: Model["mode"]): Reporter {
  const whileShown =
    <Given extends unknown[]>(report: (...given: Given) => unknown) =>
    (...given: Given) => {
      if (mode === model.mode && isSceneValid) {
        report(...given);
      }
    };
  return { point: whileShown(say), legend: whileShown(fill.bind(undefined, legend)), fail: whileShown(fail) };
}

/** The view is hidden, so that what it last drew is not taken for what was asked. */
function fail(error?: unknown): void {
  if (model.state.program === "ended") {
    return;
  }
  failure.hidden = error === undefined;
  failure.textContent = failure.hidden ? "" : messageOf(error);
  stage.classList.toggle("failed", !failure.hidden);
  if (!failure.hidden) {
    fill(legend);
  }
}

async function drawScene(): Promise<void> {
  const { current, state } = model;
  if (state.program === "ended") {
    return;
  }
  say("");
  if (!current) {
    isSceneValid = false;
    fill(stage);
    fill(legend);
    return;
  }
  try {
    const scene = await model.scene(current);
    const view = views[model.mode];
    if (stage.firstChild !== view.element) {
      fill(stage, view.element, failure);
    }
    isSceneValid = true;
    view.show(scene);
    if (sought) {
      views.grid.goTo(sought);
      sought = undefined;
    }
  } catch (error) {
    isSceneValid = false;
    stage.append(failure);
    fail(error);
  }
  controls.draw(bannerText(model.state));
}

function bannerText({ program, problem, notice, track }: State): string {
  const { current } = model;
  const shown = current ? ` This is ${stopOf(current).toLowerCase()}, at ${placeOf(current)}.` : "";
  const status = {
    ended: `The program has ended.${shown}`,
    running: `Running.${shown}`,
    stopped: problem
      ? `No value here: ${problem.replace(/\.?$/, ".")}${shown}`
      : current && `Stopped at ${placeOf(current)}.`,
  }[program];
  return [status, track?.problem && `Track: ${track.problem}`, notice].filter(Boolean).join("  ");
}

function drawFrame(): void {
  const { state } = model;
  document.body.classList.toggle("stale", state.program === "stopped" && state.problem !== undefined);
  stage.inert = state.program === "ended";
  const points = state.history.map(({ stop, statistics }) => ({ step: stop, statistics }));
  const hasNumbers = state.history.some(({ dtype }) => dtype !== "string");
  stops.show(hasNumbers ? "History" : undefined, points, model.earlier?.stop);
  drawTrack();
  controls.draw(bannerText(model.state));
}

function drawTrack(): void {
  const { track } = model.state;
  steps.show(track && `Track at ${track.place}`, tracked);
}

function changed(): void {
  drawFrame();
  refresh();
}

const readout = html("div", { class: "readout" }, pointed, legend);
fill(document.body, controls.element, stage, readout, html("footer", {}, stops.element, steps.element));

listen((message) => {
  if (message.type === "points") {
    tracked = message.fresh ? message.points : tracked.concat(message.points);
    drawTrack();
    return;
  }
  const before = model.current?.id;
  model.state = message.state;
  if (model.current?.id === before) {
    drawFrame();
  } else {
    changed();
  }
});

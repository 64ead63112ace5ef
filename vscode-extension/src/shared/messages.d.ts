/** The viewer's DAP bodies, and the messages between the extension and the viewer's page. */

export interface Statistics {
  count: number;
  nan: number;
  inf: number;
  min: number | null;
  mean: number | null;
  max: number | null;
}

export interface Sample {
  id: number;
  stop: number;
  kept: boolean;
  dtype: string;
  form: "dense" | "ragged" | "sparse";
  shape: number[];
  statistics: Statistics;
  path: string;
  line: number;
}

export interface Tracked {
  expression: string;
  step: number;
  statistics?: Statistics;
  error?: string;
}

export interface Point {
  step: number;
  statistics: Statistics;
}

export interface Subject {
  sample: number;
  minus?: number;
  slice: string;
  part: string;
}

export interface State {
  expression: string;
  history: Sample[];
  program: "stopped" | "running" | "ended";
  /** Why the expression has no value at this stop. */
  problem?: string;
  track?: { place: string; on: boolean; problem?: string };
  /** The outcome of the last export, or of a refused action. */
  notice?: string;
}

export type Query = "tensorSelect" | "tensorRead" | "tensorFind";

export type FromPage =
  | { type: "ready" }
  | { type: "query"; id: number; command: Query; arguments: object }
  | { type: "track"; on: boolean }
  | { type: "export"; format: "npy" | "csv"; subject: Subject };

export type ToPage =
  | { type: "state"; state: State }
  | { type: "points"; points: Point[]; fresh: boolean }
  | { type: "answer"; id: number; body?: unknown; error?: string };

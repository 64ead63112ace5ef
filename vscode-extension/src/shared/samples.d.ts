/** The `modelSample` event, and what the Model view and the extension say to each other. */

/** A string is "nan", "inf" or "None", and null is nothing to measure. */
export type Measure = number | string | null;

export interface Place {
  path?: string;
  line?: number;
}

export interface Layer extends Place {
  name: string;
  depth: number;
  mean: Measure;
  spread: Measure;
  zeros: Measure;
  gradientNorm: Measure;
  updateRatio: Measure;
}

export interface Finding extends Place {
  text: string;
  step: number;
  layer: string | null;
}

export interface Sample {
  model: number;
  function: string;
  /** Of the Keras model, or else of the function. */
  name: string;
  step: number;
  losses: Measure[];
  layers: Layer[];
  findings: Finding[];
}

export interface ToModelPage {
  /** The samples of each model, oldest first. */
  models: Sample[][];
  isRunning: boolean;
  /** The index in `models` of the one that the program has just stopped in. */
  stoppedIn?: number;
}

export type FromModelPage = { type: "ready" } | { type: "open"; path: string; line: number };

/** Numbers and labels as the viewer writes them. */

import type { Sample, Statistics } from "../shared/messages";

/** Three or four significant digits. */
export function rounded(value: number): string {
  if (!Number.isFinite(value)) {
    return Number.isNaN(value) ? "NaN" : value > 0 ? "Inf" : "-Inf";
  }
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) {
    return value.toExponential(2);
  }
  return String(Number(size >= 1e4 ? value.toFixed() : value.toPrecision(size < 0.01 ? 3 : 4)));
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}`;
}

export function spread({ min, mean, max }: Statistics): string {
  const known = Object.entries({ min, mean, max }).filter((entry): entry is [string, number] => entry[1] !== null);
  return known.map(([name, value]) => `${name} ${rounded(value)}`).join("  ");
}

export function spreadAndFaults(statistics: Statistics): string {
  const { nan, inf } = statistics;
  return [spread(statistics), nan && counted(nan, "NaN"), inf && counted(inf, "Inf")].filter(Boolean).join("  ");
}

export function typeOf({ dtype, shape, form }: Sample): string {
  return `${dtype}[${shape.join(",")}]${form === "dense" ? "" : ` ${form}`}`;
}

export function stopOf({ stop }: Sample): string {
  return `Stop ${String(stop)}`;
}

export function placeOf({ path, line }: Sample): string {
  return `${path.replace(/.*[\\/]/, "")}:${String(line)}`;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

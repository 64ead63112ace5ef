/** Fits a number of equal images into a box. */

export interface Tiling {
  columns: number;
  perPage: number;
  /** Of one tile on the screen. */
  width: number;
  height: number;
}

export const GAP = 3;
const LEAST_EDGE = 28;
const LEAST_THICKNESS = 12;
const MOST_ZOOM = 48;

/** `natural` columns, such as one for each channel, are used if they fit. */
export function tile(
  count: number,
  [height, width]: [number, number],
  box: { width: number; height: number },
  natural?: number,
): Tiling {
  const scaleAt = (columns: number, rows: number) =>
    Math.min((box.width / columns - GAP) / width, (box.height / rows - GAP) / height, MOST_ZOOM);
  const fitAll = (columns: number) => scaleAt(columns, Math.ceil(count / columns));
  const least = Math.min(LEAST_EDGE / Math.max(width, height), scaleAt(1, 1));

  let columns = 1;
  const isNatural = natural !== undefined && natural > 1 && scaleAt(natural, 1) >= least;
  for (let tried = 2; tried <= Math.min(count, 200); tried++) {
    const gain = fitAll(tried) - fitAll(columns);
    columns = gain > 0 || (gain === 0 && count % tried === 0) ? tried : columns;
  }
  columns = isNatural ? natural : columns;
  const needsPages = fitAll(columns) < least;
  const exact = !needsPages ? fitAll(columns) : isNatural ? Math.min(scaleAt(columns, 1), 2 * least) : least;
  const scale = exact >= 3 ? Math.floor(exact) : exact;

  const [shownHeight = 1, shownWidth = 1] = [height, width].map((size) =>
    Math.max(Math.floor(size * scale), LEAST_THICKNESS),
  );
  const fitting = (room: number, size: number) => Math.max(Math.floor(room / (size + GAP)), 1);
  columns = Math.min(needsPages && !isNatural ? count : columns, fitting(box.width, shownWidth));
  return { columns, perPage: columns * fitting(box.height, shownHeight), width: shownWidth, height: shownHeight };
}

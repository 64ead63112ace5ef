/** The cells in view, as a table with heat colours. Only those are fetched. */

import { Block, read } from "./debugger.js";
import { clamp, coalesced, fill, html, sequence } from "./dom.js";
import { rounded } from "./format.js";
import { axesWith, indexAt, lengthOf, positionOf } from "./layout.js";
import { exactText, heat, heatRange, pane, paneSize, ramp, reading, Reporter, Scene, Source, View } from "./scene.js";
import { Pair, Scroller } from "./scroller.js";

const ROW_HEIGHT = 22;
const CHARACTER = 7.3;
const PADDING = 12;

export class Grid implements View {
  private readonly redraw = coalesced(() => this.draw());
  private readonly scroller = new Scroller(this.redraw);
  readonly element = this.scroller.element;

  private scene?: Scene;
  private drawn?: { scene: Scene; first: Pair; blocks: Block[] };
  private cursor: Pair = [0, 0];
  /** Where the next draw brings the cursor, if it is out of view. */
  private revealing?: "edge" | "centre";
  private total: Pair = [0, 0];
  private fit: Pair = [1, 1];

  constructor(private readonly reporter: Reporter) {
    this.element.setAttribute("role", "application");
    this.element.setAttribute("aria-label", "Grid. The arrow keys move through the cells.");
    this.element.addEventListener("keydown", this.press.bind(this));
    new ResizeObserver(this.redraw).observe(this.element);
  }

  show(scene: Scene): void {
    this.scene = scene;
    this.redraw();
  }

  /** The index must lie in the slice of the scene that is shown. */
  goTo(index: number[]): void {
    const axes = this.scene?.sources.at(-1)?.axes ?? [];
    const [rows, columns] = groupsOf(this.scene);
    this.moveCursor([positionOf(axes, rows, index), positionOf(axes, columns, index)], "centre");
    this.element.focus();
  }

  private moveCursor(cursor: Pair, how: Grid["revealing"] = "edge"): void {
    this.cursor = cursor;
    this.revealing = how;
    this.redraw();
  }

  private press(event: KeyboardEvent): void {
    const [[row, column], far] = [this.cursor, event.ctrlKey || event.metaKey];
    const moves: Partial<Record<string, Pair>> = {
      ArrowUp: [row - 1, column],
      ArrowDown: [row + 1, column],
      ArrowLeft: [row, column - 1],
      ArrowRight: [row, column + 1],
      PageUp: [row - this.fit[0], column],
      PageDown: [row + this.fit[0], column],
      Home: [far ? 0 : row, 0],
      End: [far ? Infinity : row, Infinity],
    };
    const move = moves[event.key];
    if (move) {
      event.preventDefault();
      this.moveCursor(this.inside(move));
    }
  }

  private inside([row, column]: Pair): Pair {
    return [clamp(row, 0, this.total[0] - 1), clamp(column, 0, this.total[1] - 1)];
  }

  private async draw(): Promise<void> {
    const { scene, scroller } = this;
    if (!scene || !this.element.clientHeight) {
      return;
    }
    const widths = this.measure(scene);
    const [follows, first] = [this.revealing, this.reveal()];
    // Only whole cells, because a clipped number reads as another number.
    const groups = groupsOf(scene).map((axes, side) => ({ axes, start: first[side], count: this.fit[side] }));
    try {
      const blocks = await Promise.all(scene.sources.map(({ subject }) => read(subject, groups, true)));
      if (String(first) !== String(this.drawn?.first)) {
        this.reporter.point("");
      }
      this.drawn = { scene, first, blocks };
      const tables = scene.sources.map((source, at) =>
        pane(source, this.table(scene, source, blocks[at], first, widths)),
      );
      fill(scroller.window, ...tables);
      const range = heatRange(scene);
      const kind = range[0] >= 0 ? "hot" : range[1] <= 0 ? "cold" : "both";
      this.reporter.legend(...(blocks[0]?.numbers ? ramp(kind, range) : []));
      this.reporter.fail();
      if (follows) {
        this.point(this.cursor);
      }
    } catch (error) {
      this.reporter.fail(error);
    }
  }

  /** Gives the width of the row labels and of a cell. */
  private measure(scene: Scene): Pair {
    const [rows, columns] = groupsOf(scene);
    const longest = (group: number[]) => Math.max(...scene.sources.map(({ axes }) => lengthOf(axes, group)));
    const labelWidth = (group: number[]) =>
      Math.max(...scene.sources.map(({ sample }) => group.map((axis) => sample.shape[axis]).join(", ").length));
    const dtype = scene.sources[0]?.sample.dtype ?? "";
    const digits = Math.max(...[scene.low, scene.high].map((end) => end.toFixed().length));
    const room = (paneSize(this.element, scene).width / longest(columns) - 40) / CHARACTER - labelWidth(rows);
    const forNumbers = dtype.includes("int") ? Math.max(digits, 3) : scene.low < 0 ? 9 : 8;
    const characters = dtype === "string" ? clamp(room, 14, 120) : forNumbers;
    const [label = 0, cell = 0] = [labelWidth(rows), Math.max(characters, labelWidth(columns))].map((count) =>
      Math.ceil(count * CHARACTER + PADDING),
    );
    this.total = [longest(rows), longest(columns)];
    this.scroller.resize(this.total, [ROW_HEIGHT, cell], () => {
      const { width, height } = paneSize(this.element, scene);
      this.fit = [
        clamp(Math.floor(height / ROW_HEIGHT) - 1, 1, 120),
        clamp(Math.floor((width - label) / cell), 1, 120),
      ];
      return this.fit;
    });
    this.cursor = this.inside(this.cursor);
    return [label, cell];
  }

  private reveal(): Pair {
    const { scroller, cursor, fit } = this;
    const place = (side: 0 | 1) => {
      const nearest = clamp(scroller.first[side], cursor[side] - fit[side] + 1, cursor[side]);
      const centres = this.revealing === "centre" && nearest !== scroller.first[side];
      return centres ? cursor[side] - Math.floor(fit[side] / 2) : nearest;
    };
    if (this.revealing) {
      scroller.moveTo([place(0), place(1)]);
      this.revealing = undefined;
    }
    return [...scroller.first];
  }

  private table(scene: Scene, source: Source, block: Block | undefined, first: Pair, [label, cell]: Pair): Element {
    const [height = 0, width = 0] = block?.shape ?? [];
    if (!block || lengthOf(source.axes, groupsOf(scene).flat()) === 0) {
      return html("p", { class: "note" }, "No elements.");
    }
    const [rows, columns] = groupsOf(scene);
    const heading = (scope: string, group: number[], position: number) => {
      const index = indexAt(source.axes, [group, position]);
      return html("th", { scope }, group.map((axis) => index[axis]).join(", "));
    };
    const range = heatRange(scene);
    const lines = sequence(height).map((row) => {
      const cells = sequence(width).map((column) => {
        const made = cellOf(source, block, row * width + column, range);
        return this.wired(made, [first[0] + row, first[1] + column]);
      });
      return html("tr", {}, heading("row", rows, first[0] + row), ...cells);
    });
    const corner = html("th");
    const head = html("tr", {}, corner, ...sequence(width, first[1]).map((column) => heading("col", columns, column)));
    const table = html("table", {}, html("thead", {}, head), html("tbody", {}, ...lines));
    corner.style.width = `${String(label)}px`;
    table.style.width = `${String(label + width * cell)}px`;
    return table;
  }

  private wired(cell: HTMLElement, place: Pair): HTMLElement {
    cell.classList.toggle("cursor", String(place) === String(this.cursor));
    cell.addEventListener("pointermove", () => {
      this.point(place);
    });
    cell.addEventListener("click", () => {
      this.moveCursor(place);
    });
    return cell;
  }

  private point([row, column]: Pair): void {
    if (!this.drawn) {
      return;
    }
    const { scene, first, blocks } = this.drawn;
    const [rows, columns] = groupsOf(scene);
    const text = reading(scene, (source, at) => {
      const [height = 0, width = 0] = blocks[at]?.shape ?? [];
      if (row - first[0] >= height || column - first[1] >= width) {
        return "no such element";
      }
      const value = exactText(source, blocks[at], (row - first[0]) * width + column - first[1]);
      return `[${indexAt(source.axes, [rows, row], [columns, column]).join(", ")}] = ${value}`;
    });
    this.reporter.point(text);
  }
}

function groupsOf(scene: Scene | undefined): [number[], number[]] {
  return [axesWith(scene?.roles ?? [], "rows"), axesWith(scene?.roles ?? [], "columns")];
}

function cellOf({ sample }: Source, block: Block, at: number, range: [number, number]): HTMLElement {
  const [value, text] = [block.numbers?.[at], block.text?.[at]];
  if (block.stored?.[at] === 0) {
    return sample.form === "ragged" ? html("td", { class: "absent" }) : html("td", { class: "implied" }, "·");
  }
  if (value === undefined) {
    return html("td", { class: "text" }, text?.replace(/\r?\n/g, "↵"));
  }
  if (!Number.isFinite(value)) {
    return html("td", { class: Number.isNaN(value) ? "nan" : "inf" }, rounded(value));
  }
  const warmth = heat(value, range);
  const cell = html(
    "td",
    { class: warmth < 0 ? "cold" : "hot" },
    /int|bool/.test(sample.dtype) ? text : rounded(value),
  );
  cell.style.setProperty("--heat", String(Math.abs(warmth)));
  return cell;
}

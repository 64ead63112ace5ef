/** Scroll bars over more rows and columns than a browser can lay out. It counts in cells, and draws none. */

import { clamp, html } from "./dom.js";

export type Pair = [row: number, column: number];

const MAX_PIXELS = 4_000_000;
const SIDES = [0, 1] as const;

export class Scroller {
  readonly window = html("div", { class: "panes window" });
  private readonly extent = html("div", {}, this.window);
  readonly element = html("div", { class: "view scroller", tabindex: 0 }, this.extent);

  first: Pair = [0, 0];
  private last: Pair = [0, 0];
  private cell: Pair = [1, 1];
  /** Where we put the bars. Reading `first` back from them would round it. */
  private placed: Pair = [0, 0];
  private wheeled: Pair = [0, 0];

  constructor(private readonly moved: () => void) {
    this.element.addEventListener("scroll", () => {
      const now: Pair = [this.element.scrollTop, this.element.scrollLeft];
      for (const side of SIDES.filter((side) => now[side] !== this.placed[side])) {
        this.first[side] = clamp(
          Math.round((now[side] / (this.travel(side) || 1)) * this.last[side]),
          0,
          this.last[side],
        );
        this.placed[side] = now[side];
        moved();
      }
    });
    this.element.addEventListener("wheel", this.wheel.bind(this), { passive: false });
  }

  /** `visible` says how many cells fit. The bars take room from it, so it is asked again once they are there. */
  resize(total: Pair, cell: Pair, visible: () => Pair): void {
    this.cell = cell;
    for (let pass = 0; pass < 2; pass++) {
      const fit = visible();
      this.last = [Math.max(total[0] - fit[0], 0), Math.max(total[1] - fit[1], 0)];
      this.extent.style.height = `calc(100% + ${String(this.travel(0))}px)`;
      this.extent.style.width = `calc(100% + ${String(this.travel(1))}px)`;
    }
    this.window.style.height = `${String(this.element.clientHeight)}px`;
    this.window.style.width = `${String(this.element.clientWidth)}px`;
    if (SIDES.some((side) => this.first[side] > this.last[side]) || this.element.scrollTop !== this.placed[0]) {
      this.moveTo(this.first);
    }
  }

  moveTo(first: Pair): void {
    this.first = [clamp(first[0], 0, this.last[0]), clamp(first[1], 0, this.last[1])];
    const [top, left] = SIDES.map((side) => (this.first[side] / (this.last[side] || 1)) * this.travel(side));
    this.element.scrollTo({ top, left });
    this.placed = [this.element.scrollTop, this.element.scrollLeft];
  }

  private travel(side: 0 | 1): number {
    return Math.min(this.last[side] * this.cell[side], MAX_PIXELS);
  }

  /** On a compressed bar, one notch would pass over thousands of rows. */
  private wheel(event: WheelEvent): void {
    event.preventDefault();
    const delta: Pair = event.shiftKey ? [0, event.deltaX || event.deltaY] : [event.deltaY, event.deltaX];
    const first: Pair = [...this.first];
    for (const side of SIDES) {
      this.wheeled[side] += delta[side];
      first[side] += Math.trunc(this.wheeled[side] / this.cell[side]);
      this.wheeled[side] %= this.cell[side];
    }
    this.moveTo(first);
    this.moved();
  }
}

/** Builds elements. Strings become text nodes, so nothing in a tensor can become markup. */

type Child = Node | string | false | undefined;
type Attributes = Record<string, string | number>;

function filled<Made extends Element>(made: Made, attributes: Attributes, children: Child[]): Made {
  for (const [name, value] of Object.entries(attributes)) {
    made.setAttribute(name, String(value));
  }
  fill(made, ...children);
  return made;
}

export function fill(parent: Element, ...children: Child[]): void {
  parent.replaceChildren(...children.filter((child) => child !== false && child !== undefined));
}

export function html<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** `key` names a control across redraws; see `keepingFocus`. */
export function button(key: string, label: string, action: () => void, attributes: Attributes = {}): HTMLButtonElement {
  const made = html("button", { "data-key": key, ...attributes }, label);
  made.addEventListener("click", action);
  return made;
}

export function dropdown<Value extends string>(
  label: string,
  options: (readonly [Value, string])[],
  chosen: Value,
  choose: (value: Value) => void,
): HTMLSelectElement {
  const items = options.map(([value, text]) => html("option", { value }, text));
  const made = html("select", { "data-key": label, "aria-label": label }, ...items);
  made.value = chosen;
  made.addEventListener("change", () => {
    choose(made.value as Value);
  });
  return made;
}

export function keepingFocus(redraw: () => void): void {
  const key = document.activeElement?.getAttribute("data-key");
  redraw();
  [...document.querySelectorAll<HTMLElement>("[data-key]")].find((control) => control.dataset.key === key)?.focus();
}

/** Runs `task` again when it is done, however often it was asked for meanwhile, so that requests never pile up. */
export function coalesced(task: () => Promise<void>): () => void {
  let [asked, isRunning] = [0, false];
  async function run(): Promise<void> {
    isRunning = true;
    try {
      for (let done = 0; done < asked;) {
        done = asked;
        await task();
      }
    } finally {
      isRunning = false;
    }
  }
  return () => {
    asked++;
    if (!isRunning) {
      void run();
    }
  };
}

export function clamp(value: number, least: number, most: number): number {
  return Math.max(least, Math.min(value, most));
}

export function sequence(count: number, first = 0): number[] {
  return Array.from({ length: Math.max(count, 0) }, (_, offset) => first + offset);
}

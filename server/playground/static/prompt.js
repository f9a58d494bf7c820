// The prompt's box, which highlights the passages that an answer's values came from.

import { element } from "./dom.js";

export class Prompt {
  #root;
  #mirror;
  #input;
  #source = null;
  #passages = [];

  constructor(root) {
    this.#root = root;
    this.#mirror = root.querySelector(".mirror");
    this.#input = root.querySelector("textarea");
    this.#input.addEventListener("input", () => this.#paint());
  }

  /** `passages` are places in `source`. They show only while the box holds that text. */
  highlight(source = null, passages = []) {
    this.#source = source;
    this.#passages = passages;
    this.#paint();
  }

  /** Makes one passage stand out, or none, and scrolls the box to it. The page stays where it is. */
  select(passage) {
    this.#paint(passage);
    const mark = this.#mirror.querySelector(".selected");
    if (mark) this.#root.scrollTop = mark.offsetTop - this.#root.clientHeight / 3;
  }

  #paint(selected = null) {
    const text = this.#input.value;
    const passages = text === this.#source ? this.#passages : [];
    // Passages may overlap, so the text is cut at every edge.
    const edges = new Set([0, ...passages.flatMap(({ start, end }) => [start, end])]);
    const starts = [...edges].sort((a, b) => a - b);
    const pieces = starts.map((start, index) => {
      const piece = text.slice(start, starts[index + 1]);
      const covers = (passage) => passage && passage.start <= start && start < passage.end;
      if (!passages.some(covers)) return piece;
      return element("mark", { className: covers(selected) ? "selected" : "" }, piece);
    });
    // A last line that is empty has no height of its own.
    this.#mirror.replaceChildren(...pieces, "\n");
  }
}

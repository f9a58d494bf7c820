// The constraint's editor: line numbers, colour, and a refusal shown at its place.

import { element, withCode } from "./dom.js";
import { TOKEN } from "./json.js";

// Past this many characters, colouring on each keystroke would make typing lag.
const COLOUR_LIMIT = 30_000;

export class Editor {
  #mirror;
  #input;
  #isJson = false;

  constructor(root) {
    this.#mirror = root.querySelector(".mirror");
    this.#input = root.querySelector("textarea");
    this.#input.addEventListener("input", () => this.paint());
    // The reason covers the lines below it.
    this.#input.addEventListener("pointerdown", () => this.#mirror.querySelector(".reason")?.remove());
  }

  show(text, { placeholder, isJson = false, disabled = false }) {
    Object.assign(this.#input, { value: text, placeholder, disabled });
    this.#isJson = isJson;
    this.paint();
    this.#mirror.parentElement.scrollTop = 0;
  }

  /** Redraws the text, without any refusal. */
  paint() {
    const text = this.#input.value;
    const inColour = this.#isJson && text.length < COLOUR_LIMIT;
    const lines = document.createDocumentFragment();
    for (const line of text.split("\n")) {
      lines.append(element("div", { className: "line" }, ...(inColour ? coloured(line) : [line])));
    }
    this.#mirror.replaceChildren(lines);
    this.#input.ariaInvalid = null;
  }

  /** Marks `place` as far as its first line goes, and shows the reason under it. */
  refuse(reason, { start, end }) {
    const text = this.#input.value;
    const linesBefore = text.slice(0, start).split("\n");
    const line = this.#mirror.children[linesBefore.length - 1];
    const from = linesBefore.at(-1).length;
    const to = from + end - start;
    const shown = line.textContent;
    const note = element("div", { className: "reason" }, ...withCode(reason));

    line.replaceChildren(shown.slice(0, from), element("mark", {}, shown.slice(from, to)), shown.slice(to));
    line.after(note);
    this.#input.ariaInvalid = "true";
    this.#input.setSelectionRange(start, start);
    this.#input.focus({ preventScroll: true });
    note.scrollIntoView({ block: "nearest" });
  }
}

function* coloured(line) {
  let done = 0;
  for (const { 0: token, index } of line.matchAll(TOKEN)) {
    yield line.slice(done, index);
    done = index + token.length;
    yield element("span", { className: classOf(token, line[done]) }, token);
  }
  yield line.slice(done);
}

function classOf(token, next) {
  if (token[0] === '"') return next === ":" ? "key" : "string";
  return "{}[],:".includes(token) ? "punctuation" : "literal";
}

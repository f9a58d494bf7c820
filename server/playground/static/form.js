// The request's form. An edit to an example starts a draft, and nothing but an edit ever changes a draft.

import { $, element } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { Images } from "./images.js";
import { Prompt } from "./prompt.js";
import { load, save } from "./storage.js";

const KINDS = {
  json: { placeholder: "Paste a JSON Schema", isJson: true },
  regex: { placeholder: "A pattern that the whole answer must match" },
  choice: { placeholder: "One option a line" },
  grammar: { placeholder: "EBNF or GBNF, starting at the rule root, or Lark" },
  none: { placeholder: "No constraint: the model answers freely", disabled: true },
};
const SETTINGS = { temperature: "value", limit: "value", strict: "checked", quotes: "checked" };

export class Form {
  root = $("#request");
  inputs = this.root.elements;
  editor = new Editor($("#editor"));
  prompt = new Prompt($("#prompt"));
  #images = new Images(() => save(`images-${this.#saveDraft().name}`, this.#images.list));
  #examples = EXAMPLES.map(({ constraint, ...example }) => ({
    ...example,
    constraints: { [example.kind]: constraint },
    images: [],
  }));
  // Images are stored apart, so that typing doesn't write them again, and a large one costs no text.
  #drafts = (load("drafts") ?? []).map((draft) => ({ ...draft, images: load(`images-${draft.name}`) ?? [] }));
  #current;
  #onOpen;

  /** `onOpen` is called when an example or a draft takes the form's place. */
  constructor(onOpen) {
    this.#onOpen = onOpen;
    const settings = load("settings") ?? {};
    for (const name in settings) this.inputs[name][SETTINGS[name]] = settings[name];
    this.root.addEventListener("input", ({ target }) => this.#edited(target.name));
    const last = load("current");
    this.#open(this.#all.find(({ name }) => name === last) ?? this.#examples[0]);
  }

  read() {
    const { system, prompt, kind, constraint, strict, quotes, temperature, limit } = this.inputs;
    return {
      system: system.value,
      prompt: prompt.value,
      images: this.#images.list,
      kind: kind.value,
      constraint: constraint.value,
      strict: strict.checked,
      quotes: quotes.checked,
      temperature: temperature.valueAsNumber,
      limit: limit.valueAsNumber || null,
    };
  }

  get #all() {
    return [...this.#examples, ...this.#drafts];
  }

  #edited(name) {
    if (name in SETTINGS) {
      const entries = Object.entries(SETTINGS).map(([name, property]) => [name, this.inputs[name][property]]);
      save("settings", Object.fromEntries(entries));
    } else if (name === "kind") {
      this.#showConstraint();
      if (this.#drafts.includes(this.#current)) this.#saveDraft();
    } else if (name) {
      this.#saveDraft();
    }
  }

  #saveDraft() {
    if (!this.#drafts.includes(this.#current)) {
      this.#drafts.push({ ...this.#current, name: `Draft ${this.#drafts.length + 1}` });
      this.#choose(this.#drafts.at(-1));
    }
    const { system, prompt, images, kind, constraint } = this.read();
    const constraints = { ...this.#current.constraints, [kind]: constraint };
    Object.assign(this.#current, { system, prompt, images, kind, constraints });
    save("drafts", this.#drafts.map(({ images, ...text }) => text));
    return this.#current;
  }

  #open(entry) {
    this.#choose(entry);
    this.inputs.system.value = entry.system ?? "";
    this.inputs.prompt.value = entry.prompt;
    this.inputs.kind.value = entry.kind;
    this.#images.show(entry.images);
    this.prompt.highlight();
    this.#showConstraint();
    this.#onOpen();
  }

  #choose(chosen) {
    this.#current = chosen;
    save("current", chosen.name);
    const buttons = $("#examples").children;
    for (const [index, entry] of this.#all.entries()) {
      const onclick = () => this.#open(entry);
      if (!buttons[index]) $("#examples").append(element("button", { type: "button", onclick }, entry.name));
      buttons[index].ariaPressed = entry === chosen;
    }
  }

  #showConstraint() {
    const kind = this.inputs.kind.value;
    this.editor.show(this.#current.constraints[kind] ?? "", KINDS[kind]);
  }
}

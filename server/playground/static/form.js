// The request's form. An edit to an example starts a draft, and nothing but an edit ever changes a draft.

import { Attachments } from "./attachments.js";
import { $, element } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { Prompt } from "./prompt.js";
import { forget, load, save } from "./storage.js";

const KINDS = {
  json: { placeholder: "Paste a JSON Schema", isJson: true },
  regex: { placeholder: "A pattern that the whole answer must match" },
  choice: { placeholder: "One option a line" },
  grammar: { placeholder: "EBNF or GBNF, starting at the rule root, or Lark" },
  none: { placeholder: "No constraint: the model answers freely", disabled: true },
};
const SETTINGS = { temperature: "value", limit: "value", strict: "checked", quotes: "checked" };

/**
 * Its events: `open` when an example or a draft fills the form, `fork` when an edit starts a draft, `delete`
 * before the open draft goes, and `edit` after any other change. Each has the entry's `name` in its `detail`.
 */
export class Form extends EventTarget {
  root = $("#request");
  inputs = this.root.elements;
  editor = new Editor($("#editor"));
  prompt = new Prompt($("#prompt"));
  #attachments = new Attachments(() => {
    save(`attachments-${this.#saveDraft().name}`, this.#attachments.list);
    this.#announce("edit");
  });
  #examples = EXAMPLES.map(({ constraint, ...example }) => ({
    ...example,
    constraints: { [example.kind]: constraint },
    attachments: [],
  }));
  // Attachments are stored apart, so that typing doesn't write them again, and a large one costs no text.
  #drafts = (load("drafts") ?? []).map((draft) => ({ ...draft, attachments: load(`attachments-${draft.name}`) ?? [] }));
  /** The adapter's name, or "" for the base model. It is known before the server has listed its adapters. */
  #adapter = load("adapter") ?? "";
  #current;

  constructor() {
    super();
    const settings = load("settings") ?? {};
    for (const name in settings) this.inputs[name][SETTINGS[name]] = settings[name];
    this.root.addEventListener("input", ({ target }) => this.#edited(target.name));
    $("#delete-draft").addEventListener("click", () => this.#deleteDraft());
  }

  openLast() {
    const last = load("current");
    this.#open(this.#all.find(({ name }) => name === last) ?? this.#examples[0]);
  }

  /** Offers what the server has: its adapters' names, and whether its model takes images. */
  offer(adapters, takesImages) {
    this.#attachments.takesImages = takesImages;
    if (!adapters.includes(this.#adapter)) this.#adapter = "";
    const { adapter: picker } = this.inputs;
    picker.replaceChildren(new Option("None", ""), ...adapters.map((name) => new Option(name, name)));
    picker.value = this.#adapter;
    picker.parentElement.hidden = !adapters.length;
    this.#announce("edit");
  }

  read() {
    const { system, prompt, kind, constraint, strict, quotes, temperature, limit } = this.inputs;
    return {
      adapter: this.#adapter,
      system: system.value,
      prompt: prompt.value,
      attachments: this.#attachments.list,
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

  #announce(type, more) {
    this.dispatchEvent(new CustomEvent(type, { detail: { name: this.#current.name, ...more } }));
  }

  #edited(name) {
    if (name in SETTINGS) {
      const entries = Object.entries(SETTINGS).map(([name, property]) => [name, this.inputs[name][property]]);
      save("settings", Object.fromEntries(entries));
    } else if (name === "adapter") {
      save("adapter", (this.#adapter = this.inputs.adapter.value));
    } else if (name === "kind") {
      this.#showConstraint();
      if (this.#drafts.includes(this.#current)) this.#saveDraft();
    } else if (name) {
      this.#saveDraft();
    }
    this.#announce("edit");
  }

  #saveDraft() {
    if (!this.#drafts.includes(this.#current)) {
      const number = (this.#drafts.at(-1)?.number ?? 0) + 1;
      this.#drafts.push({ ...this.#current, number, name: `Draft ${number}` });
      this.#choose(this.#drafts.at(-1));
      this.#announce("fork");
    }
    const { system, prompt, attachments, kind, constraint } = this.read();
    const constraints = { ...this.#current.constraints, [kind]: constraint };
    Object.assign(this.#current, { system, prompt, attachments, kind, constraints });
    this.#storeDrafts();
    return this.#current;
  }

  #storeDrafts() {
    save("drafts", this.#drafts.map(({ attachments, ...text }) => text));
  }

  #deleteDraft() {
    const { name } = this.#current;
    if (!confirm(`Delete ${name}, with its answer?`)) return;
    this.#announce("delete");
    const place = this.#all.indexOf(this.#current);
    $("#examples").children[place].remove();
    this.#drafts = this.#drafts.filter((draft) => draft !== this.#current);
    this.#storeDrafts();
    for (const part of ["attachments", "answers"]) forget(`${part}-${name}`);
    this.#open(this.#drafts.at(-1) ?? this.#examples[0]);
    $("#examples [aria-pressed=true]").focus();
  }

  #open(entry) {
    const isNew = entry !== this.#current;
    this.#choose(entry);
    this.inputs.system.value = entry.system ?? "";
    this.inputs.prompt.value = entry.prompt;
    this.inputs.kind.value = entry.kind;
    this.#attachments.show(entry.attachments);
    this.#showConstraint();
    this.#announce("open", { isNew });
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
    $("#delete-draft").hidden = !this.#drafts.includes(chosen);
  }

  #showConstraint() {
    const kind = this.inputs.kind.value;
    this.editor.show(this.#current.constraints[kind] ?? "", KINDS[kind]);
  }
}

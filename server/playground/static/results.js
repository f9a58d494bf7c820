// The answers on show. Each example and draft keeps its last ones, and they say when the form has moved on.

import { Answer, verdict } from "./answer.js";
import { $ } from "./dom.js";
import { fieldRows, readFields } from "./fields.js";
import { load, save } from "./storage.js";

/** The form's values as a run remembers them: an attachment's content would fill the storage twice. */
function withoutContent(sent) {
  return { ...sent, attachments: sent.attachments.map(({ url, ...rest }) => ({ ...rest, size: url.length })) };
}

export class Results {
  #form;
  #owner = null;
  /** `{sent, answers}`, or null before the first run. */
  #run = null;

  constructor(form) {
    this.#form = form;
    addEventListener("pagehide", () => this.keep());
  }

  /** Shows what the example or draft of this name last got. */
  open(name) {
    if (name === this.#owner) return this.compareWithForm();
    this.keep();
    this.#owner = name;
    const kept = load(`answers-${name}`);
    this.#show(kept && { sent: kept.sent, answers: kept.answers.map(Answer.restore) });
    if (kept) this.finish(this.#run.answers);
  }

  /** The answers on show go on under a new draft's name. */
  fork(name) {
    this.keep();
    this.#owner = name;
  }

  /** Drops the answers on show, whose draft is deleted. */
  discard() {
    this.#run = null;
  }

  start(sent, answers) {
    this.#show({ sent: withoutContent(sent), answers });
  }

  /** Adds what needs whole answers, if these are still on show. */
  finish(answers) {
    if (answers !== this.#run?.answers) return;
    const [first, second] = answers;
    if (first.usage && second?.usage) {
      Object.assign($("#verdict"), { hidden: false }).replaceChildren(...verdict(first, second));
    } else if (first.evidence) {
      this.#showFields(first, this.#run.sent);
    }
    this.keep();
  }

  keep() {
    if (this.#run) save(`answers-${this.#owner}`, this.#run);
  }

  compareWithForm() {
    if (!this.#run) return;
    const isStale = JSON.stringify(withoutContent(this.#form.read())) !== JSON.stringify(this.#run.sent);
    for (const answer of this.#run.answers) answer.isStale = isStale;
    $("#verdict").classList.toggle("stale", isStale);
  }

  #show(run) {
    this.#run = run;
    this.#form.prompt.highlight();
    $("#verdict").hidden = true;
    $("#answers").replaceChildren(...(run?.answers ?? [new Answer("Answer")]).map((answer) => answer.root));
    this.compareWithForm();
  }

  #showFields(answer, sent) {
    const fields = readFields(answer, sent.prompt);
    if (!fields.length) return;
    const { prompt } = this.#form;
    const touched = fields.filter(({ reason }) => reason).map(({ pointer }) => pointer);
    answer.showFields(fieldRows(fields, sent, (passage) => prompt.select(passage)), touched);
    prompt.highlight(sent.prompt, fields.map(({ passage }) => passage).filter(Boolean));
  }
}

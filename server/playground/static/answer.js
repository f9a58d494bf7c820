// One answer's card: its fields, its tokens with their origins, and what they cost.

import { element, withCode } from "./dom.js";

export class Answer {
  root = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
  text = "";
  evidence = null;
  interventions = [];
  seconds = null;
  usage = null;
  #title;
  #label;
  #error = null;
  #isStale = false;
  #warnings = [];
  #tokens = [];
  #counts = { forced: 0, drafted: 0, sampled: 0 };

  constructor(title, state = "idle", label = "") {
    this.#part("h2").textContent = this.#title = title;
    this.setState(state, label);
  }

  /** From what `toJSON` gave. An answer that was still coming then has been stopped since. */
  static restore({ title, state, label, error, warnings, ...received }) {
    const answer = new Answer(title, state, label);
    answer.#add(received);
    for (const warning of warnings) answer.warn(warning);
    if (error) answer.fail(label, error);
    else if (!answer.ended) answer.setState("cut", "Stopped");
    return answer;
  }

  toJSON() {
    const { text, evidence, interventions, seconds, usage } = this;
    const shown = { title: this.#title, state: this.root.dataset.state, label: this.#label, error: this.#error };
    return { ...shown, warnings: this.#warnings, tokens: this.#tokens, text, evidence, interventions, seconds, usage };
  }

  get ended() {
    return ["complete", "cut"].includes(this.root.dataset.state);
  }

  /** Whether the form has changed since this was asked for. */
  set isStale(isStale) {
    this.#isStale = isStale;
    this.setState(this.root.dataset.state, this.#label);
  }

  setState(state, label) {
    this.root.dataset.state = state;
    this.#label = label;
    const isOutdated = this.#isStale && (this.ended || state === "failed");
    this.root.classList.toggle("stale", isOutdated);
    this.#part(".state").textContent = isOutdated ? "Out of date: run again" : label;
  }

  /** Shows the chunks as they come. `send` starts the request, so that the time includes all of it. */
  async receive(send, { kind, limit }) {
    const started = performance.now();
    let finishReason = null;
    this.setState("streaming", "Generating");
    for await (const { choices, usage } of await send()) {
      const { token_origins: tokens, delta, evidence, interventions, finish_reason } = choices[0] ?? {};
      const seconds = (performance.now() - started) / 1000;
      this.#add({ tokens, text: delta?.content, evidence, interventions, seconds, usage });
      finishReason = finish_reason ?? finishReason;
    }
    if (finishReason === "stop") return this.setState("complete", kind === "none" ? "Complete" : "✓ Valid");
    this.setState("cut", "Cut off");
    this.warn(whyCutOff(this.usage, limit));
  }

  warn(message) {
    this.#warnings.push(message);
    this.#part(".warnings").append(element("li", {}, ...withCode(message)));
  }

  /** Puts `rows` in front of the tokens, with a switch between the two. Rows explain the `touched` pointers. */
  showFields(rows, touched) {
    this.#part(".fields").replaceChildren(rows);
    this.#part(".views").hidden = false;
    this.#part(".sheet").scrollTop = 0;
    for (const note of this.root.querySelectorAll("[data-pointer]")) {
      note.classList.toggle("in-row", touched.includes(note.dataset.pointer));
    }
  }

  fail(label, message) {
    this.#error = message;
    this.setState("failed", label);
    Object.assign(this.#part(".error"), { hidden: false }).replaceChildren(...withCode(message));
  }

  #add({ tokens = [], text, evidence, interventions = [], seconds, usage }) {
    if (tokens.length) this.#addTokens(tokens);
    this.text += text ?? "";
    this.evidence = evidence ?? this.evidence;
    for (const intervention of interventions) this.#addIntervention(intervention);
    if (seconds) this.#setFigure("time", `${(this.seconds = seconds).toFixed(2)} s`);
    if (usage) this.#showUsage((this.usage = usage));
  }

  #addIntervention(intervention) {
    const { pointer, reason } = intervention;
    const note = element("li", {}, element("code", {}, pointer || "The answer"), `: ${reason}`);
    note.dataset.pointer = pointer;
    this.interventions.push(intervention);
    this.#part(".warnings").append(note);
  }

  #addTokens(tokens) {
    const sheet = this.#part(".sheet");
    const following = sheet.scrollHeight - sheet.scrollTop - sheet.clientHeight < 40;
    for (const token of tokens) {
      const { text, origin, channel } = token;
      const span = element("span", { title: origin }, text);
      span.dataset.origin = origin;
      this.#part(channel === "reasoning" ? ".reasoning" : ".content").append(span);
      this.#counts[origin] += 1;
      this.#tokens.push(token);
    }
    for (const [origin, count] of Object.entries(this.#counts)) {
      Object.assign(this.#part(`.shares .${origin}`), { title: `${count} ${origin}` }).style.flexGrow = count;
    }
    this.#setFigure("tokens", this.#tokens.length);
    if (following) sheet.scrollTop = sheet.scrollHeight;
  }

  #showUsage(usage) {
    const { tokens, passes } = costOf(usage);
    this.#setFigure("tokens", tokens);
    this.#setFigure("passes", passes);
    // A long prompt takes several passes of its own.
    this.#setFigure("saved", Math.max(0, tokens - passes));
  }

  #setFigure(name, value) {
    this.#part(`[data-figure="${name}"]`).textContent = value;
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }
}

function costOf({ completion_tokens: tokens, completion_tokens_details: { forward_passes: passes } }) {
  return { tokens, passes };
}

function whyCutOff({ completion_tokens: tokens, total_tokens: total, completion_tokens_details }, limit) {
  const thinking = completion_tokens_details.reasoning_tokens;
  const cause =
    limit && tokens >= limit
      ? `The answer reached ${limit} tokens. Raise Token limit, or clear it, and run again.`
      : `The prompt and the answer filled the context, at ${total} tokens. Shorten the prompt, or start ` +
        "the server with a higher `--max-context` or `--kv-cache-tokens`.";
  return thinking ? `${cause} Thinking took ${thinking} tokens.` : cause;
}

/** A headline and a sentence on how two finished answers compare. */
export function verdict(...answers) {
  const [fast, plain] = answers.map(({ text, seconds, usage }) => ({ text, seconds, ...costOf(usage) }));
  const same = fast.text === plain.text;
  // Different answers are compared by the token, so that neither wins by saying less.
  const ratio = (plain.seconds / fast.seconds) * (same ? 1 : fast.tokens / plain.tokens);
  const times = Math.max(ratio, 1 / ratio).toFixed(1);
  const pace = times === "1.0" ? "As fast" : `${times}× ${ratio > 1 ? "faster" : "slower"}`;
  const passes = `${fast.passes} forward ${fast.passes === 1 ? "pass" : "passes"} against ${plain.passes}`;
  return [
    element("strong", {}, same ? pace : `${pace} per token`),
    ` ${passes}, for ${same ? "the same" : "a different"} answer.`,
  ];
}

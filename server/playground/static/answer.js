// One answer's card: its fields, its tokens with their origins, and what they cost.

import { element, withCode } from "./dom.js";

const INTERVENTIONS = {
  rewritten: "was put into the schema's format by the server.",
  loop_ended: "kept repeating itself, so the server ended it.",
  closed: "was ended by the server, to fit the token limit.",
  nulled: "was set to null by the server.",
};

export class Answer {
  root = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
  text = "";
  evidence = null;
  seconds = null;
  tokens = null;
  passes = null;
  #counts = { forced: 0, drafted: 0, sampled: 0 };

  constructor(title, state = "idle", label = "") {
    this.#part("h2").textContent = title;
    this.setState(state, label);
  }

  get ended() {
    return ["complete", "cut"].includes(this.root.dataset.state);
  }

  setState(state, label) {
    this.root.dataset.state = state;
    this.#part(".state").textContent = label;
  }

  /** Shows the chunks as they come. `send` starts the request, so that the time includes all of it. */
  async receive(send, { kind, limit }) {
    const started = performance.now();
    let lastUsage = null;
    let finishReason = null;
    this.setState("streaming", "Generating");
    for await (const {
      choices: [choice],
      usage,
    } of await send()) {
      this.#addTokens(choice?.token_origins ?? []);
      this.text += choice?.delta.content ?? "";
      this.evidence = choice?.evidence ?? this.evidence;
      for (const intervention of choice?.interventions ?? []) this.warn(describe(intervention));
      finishReason = choice?.finish_reason ?? finishReason;
      this.seconds = (performance.now() - started) / 1000;
      this.#setFigure("time", `${this.seconds.toFixed(2)} s`);
      if (usage) this.#showUsage((lastUsage = usage));
    }
    if (finishReason === "stop") return this.setState("complete", kind === "none" ? "Complete" : "✓ Valid");
    this.setState("cut", "Cut off");
    this.warn(whyCutOff(lastUsage, limit));
  }

  warn(message) {
    this.#part(".warnings").append(element("li", {}, ...withCode(message)));
  }

  /** Puts `rows` in front of the tokens, with a switch between the two. */
  showFields(rows) {
    this.#part(".fields").replaceChildren(rows);
    this.#part(".views").hidden = false;
    this.#part(".sheet").scrollTop = 0;
  }

  fail(label, message) {
    this.setState("failed", label);
    Object.assign(this.#part(".error"), { hidden: false }).replaceChildren(...withCode(message));
  }

  #addTokens(tokens) {
    const sheet = this.#part(".sheet");
    const following = sheet.scrollHeight - sheet.scrollTop - sheet.clientHeight < 40;
    for (const { text, origin, channel } of tokens) {
      const span = element("span", { title: origin }, text);
      span.dataset.origin = origin;
      this.#part(channel === "reasoning" ? ".reasoning" : ".content").append(span);
      this.#counts[origin] += 1;
    }
    for (const [origin, count] of Object.entries(this.#counts)) {
      Object.assign(this.#part(`.shares .${origin}`), { title: `${count} ${origin}` }).style.flexGrow = count;
    }
    this.#setFigure(
      "tokens",
      Object.values(this.#counts).reduce((sum, count) => sum + count),
    );
    if (following) sheet.scrollTop = sheet.scrollHeight;
  }

  #showUsage({ completion_tokens: tokens, completion_tokens_details: { forward_passes: passes } }) {
    Object.assign(this, { tokens, passes });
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

function describe({ pointer, kind, original }) {
  const subject = pointer ? `\`${pointer}\`` : "The answer";
  return `${subject} ${INTERVENTIONS[kind]}${original ? ` The model wrote \`${original}\`.` : ""}`;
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
export function verdict(fast, plain) {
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

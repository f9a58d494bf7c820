export const $ = (selector) => document.querySelector(selector);

/** Strings among the children become text, never markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** The server's messages put names between backticks. */
export function withCode(message) {
  return message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

const MAX_NAMED = 5;

/** The first few names, each between backticks, and how many more there are. */
export function named(names) {
  const shown = names.slice(0, MAX_NAMED).map((name) => `\`${name}\``);
  return shown.join(", ") + (names.length > MAX_NAMED ? ` and ${names.length - MAX_NAMED} more` : "");
}

let toastTimer = null;

/** Shows a message for about as long as it takes to read. */
export function toast(message) {
  $("#toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), 1500 + 60 * message.length);
}

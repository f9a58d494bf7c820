// What the server did to a value, in words for a person.

const REASONS = {
  rewritten: (original) => `The model wrote ${original}. The server put the same value in the schema's form.`,
  mismatch: (original) => `The model first wrote ${original}, which the schema doesn't allow, and then had to choose.`,
  nulled: (original) =>
    `The model was about to write words that the prompt doesn't have, so the server put null in place of ${original}.`,
  loop_ended: () => "The model kept repeating itself, so the server ended this.",
  closed: () => "The server ended this early, to fit the token limit.",
};

export const reasonFor = ({ kind, original }) => REASONS[kind](original ? `“${original}”` : "something else");

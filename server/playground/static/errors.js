/** Something in the form that keeps it from being sent. */
export class InputError extends Error {
  /** `input` names the form's control. `place` is a `{start, end}` in the constraint's text. */
  constructor(label, message, input, place = null) {
    super(message);
    Object.assign(this, { label, input, place });
  }
}

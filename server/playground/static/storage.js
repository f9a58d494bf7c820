// What outlives a reload, or a visit to another page. It belongs to the tab, and ends with it.

const unsaved = new Set();

export function load(key) {
  try {
    return JSON.parse(sessionStorage.getItem(`formwork-${key}`));
  } catch {
    return null; // The browser's settings forbid storage.
  }
}

export function save(key, value) {
  try {
    sessionStorage.setItem(`formwork-${key}`, JSON.stringify(value));
    unsaved.delete(key);
  } catch {
    unsaved.add(key); // A tab holds about 5 MB, which one photo can exceed.
  }
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});

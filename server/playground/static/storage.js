// What outlives a reload, or a visit to another page. By default it belongs to the tab, and ends with it.

const unsaved = new Set();

export function load(key, area = "sessionStorage") {
  try {
    return JSON.parse(window[area].getItem(`formwork-${key}`));
  } catch {
    return null; // The browser's settings forbid storage.
  }
}

export function save(key, value, area = "sessionStorage") {
  try {
    window[area].setItem(`formwork-${key}`, JSON.stringify(value));
    unsaved.delete(key);
  } catch {
    unsaved.add(key); // A tab holds about 5 MB, which one photo can exceed.
  }
}

export function forget(key) {
  unsaved.delete(key);
  if (load(key) !== null) sessionStorage.removeItem(`formwork-${key}`);
}

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});

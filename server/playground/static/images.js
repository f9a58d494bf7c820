// The prompt's images: dropped, pasted or picked, and sent inline as data URLs.

import { IMAGE_BYTES, IMAGE_FORMATS } from "./constants.js";
import { $, element, toast } from "./dom.js";

const MEDIA_TYPES = IMAGE_FORMATS.map((format) => `image/${format.toLowerCase()}`);

export class Images {
  /** Each is `{name, url}`. The array is replaced on a change, never changed in place. */
  list = [];
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    const picker = Object.assign($("#image-files"), { accept: MEDIA_TYPES.join() });
    $("#add-image").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add([...picker.files]);
      picker.value = "";
    });
    // The whole page takes a drop. Otherwise a near miss would open the file in the page's place.
    document.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    document.addEventListener("drop", (event) => this.#take(event, event.dataTransfer));
    document.addEventListener("paste", (event) => {
      // Office programs copy a picture of the text along with it.
      if (!event.clipboardData.types.includes("text/plain")) this.#take(event, event.clipboardData);
    });
  }

  show(list) {
    this.list = list;
    const thumbnail = (image) => {
      const onclick = () => this.#change(this.list.filter((other) => other !== image));
      const label = `Remove ${image.name}`;
      const picture = element("img", { src: image.url, alt: "" });
      const button = element("button", { type: "button", title: label, ariaLabel: label, onclick }, picture, "×");
      return element("li", {}, button);
    };
    $("#images").replaceChildren(...list.map(thumbnail));
  }

  #take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#add([...files]);
  }

  async #add(files) {
    const refusals = [];
    for (const file of files) {
      try {
        const url = await dataUrlOf(file);
        this.#change([...this.list, { name: file.name, url }]);
      } catch (error) {
        refusals.push(`${file.name} ${error.message}.`);
      }
    }
    if (refusals.length) toast(refusals.join(" "));
  }

  #change(list) {
    this.show(list);
    this.#onChange();
  }
}

async function dataUrlOf(file) {
  if (!MEDIA_TYPES.includes(file.type)) throw new Error(`is not an image in ${IMAGE_FORMATS.join(", ")}`);
  if (file.size > IMAGE_BYTES) throw new Error(`is over the limit of ${IMAGE_BYTES / 2 ** 20} MiB`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("can't be read"));
    reader.readAsDataURL(file);
  });
}

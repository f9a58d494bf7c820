// The prompt's documents and images: dropped, pasted or picked, and sent inline as data URLs.

import { DOCUMENT_SUFFIXES, IMAGE_BYTES, IMAGE_FORMATS } from "./constants.js";
import { $, element, toast } from "./dom.js";

const IMAGE_TYPES = IMAGE_FORMATS.map((format) => `image/${format.toLowerCase()}`);

export class Attachments {
  /** Each is `{name, url, isImage}`. The array is replaced on a change, never changed in place. */
  list = [];
  #takesImages;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.takesImages = false;
    const picker = $("#file-picker");
    $("#add-file").addEventListener("click", () => picker.click());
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

  set takesImages(takesImages) {
    this.#takesImages = takesImages;
    $("#add-file").textContent = takesImages ? "Add document or image" : "Add document";
    $("#file-picker").accept = [...DOCUMENT_SUFFIXES, ...(takesImages ? IMAGE_TYPES : [])].join();
  }

  show(list) {
    this.list = list;
    const chip = (file) => {
      const onclick = () => this.#change(this.list.filter((other) => other !== file));
      const label = `Remove ${file.name}`;
      const face = file.isImage ? element("img", { src: file.url, alt: "" }) : element("span", {}, file.name);
      return element("li", {}, element("button", { type: "button", title: label, ariaLabel: label, onclick }, face, "×"));
    };
    $("#attachments").replaceChildren(...list.map(chip));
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
        const attachment = await this.#read(file);
        this.#change([...this.list, attachment]);
      } catch (error) {
        refusals.push(`${file.name} ${error.message}.`);
      }
    }
    if (refusals.length) toast(refusals.join(" "));
  }

  /** Any file that is not an image is left to the server, which says why where it can't read one. */
  async #read(file) {
    const isImage = file.type.startsWith("image/");
    if (isImage && !this.#takesImages) throw new Error("is an image, and this model takes only text and documents");
    if (isImage && !IMAGE_TYPES.includes(file.type)) throw new Error(`is not in ${IMAGE_FORMATS.join(", ")}`);
    if (file.size > IMAGE_BYTES) throw new Error(`is over the limit of ${IMAGE_BYTES / 2 ** 20} MiB`);
    return { name: file.name, url: await dataUrlOf(file), isImage };
  }

  #change(list) {
    this.show(list);
    this.#onChange();
  }
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("can't be read"));
    reader.readAsDataURL(file);
  });
}

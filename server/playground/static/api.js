// The server's routes. They are relative to the page, so that it works behind a proxy's path prefix.

export const BASE_URL = new URL("v1", document.baseURI).href;

const UNREACHABLE = "The server can't be reached. Check that it is running, and run again.";
const LOST = "The connection to the server was lost before the answer ended. Run again once it is back.";

export class ApiError extends Error {
  constructor(error, status) {
    super(error.message);
    Object.assign(this, { status, code: error.code, pointer: error.pointer, keyword: error.keyword });
  }
}

/** Browsers report a network failure as a TypeError, in words that say nothing to a user. */
const explain = (message) => (error) => {
  throw error instanceof TypeError ? new Error(message) : error;
};

/** A POST where there is a `body`, and otherwise a GET. */
export async function call(route, { key, body, signal }) {
  if (/[^ -~]/.test(key)) throw new ApiError({ message: "An API key has only ASCII characters." }, 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", headers, body, signal };
  const response = await fetch(`${BASE_URL}/${route}`, request).catch(explain(UNREACHABLE));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error ?? { message: `The server answered ${response.status}.` }, response.status);
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(explain(LOST));
  let pending = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error, response.status);
      yield chunk;
    }
  }
  throw new Error(LOST);
}

// Ids, queries and errors reach the page only as text nodes or as URL parameters, and so stay text.

/** How often the page looks whether something that it shows has changed. */
export const REFRESH_MILLISECONDS = 5000;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Return a path with its parameters. A list repeats its name, and what is empty is left out. */
export function address(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const given = pairs.filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Call the API, and return its answer as "json" or as a "blob". An error has a message for people. */
export async function ask(route, parameters = {}, { as = "json", body, signal } = {}) {
  let response;
  try {
    response = await fetch(address(`api/${route}`, parameters), { method: body ? "POST" : "GET", body, signal });
    if (response.ok) return await response[as]();
  } catch (error) {
    signal?.throwIfAborted();
    throw new Error("The server cannot be reached. Check that it is running, and try again.", { cause: error });
  }
  // The token has changed. The page's own address then asks for the new one.
  if (response.status === 401) location.reload();
  const { detail } = await response.json().catch(() => ({}));
  const message = detail ?? `The server failed (error ${response.status}). Try again; its log has the cause.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Show a text or an error in a status line. */
export function say(line, message) {
  if (message?.name === "AbortError") return;
  const text = message instanceof Error ? message.message : message;
  if (line.textContent !== text) line.textContent = text;
  line.classList.toggle("error", message instanceof Error);
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export function clock(seconds) {
  const whole = new Date(1000 * seconds).toISOString().slice(14, 21);
  return seconds < 3600 ? whole.replace(/^0/, "") : `${Math.floor(seconds / 3600)}:${whole}`;
}

export const span = (start, end) => (start === null ? "" : `${clock(start)} to ${clock(end)}`);

export const count = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

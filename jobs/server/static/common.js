// Ids, queries and errors reach the page only as textContent or as URL parameters, and so stay text.

export const byId = (id) => document.getElementById(id);

export function address(path, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `${path}?${new URLSearchParams(given)}`;
}

export async function ask(path, parameters = {}, options = {}) {
  const response = await fetch(address(`api/${path}`, parameters), options);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.detail ?? `The server answered ${response.status}.`), { status: response.status });
}

export const askJson = async (...request) => (await ask(...request)).json();

export function say(element, message) {
  if (message?.name === "AbortError") return;
  element.textContent = message instanceof Error ? message.message : message;
  element.classList.toggle("error", message instanceof Error);
}

export function clock(seconds) {
  const whole = new Date(1000 * seconds).toISOString().slice(14, 21);
  return seconds < 3600 ? whole.replace(/^0/, "") : `${Math.floor(seconds / 3600)}:${whole}`;
}

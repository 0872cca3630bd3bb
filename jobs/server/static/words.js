// Matched words: what the kinds are called, and a text with its marks.
import { clock, element } from "./common.js";

export const KINDS = { speech: "Speech", subtitles: "Subtitles", screen: "On screen" };
// A card has room for few lines, so a passage begins at most so many characters before its first mark.
const LEAD_CHARACTERS = 36;

/** Return a text as nodes, with its `marks` highlighted. They count code points, which a string's indexes do not. */
export function marked(text, marks, from = 0) {
  const characters = [...text];
  const part = (start, end) => characters.slice(start, end).join("");
  const nodes = [];
  let done = from;
  for (const [start, end] of marks.toSorted(([a], [b]) => a - b)) {
    if (end <= done || start >= characters.length) continue;
    nodes.push(part(done, Math.max(done, start)), element("mark", {}, part(Math.max(done, start), end)));
    done = end;
  }
  return [...nodes, part(done)];
}

/** Return a passage as a button for a card. `play` is called with its start. */
export function passageButton({ kind, start, text, marks }, play) {
  const firstMark = marks[0]?.[0] ?? 0;
  const cut = Math.max(0, firstMark - LEAD_CHARACTERS);
  // Not every script has spaces, so without one the cut stays where it is.
  const from = cut && cut + 1 + [...text].slice(cut, firstMark).indexOf(" ");
  const words = element("span", { className: "words", dir: "auto" }, from ? "…" : "", ...marked(text, marks, from));
  const source = element("span", { className: "kind" }, `${KINDS[kind]}, ${clock(start)} `);
  return element("button", { className: "passage", title: text, onclick: () => play(start) }, source, words);
}

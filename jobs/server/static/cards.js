// The card of a hit or of a moment, and the marks of moments on a strip.
import { address, ask, byId, clock, element, save, say, span } from "./common.js";
import { filterBy, searchLike } from "./form.js";

// A longer value is a description, which no other video shares.
const MAX_FILTER_CHARACTERS = 200;

/** Return a card. `play` is called with the hit when its picture is pressed. */
export function card(hit, play) {
  const item = byId("card").content.firstElementChild.cloneNode(true);
  const part = (name) => item.querySelector(`.${name}`);
  const name = hit.shot ?? hit.video;
  part("name").textContent = part("name").title = name;
  part("span").textContent = span(hit.start, hit.end);
  part("score").textContent = hit.score.toFixed(3);
  part("picture").append(thumbnail(hit));
  part("picture").ariaLabel = `Play ${name} from ${clock(hit.opens_at)}`;
  part("picture").onclick = () => play(hit);
  part("like").onclick = () => searchLike(hit.video, hit.shown_at);
  offerClip(item, hit);
  part("metadata").append(...Object.entries(hit.metadata ?? {}).map(metadataLine));
  return item;
}

/** Have a card's button download the span of a hit or a moment. */
export function offerClip(item, hit) {
  const button = item.querySelector(".clip");
  button.disabled = hit.start === null || !hit.version;
  button.title = button.disabled
    ? "Its file or its times are unknown."
    : `Download ${span(hit.start, hit.end)} as an MP4`;
  button.onclick = () => downloadClip(hit, button, item.querySelector(".problem"));
}

/** Return a mark for each moment, placed on a strip that runs from `start` to `end`. */
export function marks(moments, start, end, play) {
  const percent = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  return moments.map((moment) => {
    const title = `Moment ${span(moment.start, moment.end)}`;
    // By keyboard they are reached as cards in the player.
    const mark = element("button", { className: "mark", title, tabIndex: -1, onclick: () => play(moment) });
    Object.assign(mark.style, { left: percent(moment.start - start), width: percent(moment.end - moment.start) });
    return mark;
  });
}

function thumbnail({ video, version, shown_at }) {
  const parameters = { video, version, time: shown_at };
  const picture = element("img", { alt: "", loading: "lazy", src: address("api/thumbnail", parameters) });
  // An image does not tell why it failed, so the server is asked.
  picture.onerror = async () => {
    const cause = await ask("thumbnail", parameters, { as: "blob" }).then(
      () => "search again",
      ({ message }) => message,
    );
    picture.replaceWith(element("span", {}, `No picture: ${cause}`));
  };
  return picture;
}

async function downloadClip({ video, version, start, end }, button, problem) {
  if (button.ariaBusy) return;
  const label = button.textContent;
  Object.assign(button, { ariaBusy: "true", textContent: "Cutting…" });
  say(problem, "");
  try {
    const clip = await ask("clip", { video, version, start, end }, { as: "blob" });
    save(clip, `${video.slice(-50)}_${start.toFixed(1)}-${end.toFixed(1)}.mp4`);
  } catch (error) {
    say(problem, error);
  }
  Object.assign(button, { ariaBusy: null, textContent: label });
}

function metadataLine([column, cell]) {
  const values = valuesIn(cell).map((value) => {
    // A test cannot name a column that has one of its own signs in it.
    if (/[<>=]|!$/.test(column) || value.length > MAX_FILTER_CHARACTERS) return element("span", {}, value);
    const test = `${column}=${/^[<>="']/.test(value) ? `"${value}"` : value}`;
    return element("button", { title: `Show only ${test}`, onclick: () => filterBy(test) }, value);
  });
  return element("div", {}, element("dt", {}, column), element("dd", {}, ...values));
}

/** Return the items of a cell that is a JSON list, as the server's tests see them, and otherwise the cell alone. */
function valuesIn(cell) {
  try {
    if (!cell.startsWith("[")) return [cell];
    return JSON.parse(cell)
      .filter((item) => item !== null && item !== "")
      .map((item) => (typeof item === "string" ? item : JSON.stringify(item)));
  } catch {
    return [cell];
  }
}

// The query and its choices: drawing them from the state, and changing the state when the visitor uses them.
import { address, byId, clock, element, say } from "./common.js";
import { queryImage } from "./images.js";
import * as state from "./state.js";

const BOXES = ["q", "then", "within"];
const LISTS = ["show", "model", "head", "rerank", "top"];
const PAGE_SIZES = [state.PAGE_SIZE, 96, 300, state.MAX_HITS].map(String);

let offered = { model: [], head: [], rerank: [] };
// A box is written only when its value in the state changes, so that what is being typed stays.
let drawnTexts = null;
let previewAddress = "";

/** Take the lists' choices from the answer of /api/store. */
export function offerChoices({ searchable, features, heads }) {
  // Features of one model and its weights are offered together first, and then each alone.
  const all = [...searchable, ...features.filter((feature) => feature.videos)];
  const names = (items) => [...new Set(items.map((item) => item.name))];
  const byText = names(all.filter((feature) => feature.text));
  offered = { model: [...new Set([...byText, ...names(all)])], head: names(heads), rerank: byText };
}

export function drawForm() {
  const now = state.current();
  for (const name of BOXES) {
    const isTypedAhead = !drawnTexts && byId(name).value;
    if (!isTypedAhead && now[name] !== drawnTexts?.[name]) byId(name).value = now[name];
  }
  drawnTexts = now;
  drawList("show", ["videos", "moments"], state.showsMoments(now) ? "moments" : "videos");
  drawList("model", now.head ? [""] : offered.model, now.head ? "" : now.model || (offered.model[0] ?? ""));
  drawList("head", ["", ...offered.head], now.head);
  drawList("rerank", ["", ...offered.rerank], now.rerank);
  drawList("top", [...new Set([...PAGE_SIZES, now.top || PAGE_SIZES[0]])], now.top || PAGE_SIZES[0]);
  for (const option of byId("head").options) {
    option.disabled = now.like ? state.findsMoments(option.value) : Boolean(now.then) && state.ranksVideos(option.value);
  }
  byId("head").parentElement.hidden = !offered.head.length && !now.head;
  drawDisabled();
  byId("chips").replaceChildren(...queryChips(now), ...now.where.map(filterChip));
}

function drawList(name, values, chosen) {
  const options = values.map((value) => new Option(value || (name === "model" ? "the head's" : "none"), value));
  if (!values.includes(chosen)) options.push(new Option(`${chosen} (unknown)`, chosen));
  // An open list closes if its options are replaced.
  const texts = (list) => JSON.stringify([...list].map((option) => option.text));
  if (texts(options) !== texts(byId(name).options)) byId(name).replaceChildren(...options);
  byId(name).value = chosen;
}

function drawDisabled() {
  const reasons = state.inapplicable(state.current());
  if (byId("then").value.trim()) delete reasons.within;
  for (const name of [...BOXES, ...LISTS]) {
    byId(name).disabled = name in reasons;
    byId(name).title = name in reasons ? `This does not apply: ${reasons[name]}.` : "";
  }
}

function queryChips({ like, time, image }) {
  URL.revokeObjectURL(previewAddress);
  const file = state.entry().image;
  previewAddress = image && file ? URL.createObjectURL(new Blob([file.bytes], { type: file.type })) : "";
  if (!like && !image) return [];
  const src = like ? address("api/thumbnail", { video: like, time }) : previewAddress;
  const preview = src ? element("img", { src, alt: "", onerror: () => preview.remove() }) : "";
  const label = like ? `More like ${like}${time && ` at ${clock(Number(time))}`}` : image;
  return [chip(label, state.NO_QUERY, preview)];
}

const filterChip = (test) => chip(test, { where: state.current().where.filter((other) => other !== test) });

function chip(label, removal, picture = "") {
  const remove = element("button", { type: "button", ariaLabel: `Remove ${label}` }, "×");
  remove.onclick = () => {
    state.go(removal);
    byId("q").focus();
  };
  return element("li", {}, picture, element("span", {}, label), remove);
}

/** Search for what is in the boxes, with further changes. With no text there, an image or a video stays the query. */
function submit(changes, options) {
  const texts = Object.fromEntries(BOXES.map((name) => [name, byId(name).value.trim()]));
  const filter = byId("filter").value.trim();
  const where = [...new Set([...state.current().where, filter, ...(changes.where ?? [])])].filter(Boolean);
  byId("filter").value = "";
  change({ ...(texts.q ? state.NO_QUERY : {}), ...texts, ...changes, where }, options);
}

/** Change the state, and have the boxes show it even if they were typed in. */
function change(changes, options) {
  drawnTexts = {};
  state.go({ ...state.NOT_PLAYING, view: "", ...changes }, options);
}

export const filterBy = (test) => submit({ where: [test] });

export function searchLike(video, time) {
  change({ ...state.NO_QUERY, like: video, time: time.toFixed(2) });
  // The button that was pressed is gone. From here, Tab and the arrows lead into the results.
  byId("status").focus({ preventScroll: true });
}

/** Offer the columns of the hits on screen in the filter's box. */
export function suggestColumns(hits) {
  const columns = new Set(hits.flatMap((hit) => Object.keys(hit.metadata ?? {})));
  byId("columns").replaceChildren(...[...columns].map((column) => new Option(`${column}=`)));
  byId("filter").parentElement.hidden = !columns.size && !state.current().where.length;
}

async function searchByImage(file) {
  if (!file) return;
  try {
    change({ ...state.NO_QUERY, image: file.name || "image" }, { image: await queryImage(file) });
  } catch (error) {
    say(byId("status"), error);
  }
}

byId("search").onsubmit = (event) => {
  event.preventDefault();
  submit({}, { again: true });
};
for (const name of LISTS) byId(name).onchange = () => submit({ [name]: byId(name).value });
byId("then").oninput = drawDisabled;
byId("choose-image").onclick = () => byId("image").click();
byId("image").onchange = ({ target }) => {
  searchByImage(target.files[0]);
  // Or the same file could not be chosen again.
  target.value = "";
};
document.onpaste = ({ clipboardData }) => {
  // Office programs put a picture of the text beside the text.
  if (!clipboardData.getData("text/plain") || !clipboardData.types.includes("text/html")) {
    searchByImage(clipboardData.files[0]);
  }
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") searchByImage(event.dataTransfer.files[0]);
};

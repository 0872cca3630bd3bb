// The query and its choices: drawing them from the state, and changing the state when the visitor uses them.
import { address, ask, byId, clock, element, say } from "./common.js";
import { queryImage } from "./images.js";
import * as state from "./state.js";

const BOXES = ["q", "then", "within", "said", "written"];
const LISTS = ["show", "model", "head", "rerank", "words", "top"];
const PAGE_SIZES = [state.PAGE_SIZE, 96, 300, state.MAX_HITS].map(String);

/** Each list's choices, as [value, label]. */
let offered = { model: [], head: [], rerank: [] };
/** The kinds of words that the store has. */
let wordKinds = [];
/** For a name in the address, such as a model's, the feature that the server took it to mean. */
const featureNames = new Map();
let previewAddress = "";
/** A test of the address that the server has refused. It stands in the box to be corrected, and has no chip. */
let refusedTest = null;

/** Take the lists' choices from the answer of /api/store. */
export function offerChoices({ searchable, features, heads, words }) {
  wordKinds = words.filter(({ videos }) => videos).map(({ kind }) => kind);
  // Features of one model and its weights are offered together first, and then each alone.
  const alone = features.filter(({ name, videos }) => videos && !searchable.some((joined) => joined.name === name));
  const all = [...searchable, ...alone];
  const choices = (items) => items.map(({ choice, name }) => [choice ?? name, name]);
  const byText = all.filter(({ text }) => text);
  offered = {
    model: choices([...byText, ...all.filter(({ text }) => !text)]),
    head: choices(heads),
    rerank: choices(byText),
  };
}

/** Take from an answer of /api/results which features the address stands for, and show those in the lists. */
export function showFeaturesUsed(answer) {
  for (const name of ["model", "rerank"]) if (answer[name]) featureNames.set(state.current()[name], answer[name]);
  drawChoices();
}

/** Write the query into the boxes. With `keepsTyped`, only into the empty ones. */
export function drawBoxes({ keepsTyped = false } = {}) {
  for (const name of BOXES) if (!(keepsTyped && byId(name).value)) byId(name).value = state.current()[name];
  drawDisabled();
}

export function drawChoices() {
  const now = state.current();
  const plain = (values) => values.map((value) => [value, value]);
  const pageSize = now.top || PAGE_SIZES[0];
  drawList("show", plain(["videos", "moments"]), state.showsMoments(now) ? "moments" : "videos");
  if (now.head) drawList("model", [["", "the head's"]], "");
  else drawList("model", offered.model, now.model || (offered.model[0]?.[0] ?? ""));
  drawList("head", [["", "none"], ...offered.head], now.head);
  drawList("rerank", [["", "none"], ...offered.rerank], now.rerank);
  drawList("top", plain([...new Set([...PAGE_SIZES, pageSize])]), pageSize);
  drawWording(now);
  for (const option of byId("head").options) {
    option.disabled = now.like
      ? state.findsMoments(option.value)
      : Boolean(now.then) && state.ranksVideos(option.value);
    if ((now.said || now.written) && state.findsMoments(option.value)) option.disabled = true;
  }
  byId("head").parentElement.hidden = !offered.head.length && !now.head;
  drawDisabled();
}

/** Offer what the store's words allow. What the address asks for is shown in any case, so that it can be taken back. */
function drawWording({ said, written, words, model, rerank }) {
  const hasOnlyWords = wordKinds.length > 0 && !offered.model.length;
  const isShown = {
    said: said || wordKinds.some((kind) => kind !== "screen"),
    written: written || wordKinds.includes("screen"),
    words: words || (wordKinds.length && !hasOnlyWords),
    model: model || !hasOnlyWords,
    rerank: rerank || !hasOnlyWords,
  };
  for (const [name, shows] of Object.entries(isShown)) byId(name).parentElement.hidden = !shows;
  byId("wording").hidden = !isShown.said && !isShown.written;
  byId("choose-image").hidden = hasOnlyWords;
  byId("q").placeholder = hasOnlyWords ? "Describe a topic" : "Describe a scene, or drop an image";
  drawList("words", [...new Map([[words, `weight ${words}`], ["", "blended in"], ["0", "ignored"]])], words);
}

function drawList(name, choices, given) {
  const used = featureNames.get(given);
  const chosen = choices.find(([value]) => value === given) ?? choices.find(([, label]) => label === (used ?? given));
  const all = chosen ? choices : [...choices, [given, given ? (used ?? `${given} (unknown)`) : "none"]];
  const drawn = [...byId(name).options].map(({ value, text }) => [value, text]);
  // An open list closes if its options are replaced.
  if (JSON.stringify(all) !== JSON.stringify(drawn)) {
    byId(name).replaceChildren(...all.map(([value, label]) => new Option(label, value)));
  }
  byId(name).value = chosen?.[0] ?? given;
}

function drawDisabled() {
  const reasons = state.inapplicable(state.current());
  // The boxes follow what is typed, so that a whole query can be typed before it is searched.
  const typed = { ...state.current(), q: byId("q").value.trim(), then: byId("then").value.trim() };
  for (const name of [...BOXES, ...LISTS]) {
    const reason = BOXES.includes(name) ? state.inapplicable(typed)[name] : reasons[name];
    Object.assign(byId(name), { disabled: Boolean(reason), title: reason ? `This does not apply: ${reason}.` : "" });
  }
}

export function drawChips() {
  const now = state.current();
  if (refusedTest !== null && !now.where.includes(refusedTest)) {
    if (byId("filter").value === refusedTest) byId("filter").value = "";
    refusedTest = null;
  }
  byId("filter").ariaInvalid = refusedTest === null ? null : "true";
  byId("chips").replaceChildren(...queryChips(now), ...appliedTests().map(filterChip));
}

const appliedTests = () => state.current().where.filter((test) => test !== refusedTest);

/** Ask the server about each test of the address. Put the first that it refuses back in the box, and return why. */
export async function checkTests(signal) {
  for (const test of state.current().where) {
    const answer = await ask("count", { where: test }, { signal }).catch((error) => error);
    if (signal.aborted) return;
    if (![400, 422].includes(answer.status)) continue;
    refusedTest = test;
    drawChips();
    if (!byId("filter").value) byId("filter").value = test;
    return answer;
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
  const where = [...new Set([...appliedTests(), filter, ...(changes.where ?? [])])].filter(Boolean);
  // If the refused test is given again the search is the same, and must be checked again all the same.
  const again = options?.again || refusedTest !== null;
  byId("filter").value = "";
  refusedTest = null;
  change({ ...(texts.q ? state.NO_QUERY : {}), ...texts, ...changes, where }, { again });
}

/** Change the state, and have the boxes show it even if they were typed in. */
function change(changes, options) {
  state.go({ ...state.NOT_PLAYING, view: "", ...changes }, options);
  drawBoxes();
}

export function filterBy(test) {
  submit({ where: [test] });
  focusAboveResults();
}

export function searchLike(video, time) {
  change({ ...state.NO_QUERY, said: "", written: "", like: video, time: time.toFixed(2) });
  focusAboveResults();
}

/** For when the button that was pressed is gone. From there, Tab and the arrows lead into the results. */
const focusAboveResults = () => byId("status").focus({ preventScroll: true });

/** Offer the columns of the hits on screen in the filter's box. */
export function suggestColumns(hits) {
  const starts = new Set(hits.flatMap((hit) => hit.cells.map((cell) => cell.test_start)));
  byId("columns").replaceChildren(...[...starts].map((start) => new Option(start, start)));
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
byId("q").oninput = byId("then").oninput = drawDisabled;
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
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") searchByImage(event.dataTransfer.files[0]);
  });
}

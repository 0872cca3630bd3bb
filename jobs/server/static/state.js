// The one state of the page. The address holds it, and everything on screen is drawn from that.
// The history entry adds what an address cannot hold: the image, and how far the visitor has got in the results.
import { address } from "./common.js";

export const PAGE_SIZE = 24;
export const MAX_HITS = 1000;
export const NO_QUERY = { q: "", then: "", within: "", like: "", time: "", image: "" };
export const NOT_PLAYING = { play: "", at: "", version: "", track: "" };

const SEARCH_NAMES = [...Object.keys(NO_QUERY), "said", "written", "where", "show", "model", "head", "rerank", "words", "top"];
const NAMES = [...SEARCH_NAMES, "view", "since", ...Object.keys(NOT_PLAYING)];
const isSeconds = (text) => Number(text) >= 0 && Number(text) <= 1e7;
const VALID = {
  top: [(text) => /^[1-9]\d*$/.test(text) && Number(text) <= MAX_HITS, `a number from 1 to ${MAX_HITS}`],
  show: [(text) => ["videos", "moments"].includes(text), "videos or moments"],
  view: [(text) => ["search", "store"].includes(text), "search or store"],
  at: [isSeconds, "a number of seconds"],
  time: [isSeconds, "a number of seconds"],
  within: [isSeconds, "a number of seconds"],
  words: [(text) => Number(text) >= 0, "a weight from 0 up"],
};

/** What a note calls a choice that is made with the page's controls. */
const CHOICES_IN_WORDS = {
  then: (text) => `“Then ${text}”`,
  within: (seconds) => `The limit of ${seconds} s`,
  like: (video) => `“More like ${video}”`,
  image: (name) => `The image ${name}`,
  model: (name) => `The feature “${name}”`,
  head: (name) => `The head “${name}”`,
  rerank: (name) => `The reranker “${name}”`,
  words: (weight) => `The weight ${weight} of words`,
};

let headKinds = new Map();
let draw = () => {};

export function current() {
  const given = new URLSearchParams(location.search);
  return Object.fromEntries(
    NAMES.map((name) => [name, name === "where" ? given.getAll(name) : (given.get(name) ?? "")]),
  );
}

export const entry = () => history.state ?? {};

export const remember = (values) => history.replaceState({ ...entry(), ...values }, "");

export const findsMoments = (head) => headKinds.get(head) === "mgqp";

export const ranksVideos = (head) => headKinds.has(head) && !findsMoments(head);

/** Return the choices that do not apply in a state, each with the reason. */
export function inapplicable({ q, then, like, image, said, written, show, head }) {
  const reasons = {};
  if (!q && (like || image)) reasons.show = reasons.then = "moments are found for texts only";
  else if (then || findsMoments(head)) reasons.show = `${then ? "a sequence" : "this head"} always gives moments`;
  else if (ranksVideos(head)) reasons.show = "this head ranks whole videos";
  if (ranksVideos(head)) reasons.then = "this head ranks whole videos";
  if (!then) reasons.within = "it needs a sequence";
  if (head) reasons.model = "a head brings its own features";
  if (showsMoments({ then, show, head })) reasons.rerank = "moments are not reranked";
  if (said || written) reasons.words = "what is said or written is asked for already";
  else if (then || (!q && (like || image))) reasons.words = "words are blended into a search for one text";
  if (image) reasons.head = "heads take no images";
  return reasons;
}

export const showsMoments = ({ then, show, head }) => Boolean(then) || show === "moments" || findsMoments(head);

/** Return a state without the choices that do not apply, and a note on each of those. */
function settled(wanted) {
  const state = { ...wanted };
  const notes = [];
  const drop = (name, reason, inWords = CHOICES_IN_WORDS[name]) => {
    if (state[name]) notes.push(`${inWords(state[name])} was left out: ${reason}.`);
    state[name] = "";
  };
  for (const [name, [isValid, kind]] of Object.entries(VALID)) {
    // Only a typed address has such a value, so it is quoted as it was typed.
    if (state[name] && !isValid(state[name])) drop(name, `it must be ${kind}`, (value) => `“${name}=${value}”`);
  }
  if (state.q) drop("like", "there is a text");
  if (state.q || state.like) drop("image", "there is another query");
  if (!state.like) state.time = "";
  const hasOnlyWords = (state.said || state.written) && !state.like && !state.image;
  if (!state.q && !hasOnlyWords) drop("then", "it needs a text to follow");
  if ((state.said || state.written) && findsMoments(state.head)) drop("head", "it chooses its moments without words");
  if (state.like && findsMoments(state.head)) drop("head", "it finds moments for texts only");
  // Each may depend on those before it.
  for (const name of ["head", "then", "within", "show", "model", "rerank"]) {
    const reason = inapplicable(state)[name];
    const holdsAnyway = name === "show" && state.show === (showsMoments({ ...state, show: "" }) ? "moments" : "videos");
    if (holdsAnyway) state.show = "";
    else if (reason && name === "show" && state.show) {
      notes.push(`${state.show === "moments" ? "Videos" : "Moments"} are shown instead of ${state.show}: ${reason}.`);
      state.show = "";
    } else if (reason) drop(name, reason);
  }
  return [state, notes];
}

/** Return a text that changes whenever the results must. */
export function searchKey(state = current(), image = entry().image) {
  return JSON.stringify([SEARCH_NAMES.map((name) => state[name]), state.image && image?.key]);
}

/** Return the parameters and the body that ask the API about the present query, or null if there is none. */
export function request() {
  const { q, then, within, like, time, image, said, written, where, model, head, rerank, words } = current();
  const body = image ? entry().image?.bytes : undefined;
  if (image ? !body : !(q || like || said || written)) return null;
  return [{ q, then, within, like, time, said, written, where, model, head, rerank, words }, body];
}

/** Change the state, as a new entry of the history unless `replace` is set or nothing changes. */
export function go(changes, { image = entry().image, replace = false, again = false } = {}) {
  const before = current();
  const [state, notes] = settled({ ...before, ...changes });
  const isNewSearch = searchKey(state, image) !== searchKey();
  const isNewEntry = !replace && (isNewSearch || address("./", state) !== address("./", before));
  const next = {
    image: state.image ? image : undefined,
    // Then Back closes the player.
    opensPlayer: Boolean(state.play) && (!before.play || entry().opensPlayer),
  };
  if (!isNewSearch && !again) {
    next.loaded = entry().loaded;
    next.scroll = state.view === before.view ? scrollY : 0;
  }
  remember({ scroll: scrollY });
  history[isNewEntry ? "pushState" : "replaceState"](next, "", address("./", state));
  draw({ notes, again });
}

export function knowHeads(heads) {
  headKinds = new Map(heads.map(({ name, kind }) => [name, kind]));
}

/** Have `drawPage` called now, and after every change of the state. */
export function follow(drawPage) {
  draw = drawPage;
  history.scrollRestoration = "manual";
  window.onpopstate = arrive;
  arrive();
}

/** Take in an address that the visitor has typed or gone back to, and say what is wrong with it. */
function arrive() {
  const given = new URLSearchParams(location.search);
  const [state, notes] = settled(current());
  for (const name of new Set(given.keys())) {
    if (!NAMES.includes(name)) notes.push(`“${name}” was left out: the page has no such choice.`);
    else if (name !== "where" && given.getAll(name).length > 1) notes.push(`Only the first “${name}” was taken.`);
  }
  history.replaceState(entry(), "", address("./", state));
  draw({ notes });
}

// Draws the whole page from the state, and handles what belongs to no one part: the views, scrolling and the keys.
import { ask, byId, REFRESH_MILLISECONDS, say } from "./common.js";
import { drawBoxes, drawChips, drawChoices, offerChoices } from "./form.js";
import { drawLists } from "./lists.js";
import { drawPlayer } from "./player.js";
import { drawResults } from "./results.js";
import * as state from "./state.js";
import { drawDuplicates, drawSizes, drawStore } from "./store.js";

const VIEWS = ["search", "store"];
// Browsers limit how often a page may write to its history.
const SCROLL_REST_MILLISECONDS = 150;

const isStoreView = () => state.current().view === "store";
let wasStoreView = false;
let drawnSearch = null;
/** The drawing that is under way. Until it is done, the scroll position is not the visitor's. */
let drawing = null;
let scrollTimer = 0;

/** Fetch what the store holds, for the lists and the Store view. */
async function refreshStore() {
  try {
    const store = await ask("store");
    state.knowHeads(store.heads);
    offerChoices(store);
    drawStore(store);
    if (!isStoreView()) return;
    drawSizes(store);
    drawLists(store);
    drawDuplicates(store);
  } catch (error) {
    say(byId("store-status"), error);
  }
}

async function draw({ notes, again }) {
  const own = (drawing = {});
  const { scroll = 0 } = state.entry();
  const { q } = state.current();
  for (const name of VIEWS) {
    const isShown = isStoreView() === (name === "store");
    byId(`${name}-view`).hidden = !isShown;
    byId(`to-${name}`).ariaCurrent = isShown ? "page" : null;
  }
  document.title = q ? `${q} - framebank` : "framebank";
  say(byId("notes"), notes.join(" "));
  if (drawnSearch !== state.searchKey()) {
    // What was typed while the page loaded stays.
    drawBoxes({ keepsTyped: drawnSearch === null });
  }
  if (again || drawnSearch !== state.searchKey()) drawChips();
  drawnSearch = state.searchKey();
  drawChoices();
  drawPlayer();
  if (isStoreView() && !wasStoreView) refreshStore();
  else if (isStoreView()) drawLists();
  wasStoreView = isStoreView();
  if (!isStoreView()) await drawResults(again);
  if (drawing !== own) return;
  scrollTo(0, scroll);
  drawing = null;
}

for (const name of VIEWS) {
  byId(`to-${name}`).onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    state.go({ view: name === "store" ? name : "" });
  };
}
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(() => drawing || state.remember({ scroll: scrollY }), SCROLL_REST_MILLISECONDS);
});
// Features come and go while the page is open, so the lists follow before they are used.
byId("choices").addEventListener("focusin", ({ relatedTarget }) => {
  if (!byId("choices").contains(relatedTarget)) refreshStore().then(drawChoices);
});
document.onkeydown = (event) => {
  const grid = event.target.closest(".grid") ?? byId("results");
  const pictures = [...grid.querySelectorAll(".picture")];
  const at = pictures.indexOf(event.target);
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  let next = at >= 0 && step ? pictures[at + step] : null;
  if (event.key === "/" && !event.target.matches("input") && !byId("player").open) next = byId("q");
  if (event.key === "ArrowDown" && event.target.matches("#q, #status")) next = pictures[0];
  if (!next || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (next === byId("q") && isStoreView()) state.go({ view: "" });
  next.focus();
  if (next === byId("q")) next.select();
};
setInterval(() => isStoreView() && !document.hidden && refreshStore(), REFRESH_MILLISECONDS);
// A search that is sent before the store has answered takes its query from the boxes.
drawBoxes({ keepsTyped: true });
await refreshStore();
state.follow(draw);

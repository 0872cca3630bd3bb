// The tables of the Store view.
import { address, byId, element } from "./common.js";
import * as state from "./state.js";

const drawnRows = new Map();

/** Fill a table. `columns` has for each heading the function from an item to its cell. */
export function fill(id, columns, items) {
  const table = byId(id);
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell ?? "")));
  const rows = [
    row("th", Object.keys(columns)),
    ...items.map((item) =>
      row(
        "td",
        Object.values(columns).map((cell) => cell(item)),
      ),
    ),
  ];
  const content = JSON.stringify(rows.map((each) => each.textContent));
  const selection = getSelection();
  const isBeingSelected = !selection.isCollapsed && selection.containsNode(table, true);
  if (content === drawnRows.get(id) || isBeingSelected) return;
  drawnRows.set(id, content);
  table.replaceChildren(...rows);
  table.hidden = !items.length;
}

export function playLink(video, start) {
  const playing = { play: video, at: String(start ?? 0) };
  const link = element("a", { href: address("./", { view: "store", ...playing }) }, video);
  link.onclick = (event) => {
    event.preventDefault();
    state.go(playing);
  };
  return link;
}

// Links and :target open the traces, so the page works with scripts off. This adds the keyboard.
"use strict";

const openTrace = () => document.querySelector(".trace:target");
const cellOf = (trace) => trace && document.getElementById(`from-${trace.id}`);
const visible = (nodes) => [...nodes].filter((node) => node.checkVisibility());

// A grid is one tab stop, however many cells it has.
for (const grid of document.querySelectorAll(".grid")) {
  grid.querySelectorAll(".cell").forEach((cell, index) => (cell.tabIndex = index ? -1 : 0));
}

function select(cell) {
  const previous = cell.closest(".grid").querySelector('.cell[tabindex="0"]');
  previous.tabIndex = -1;
  cell.tabIndex = 0;
}

function markOpen() {
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const trace = openTrace();
  if (!trace) return;
  const unparsed = trace.querySelector("noscript"); // the template's own markup, already escaped
  if (unparsed) trace.innerHTML = unparsed.textContent;
  const cell = cellOf(trace);
  cell.setAttribute("aria-current", "true");
  cell.scrollIntoView({ block: "nearest" });
  select(cell);
  trace.focus({ preventScroll: true });
}

function close() {
  const cell = cellOf(openTrace());
  if (!cell) return;
  location.hash = "closed"; // names nothing, so the page stays where it is
  cell.focus();
}

function stepFailure(direction) {
  const here = cellOf(openTrace()) ?? document.activeElement.closest(".cell");
  const cells = [...document.querySelectorAll(".cell")];
  if (direction < 0) cells.reverse();
  const next = cells.slice(cells.indexOf(here) + 1).find((cell) => cell.matches(".failed"));
  next?.click();
}

function neighbor(cell, across, down) {
  const cellsOf = (row) => [...row.querySelectorAll(".cell")];
  const row = cell.closest("tr");
  const rows = visible(cell.closest(".grid").querySelectorAll("tr:has(.cell)"));
  const cells = cellsOf(rows[rows.indexOf(row) + down] ?? row);
  return cells[Math.min(cellsOf(row).indexOf(cell) + across, cells.length - 1)] ?? cell;
}

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") close();
  else if (event.key === "n") stepFailure(1);
  else if (event.key === "p") stepFailure(-1);
  else if (event.key in ARROWS && event.target.matches(".cell")) {
    const next = neighbor(event.target, ...ARROWS[event.key]);
    select(next);
    next.focus();
    event.preventDefault();
  }
});

addEventListener("click", (event) => {
  if (!event.target.matches(".close")) return;
  event.preventDefault();
  close();
});

// The filter may hide the cell that was the grid's tab stop.
document.getElementById("failing")?.addEventListener("change", () => {
  const [first] = visible(document.querySelectorAll("#cases .cell"));
  if (first) select(first);
});

addEventListener("hashchange", markOpen);
addEventListener("load", markOpen);

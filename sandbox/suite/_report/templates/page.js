// Links and :target open the traces, so the page works with scripts off.
// This adds the filters, the passing trace beside a failed one, and the keyboard.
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

addEventListener("focusin", ({ target }) => target.matches(".cell") && select(target));

function parse(trace) {
  const unparsed = trace.querySelector("noscript"); // the template's own markup, already escaped
  if (unparsed) trace.innerHTML = unparsed.textContent;
  return trace.firstElementChild;
}

function pair(trace) {
  const sides = [parse(trace)];
  if (!trace.dataset.beside || trace.children.length > 1) return;
  sides.push(trace.appendChild(parse(document.getElementById(trace.dataset.beside)).cloneNode(true)));
  sides[0].querySelector(".close").remove();
  for (const side of sides) {
    side.querySelectorAll(".step, .end")[trace.dataset.shared].classList.add("differs");
  }
}

function markOpen() {
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  const trace = openTrace();
  if (!trace) return;
  pair(trace);
  trace.querySelector(".differs")?.scrollIntoView({ block: "nearest" });
  trace.focus({ preventScroll: true });
  const cell = cellOf(trace);
  if (!cell) return;
  cell.setAttribute("aria-current", "true");
  cell.scrollIntoView({ block: "nearest" });
  select(cell);
}

function close() {
  const trace = openTrace();
  if (!trace) return;
  location.hash = "closed"; // names nothing, so the page stays where it is
  cellOf(trace)?.focus();
}

function stepFailure(direction) {
  const here = cellOf(openTrace()) ?? document.activeElement.closest(".cell");
  const cells = [...document.querySelectorAll(".cell")];
  if (direction < 0) cells.reverse();
  const next = cells.slice(cells.indexOf(here) + 1).find((cell) => cell.matches(".failed:not(.out)"));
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
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  if (event.key === "Escape") close();
  else if (event.key === "n") stepFailure(1);
  else if (event.key === "p") stepFailure(-1);
  else if (event.key in ARROWS && event.target.matches(".cell")) {
    neighbor(event.target, ...ARROWS[event.key]).focus();
    event.preventDefault();
  }
});

addEventListener("click", (event) => {
  if (!event.target.matches(".close")) return;
  event.preventDefault();
  close();
});

function narrow() {
  const wanted = [...filters.querySelectorAll("select")].map((menu) => menu.value).filter(Boolean);
  const failing = document.getElementById("failing").checked;
  const cells = [...document.querySelectorAll("#cases .cell")];
  for (const cell of cells) {
    const is = cell.dataset.is.split(" ");
    const kept = wanted.every((choice) => is.includes(choice)) && (!failing || cell.matches(".failed"));
    cell.classList.toggle("out", !kept);
  }
  for (const part of document.querySelectorAll("#cases tbody, #cases tbody tr:not(.group)")) {
    part.hidden = !part.querySelector(".cell:not(.out)");
  }
  const kept = cells.filter((cell) => !cell.matches(".out"));
  filters.querySelector("output").value = `${kept.length} of ${cells.length} trials`;
  if (kept.length) select(kept[0]); // the grid's tab stop may have been hidden
}

const filters = document.getElementById("filters");
filters?.removeAttribute("hidden");
filters?.addEventListener("change", narrow);

addEventListener("hashchange", markOpen);
addEventListener("load", markOpen);

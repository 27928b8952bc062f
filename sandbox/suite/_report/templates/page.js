// Links and :target open the traces, so the page works with scripts off.
// This adds the filters, a second trace beside the open one, and the keyboard.
// The address holds all of the state, as #case/trial?outcome=wrong&failing.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const openTrace = () => document.querySelector(".trace.open");
const cellOf = (trace) => trace && document.getElementById(`from:${trace.id}`);
const filters = document.getElementById("filters");
let shown = null;

function address() {
  const [place, query = ""] = location.hash.slice(1).split("?");
  return { place, choices: query.split("&").filter(Boolean) };
}

// A bare "#" would scroll to the top, and "#?" names nothing, so the page stays where it is.
function go({ place = address().place, choices = address().choices }, how = "assign") {
  location[how](`#${place}${choices.length || !place ? "?" : ""}${choices.join("&")}`);
  follow();
}

function follow() {
  const { place, choices } = address();
  if (filters) narrow(choices);
  if (place === shown) return;
  const left = cellOf(openTrace());
  const target = document.getElementById((shown = place));
  openTrace()?.classList.remove("open");
  left?.removeAttribute("aria-current");
  document.getElementById("lost").hidden = Boolean(target || !place);
  if (target?.matches(".trace")) show(target);
  else if (left) (left.checkVisibility() ? left : tabStop(left.closest(".grid")) ?? filters[0]).focus();
}

function show(trace) {
  trace.classList.add("open");
  if (parse(trace) && !trace.querySelector("select")) offerOthers(trace);
  trace.style.setProperty("--nav", `${trace.querySelector("nav").offsetHeight}px`);
  trace.querySelector(".differs")?.scrollIntoView({ block: "nearest" });
  trace.focus({ preventScroll: true });
  const cell = cellOf(trace);
  cell?.setAttribute("aria-current", "true");
  cell?.scrollIntoView({ block: "nearest" });
}

function parse(trace) {
  const unparsed = trace.querySelector("noscript"); // the template's own markup, already escaped
  if (unparsed) trace.innerHTML = unparsed.textContent;
  return trace.querySelector(".side");
}

function offerOthers(trace) {
  const others = all("[data-choice]").filter((it) => it !== trace && it.dataset.case === trace.dataset.case);
  if (!others.length) return;
  const [label, menu] = ["label", "select"].map((tag) => document.createElement(tag));
  menu.append(new Option("nothing", ""), ...others.map((it) => new Option(it.dataset.choice, it.id)));
  menu.value = "failed" in trace.dataset ? likeliest(trace, others)?.id ?? "" : "";
  menu.addEventListener("change", () => pair(trace, menu.value));
  label.append("Beside ", menu);
  trace.querySelector(".close").after(label);
  pair(trace, menu.value);
}

// For a trial, another run's comes first, then a pass, then the one that is alike for longest.
function likeliest(trace, others) {
  const { run, swept } = trace.dataset;
  if (swept !== undefined) return others.find((it) => it.dataset.run === run);
  const helps = ({ dataset: it }) => !("swept" in it || ("failed" in it && [run, "baseline"].includes(it.run)));
  const rank = (it) => (it.dataset.run !== run) * 2e9 + !("failed" in it.dataset) * 1e9 + sharedSteps(trace, it);
  return others.filter(helps).sort((a, b) => rank(b) - rank(a))[0];
}

function sharedSteps(...traces) {
  const [ours, theirs] = traces.map((it) => it.dataset.steps.match(/\w+/g) ?? []);
  return [...ours, null].findIndex((step, index) => step !== theirs[index]);
}

function pair(trace, id) {
  trace.querySelector(".side + .side")?.remove();
  const other = document.getElementById(id);
  all(".differs", trace).forEach((step) => step.classList.remove("differs"));
  if (!other) return;
  trace.append(parse(other).cloneNode(true));
  const shared = sharedSteps(trace, other);
  all(".side", trace).forEach((side) => all(".step, .end", side)[shared].classList.add("differs"));
}

function narrow(choices) {
  for (const menu of all("select", filters)) {
    menu.value = [...menu.options].find((option) => choices.includes(option.value))?.value ?? "";
  }
  filters.elements.failing.checked = choices.includes("failing");
  const cells = all(".cell");
  for (const cell of cells) {
    cell.classList.toggle("out", !choices.every((choice) => cell.dataset.is.split(" ").includes(choice)));
  }
  for (const part of all(".grid tbody, .grid tbody tr:not(.group)")) {
    const hidden = choices.length > 0 && !part.querySelector(".cell:not(.out)");
    if (part.hidden !== hidden) part.hidden = hidden;
  }
  filters.querySelector("output").value = `${all(".cell:not(.out)").length} of ${cells.length} trials`;
  all(".grid").forEach((grid) => grid.querySelector("[hidden] [tabindex='0']") && select(grid.querySelector(".cell:not(.out)")));
}

// A grid is one tab stop, however many cells it has.
const tabStop = (grid) => grid.querySelector("tbody:not([hidden]) .cell[tabindex='0']");

function select(cell) {
  if (!cell) return;
  cell.closest(".grid").querySelector(".cell[tabindex='0']").tabIndex = -1;
  cell.tabIndex = 0;
}

function point({ type, target }) {
  if (type === "focusin" && target.matches(".cell")) select(target);
  if (target.matches(".point")) target.closest(".grid").querySelector("output").value = target.ariaLabel;
}

function stepFailure(direction) {
  const here = cellOf(openTrace()) ?? document.activeElement.closest(".cell");
  const cells = direction < 0 ? all(".cell").reverse() : all(".cell");
  cells.slice(cells.indexOf(here) + 1).find((cell) => cell.matches(".failed:not(.out)"))?.click();
}

function neighbor(cell, across, down) {
  const row = cell.closest("tr, .points");
  const rows = all("tr:has(.cell)", cell.closest(".grid")).filter((it) => it.checkVisibility());
  const cells = all(".cell", rows[rows.indexOf(row) + down] ?? row);
  return cells[Math.min(all(".cell", row).indexOf(cell) + across, cells.length - 1)] ?? cell;
}

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && openTrace()) go({ place: "" });
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  if (event.key === "n") stepFailure(1);
  else if (event.key === "p") stepFailure(-1);
  else if (event.key in ARROWS && event.target.matches(".cell")) {
    neighbor(event.target, ...ARROWS[event.key]).focus();
    event.preventDefault();
  }
});

addEventListener("click", (event) => {
  const { target } = event;
  if (target.matches(".copy")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    // Unlike navigator.clipboard, this also works on a page that is served over plain HTTP.
    if (document.execCommand("copy")) target.textContent = "Copied";
  }
  if (!target.matches("a:not(#causes a)") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  go({ place: target.matches(".close") ? "" : target.hash.slice(1) });
});

filters?.removeAttribute("hidden");
filters?.addEventListener("change", () => {
  const failing = filters.elements.failing.checked && "failing";
  go({ choices: [...all("select", filters).map((menu) => menu.value), failing].filter(Boolean) }, "replace");
});

all(".grid").forEach((grid) => all(".cell", grid).forEach((cell, index) => (cell.tabIndex = index ? -1 : 0)));
addEventListener("focusin", point);
addEventListener("mouseover", point);
addEventListener("hashchange", follow);
addEventListener("load", follow);

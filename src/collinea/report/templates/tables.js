// No cell may be out of sight. A table that is too wide wraps its names, and failing that stacks each row's cells.
function fitTables() {
  for (const frame of document.querySelectorAll(".scroll")) {
    frame.classList.remove("wrapped", "stacked");
    for (const remedy of ["wrapped", "stacked"]) frame.classList.toggle(remedy, frame.scrollWidth > frame.clientWidth + 1);
  }
}

// A long name may break after its underscores and full stops, which reads better than breaking anywhere.
const LONG_NAME = /[^\s]{16,}/g;
for (const element of document.querySelectorAll("main :is(p, li, th, td.l, h1, h4):not(.code, .key, :has(*))")) {
  if (!element.textContent.match(LONG_NAME)) continue;
  const pieces = element.textContent.replace(LONG_NAME, (name) => name.replace(/[_.](?=\p{L})|(?=\[)/gu, "$&\0")).split("\0");
  element.replaceChildren(...pieces.flatMap((piece) => [piece, document.createElement("wbr")]));
  element.classList.add("long");
}

const collator = new Intl.Collator(undefined, { numeric: true });

// A cell sorts by the number that it starts with. One without a number goes last.
function numberIn(text) {
  return text.endsWith("inf") ? (text[0] === "-" ? -Infinity : Infinity) : parseFloat(text.replace(/[,<>]/g, ""));
}

function sortBy(header, body) {
  const direction = header.ariaSort === "descending" || (!header.ariaSort && header.matches(".l")) ? 1 : -1;
  for (const other of header.parentElement.children) other.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
  const cells = [...body.rows].map((row) => [row, row.cells[header.cellIndex].textContent]);
  cells.sort(([, a], [, b]) => {
    if (header.matches(".l")) return direction * collator.compare(a, b);
    const [x, y] = [numberIn(a), numberIn(b)];
    return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : direction * ((x > y) - (x < y));
  });
  const shown = body.querySelectorAll("tr:not(.more)").length;
  cells.forEach(([row], place) => row.classList.toggle("more", place >= shown));
  body.append(...cells.map(([row]) => row));
}

function addSearch(frame, body) {
  const search = Object.assign(document.createElement("input"), { type: "search", placeholder: "Search this table" });
  search.ariaLabel = search.placeholder;
  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    frame.classList.toggle("searched", wanted !== "");
    for (const row of body.rows) row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    fitTables();
  });
  frame.before(search);
}

function addFold(frame, body) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "unfold" });
  const toggle = () => {
    button.ariaExpanded = !frame.classList.toggle("folded");
    button.textContent = frame.matches(".folded") ? `Show all ${body.rows.length.toLocaleString("en")} rows` : "Show fewer rows";
  };
  button.addEventListener("click", () => (toggle(), fitTables()));
  toggle();
  frame.after(button);
}

for (const frame of document.querySelectorAll(".scroll")) {
  const [headers, body] = [[...frame.querySelectorAll("th")], frame.querySelector("tbody")];
  for (const row of body.rows) headers.forEach((header, j) => (row.cells[j].dataset.header = header.textContent));
  if ("whole" in frame.dataset || body.rows.length < 4) continue;
  for (const header of headers.filter((each) => each.textContent)) {
    header.tabIndex = 0;
    header.addEventListener("click", () => sortBy(header, body));
    header.addEventListener("keydown", (event) => event.key === "Enter" && sortBy(header, body));
  }
  if (body.rows.length > 15) addSearch(frame, body);
  if (body.querySelector(".more")) addFold(frame, body);
}

// Paper is narrower than most windows, and has nothing to click.
const closed = new Set();
function forPaper(isPrinting) {
  if (document.documentElement.classList.contains("paper") === isPrinting) return;
  if (isPrinting) for (const details of document.querySelectorAll("details:not([open])")) closed.add(details);
  for (const details of closed) details.open = isPrinting;
  if (!isPrinting) closed.clear();
  document.documentElement.classList.toggle("paper", isPrinting);
  fitTables();
  dispatchEvent(new Event("paper"));
}
let isInPrintJob = false; // during one, Chromium switches the medium back and forth
addEventListener("beforeprint", () => forPaper((isInPrintJob = true)));
addEventListener("afterprint", () => forPaper((isInPrintJob = false)));
matchMedia("print").addEventListener("change", (event) => forPaper(isInPrintJob || event.matches));
for (const change of ["resize", "toggle"]) addEventListener(change, () => document.querySelector(".paper") || fitTables(), true);
fitTables();

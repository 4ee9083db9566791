// A list that is drawn a page at a time, and can be searched, sorted, copied and saved.

const TABLE_ROWS = 15;

// Children that are strings become text, and never markup.
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made[name] = value;
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(child => child != null));
  return made;
}

const number = value => value.toLocaleString("en");
const percent = share => `${(100 * share).toFixed(1)}%`;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const folded = text => text.normalize("NFKC").toLowerCase().replace(/[\s_]+/g, " ").trim();

// The file holds a list for each field. This gives an object for each row.
function rowsOf({ columns }) {
  const fields = Object.keys(columns);
  return columns[fields[0]].map((_, place) => {
    const row = {};
    for (const field of fields) row[field] = columns[field][place];
    return row;
  });
}

// A leading apostrophe stops a spreadsheet from reading a cell as a formula.
function delimited(rows, fields, separator) {
  const cell = value => {
    if (typeof value !== "string") return value ?? "";
    const text = /^([\t\r']|\s*[=+\-@])/.test(value) ? `'${value}` : value;
    return /["\r\n\t,;]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  };
  const lines = [Object.keys(fields), ...rows.map(row => Object.values(fields).map(field => field(row)))];
  return lines.map(line => line.map(cell).join(separator) + "\r\n").join("");
}

function setCopied(event, text) {
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
}

// Unlike navigator.clipboard, this works on a page that is served over plain HTTP.
function copy(text) {
  document.oncopy = event => setCopied(event, text);
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  return isCopied;
}

function save(text, name) {
  const file = new Blob(["\ufeff", text], { type: "text/csv" }); // without the mark, Excel misreads all but ASCII
  element("a", { href: URL.createObjectURL(file), download: name }).click();
}

// `fields` are the columns of the copy, `draw` makes one page, and `searched` gives the text that a search looks in.
function pagedList({ name, rows, total = rows.length, size, fields, draw, searched }) {
  let shown = rows, start = 0;
  const button = (text, onclick) => element("button", { class: "tool", onclick }, text);
  const page = element("div", { class: "page" });
  const position = element("span", { role: "status" });
  const previous = button("Previous", () => turnTo(start - size));
  const next = button("Next", () => turnTo(start + size));
  const search = searched && element("input", { type: "search", placeholder: `Search ${name}`, "aria-label": `Search ${name}`, oninput: refresh });
  const copier = button("Copy", () => {
    position.textContent = copy(delimited(shown, fields, "\t")) ? `Copied ${counted(shown.length, "row")}` : "The browser refused to copy";
  });
  const saver = button("Save as CSV", () => save(delimited(shown, fields, ","), `${name}.csv`));

  function turnTo(wanted) {
    if (wanted === 0 || (wanted > 0 && wanted < shown.length)) start = wanted;
    const end = Math.min(start + size, shown.length);
    page.replaceChildren(draw(shown.slice(start, end)));
    position.textContent = end ? `${number(start + 1)}–${number(end)} of ${number(shown.length)}` : "None";
    previous.ariaDisabled = start === 0; // a disabled button would lose the keyboard's place
    next.ariaDisabled = end === shown.length;
    previous.hidden = next.hidden = rows.length <= size;
  }

  function refresh() {
    const sought = folded(search?.value ?? "");
    shown = sought ? rows.filter(row => folded(searched(row)).includes(sought)) : rows;
    turnTo(0);
  }

  refresh();
  const cut = rows.length < total ? element("p", { class: "note cut" }, `This file holds ${number(rows.length)} of these ${number(total)} ${name}.`) : null;
  const tools = element("div", { class: "tools" }, search, element("span", {}, previous, next, position), element("span", {}, copier, saver));
  return Object.assign(element("div", { class: "list" }, cut, tools, page), { refresh });
}

// A column has a `title`, a `value` to sort by, and a `cell` to show. `opens` gives the mistakes under a row.
function pagedTable({ columns, opens, size = TABLE_ROWS, ...options }) {
  const byText = new Intl.Collator(undefined, { numeric: true }).compare;
  const headings = columns.map(({ title, value, isName }) => {
    const onclick = () => sortBy(heading, value, isName ? byText : (a, b) => a - b);
    const heading = element("th", { class: isName ? "name" : "" }, element("button", { onclick }, title));
    return heading;
  });
  const body = element("tbody", {});
  const table = element("table", {}, element("thead", {}, element("tr", {}, headings)), body);

  function sortBy(heading, value, compare) {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    options.rows.sort((a, b) => sign * compare(value(a), value(b)));
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    list.refresh();
    heading.firstChild.focus();
  }

  function tableRow(row) {
    const view = opens(row);
    const cells = columns.map(({ cell, isName }, place) => {
      const content = view && place === 0 ? element("button", {}, cell(row)) : cell(row);
      return element("td", { class: isName ? "name" : "" }, content);
    });
    return element("tr", view ? { "data-opens": JSON.stringify(view) } : {}, cells);
  }

  const list = pagedList({ ...options, size, draw: rows => (body.replaceChildren(...rows.map(tableRow)), table) });
  return list;
}

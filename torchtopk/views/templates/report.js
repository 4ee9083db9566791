const dialog = document.querySelector("dialog");
const cards = [...document.querySelectorAll("#to-check figure"), ...document.querySelector("#others").content.children];

// An element with data-mistakes shows the cards that share its data-true, data-guess or data-group.
function showMistakes(element) {
  const { title, mistakes, ...wanted } = element.dataset;
  const found = cards.filter(card => Object.entries(wanted).every(([key, value]) => card.dataset[key] === value));
  const total = Number(mistakes), missing = total - found.length;
  const count = `${total.toLocaleString("en")} mistake${total === 1 ? "" : "s"}, highest loss first.`;
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("p").textContent = missing ? `${count} ${missing.toLocaleString("en")} did not fit in this file.` : count;
  dialog.querySelector(".gallery").replaceChildren(...found.map(card => card.cloneNode(true)));
  dialog.showModal();
  dialog.scrollTop = 0;
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0], column = heading.cellIndex;
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const number = text => parseFloat(text.replaceAll(",", ""));
  const order = column ? (a, b) => number(a) - number(b) : new Intl.Collator(undefined, { numeric: true }).compare;
  body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[column].textContent, b.cells[column].textContent)));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

document.addEventListener("click", ({ target }) => {
  const withMistakes = target.closest("[data-mistakes]"), heading = target.closest("th:has(button)");
  if (withMistakes) showMistakes(withMistakes);
  else if (heading) sortBy(heading);
  else if (target === dialog) dialog.close();
});

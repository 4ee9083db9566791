// The page's lists, and the dialog of mistakes.

const data = JSON.parse(document.querySelector("#data").textContent);
const mistakes = rowsOf(data.mistakes);
const hasGroups = data.groups.total > 0;
const dialog = document.querySelector("dialog");

const exactName = (names, key) => (key < 0 ? null : names.exact[key] ?? String(key));
const shownName = (names, key) => (key < 0 ? "nothing" : names.shown[key] ?? String(key));
const isolated = text => element("bdi", {}, text); // so that a right-to-left name does not reorder its neighbours
const className = key => isolated(shownName(data.classNames, key));
const groupName = key => isolated(shownName(data.groupNames, key));
const pathOf = mistake => data.mistakes.folders[mistake.folder] + mistake.file;
const fill = (selector, make) => document.querySelector(selector)?.replaceChildren(make());

function look({ picture, text } = {}) {
  if (picture) return element("img", { src: picture, alt: "" });
  return text ? element("blockquote", { dir: "auto" }, text) : null;
}

function card(mistake) {
  const { index, label, labelChance, group } = mistake;
  const ranked = mistake.best.map((key, place) => [key, mistake.perTenThousand[place] / 1e4]).filter(([key]) => key >= 0);
  const bar = ([key, chance]) => element(
    "div", { class: key === label ? "bar label" : "bar", style: `--share:${percent(chance)}` },
    element("span", {}, key === label ? "label: " : null, className(key)),
    element("span", {}, chance < 0.0005 ? "<0.1%" : percent(chance)),
  );
  const isLabelApart = labelChance !== null && !mistake.best.includes(label);
  const source = pathOf(mistake) || (index < 0 ? "a sample that could not be traced" : `sample ${index}`);
  const caption = element(
    "figcaption", {},
    element("small", { class: "source" }, source),
    element("div", {}, "Labelled ", element("b", {}, className(label))),
    hasGroups ? element("small", { class: "group" }, "group ", groupName(group)) : null,
    ranked.length ? null : element("div", {}, "The outputs are not finite."),
  );
  return element("figure", {}, look(data.looks[index]), caption, [...ranked, ...(isLabelApart ? [[label, labelChance]] : [])].map(bar));
}

function cardList(rows, total) {
  const fields = {
    path: pathOf,
    index: row => row.index,
    true_index: row => row.label,
    true_class: row => exactName(data.classNames, row.label),
    true_probability: row => row.labelChance,
  };
  if (hasGroups) fields.group = row => exactName(data.groupNames, row.group);
  mistakes[0].best.forEach((_, place) => {
    fields[`index_${place + 1}`] = row => row.best[place];
    fields[`class_${place + 1}`] = row => exactName(data.classNames, row.best[place]);
    fields[`probability_${place + 1}`] = row => (row.best[place] < 0 ? null : row.perTenThousand[place] / 1e4);
  });
  const draw = page => element("div", { class: "gallery" }, page.map(card));
  return pagedList({ name: "mistakes", rows, total, size: data.cardsAPage, fields, draw });
}

const countColumn = (title, value) => ({ title, value, cell: row => number(value(row)) });
const shareColumn = (title, value) => ({ title, value, cell: row => percent(value(row)) });
const nameColumn = (title, names, key) => {
  const value = row => shownName(names, key(row));
  return { title, value, cell: row => isolated(value(row)), isName: true };
};

// For the classes or the groups. `field` is the field of a mistake that holds their key.
function standingTable(name, title, list, names, field) {
  const interval = ({ interval: [low, high] }) => element(
    "div", { class: "interval", style: `--low:${percent(low)};--high:${percent(high)}` },
    `${Math.round(100 * low)}–${Math.round(100 * high)}%`,
  );
  const figures = [
    countColumn("samples", row => row.samples),
    countColumn("mistakes", row => row.samples - row.hits),
    shareColumn("top-1", row => row.hits / row.samples),
  ];
  const others = list.titles.map((title, place) => shareColumn(title, row => row.others[place]));
  const fields = {
    [title]: row => exactName(names, row.key),
    ...(field === "label" && { index: row => row.key }),
    ...Object.fromEntries([...figures, ...others].map(column => [column.title, column.value])),
    "top-1 low": row => row.interval[0],
    "top-1 high": row => row.interval[1],
  };
  return pagedTable({
    name, fields, rows: rowsOf(list), total: list.total,
    columns: [nameColumn(title, names, row => row.key), ...figures, { title: "95% interval", value: row => row.interval[1], cell: interval }, ...others],
    searched: row => `${shownName(names, row.key)}\n${exactName(names, row.key)}`,
    opens: row => (row.hits < row.samples ? { [field]: row.key, total: row.samples - row.hits, samples: row.samples } : null),
  });
}

// `view` has the class or the group that the confusions are within, if any.
function confusionTable(rows, shareTitle, options, view = {}) {
  const isWhole = mistakes.length === data.mistakes.total || !view.total;
  const columns = [
    nameColumn("labelled", data.classNames, row => row.label),
    nameColumn("predicted", data.classNames, row => row.guess),
    countColumn("count", row => row.count),
    shareColumn(shareTitle, row => row.share),
  ];
  const fields = {
    labelled: row => exactName(data.classNames, row.label),
    true_index: row => row.label,
    predicted: row => exactName(data.classNames, row.guess),
    predicted_index: row => row.guess,
    count: row => row.count,
    [shareTitle]: row => row.share,
  };
  const opens = ({ label, guess, count }) => ({ label, guess, group: view.group, total: isWhole ? count : undefined });
  return pagedTable({ name: "confusions", rows, columns, fields, opens, ...options });
}

function confusionsAmong(found) {
  const pairs = new Map();
  for (const { label, best: [guess] } of found) {
    const key = `${label} ${guess}`;
    if (!pairs.has(key)) pairs.set(key, { label, guess, count: 0 });
    pairs.get(key).count += 1;
  }
  return [...pairs.values()].map(pair => ({ ...pair, share: pair.count / found.length })).sort((a, b) => b.count - a.count);
}

function leakList() {
  const side = (title, name, shown) => element(
    "figure", {}, look(shown), element("figcaption", {}, element("small", {}, title), element("small", { class: "source" }, name)),
  );
  const pair = ({ own, copy, differs, looks = [] }) => element(
    "div", {}, side("validation", own, looks[0]), side(differs ? "training, with another label" : "training", copy, looks[1]),
  );
  return pagedList({
    name: "leaks", rows: rowsOf(data.leaks), total: data.leaks.total, size: data.cardsAPage / 2,
    fields: { validation: row => row.own, training: row => row.copy, labels_differ: row => row.differs },
    draw: page => element("div", { class: "pairs" }, page.map(pair)),
  });
}

// A view is the label, the guess and the group that its mistakes share. Any of the three may be left out.
function show(view) {
  const { label, guess, group, samples } = view;
  const matches = (wanted, value) => wanted === undefined || wanted === value;
  const found = mistakes.filter(one => matches(label, one.label) && matches(guess, one.best[0]) && matches(group, one.group));
  const total = view.total ?? found.length;

  const title = [];
  if (label !== undefined) title.push(...(guess === undefined ? ["Labelled ", className(label)] : [className(label), " taken for ", className(guess)]));
  if (group !== undefined) title.push(title.length ? ", in group " : "Group ", groupName(group));
  const among = samples ? ` among ${counted(samples, "sample")}` : "";
  const isPart = view.total === undefined || found.length < total;
  const note = `${counted(total, "mistake")}${among}.${isPart ? " This file does not hold every mistake, and the lists below count those that it holds." : ""}`;
  const summary = guess === undefined && found.length > 1
    ? [element("h3", {}, "Commonest confusions"), confusionTable(confusionsAmong(found), "share", { size: 5 }, view)]
    : [];

  dialog.querySelector("h2").replaceChildren(...title);
  const body = dialog.querySelector(".body");
  body.replaceChildren(element("p", { class: "note" }, note), ...summary, element("h3", {}, "Mistakes, least likely label first"), cardList(found, total));
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("form button").focus();
  body.scrollTop = 0;
}

// Each view is an entry in the browser's history, so that Back leaves the view and not the page.
// An entry from before a reload does not count, since the file may have been written anew.
const visit = performance.timeOrigin;
const entry = () => (history.state?.visit === visit ? history.state : { depth: 0 });

function followHistory() {
  if (entry().view) show(entry().view);
  else dialog.close();
}

document.addEventListener("click", ({ target }) => {
  const opener = target.closest("[data-opens]");
  if (!opener) return;
  history.pushState({ visit, view: JSON.parse(opener.dataset.opens), depth: entry().depth + 1 }, "");
  followHistory();
});
addEventListener("popstate", followHistory);
dialog.addEventListener("close", () => {
  if (!dialog.open && entry().view) history.go(-entry().depth);
});

// Only a click that starts and ends on the backdrop closes the dialog, and not a drag that selects its text.
let pressed, released;
dialog.addEventListener("pointerdown", ({ target }) => (pressed = target));
dialog.addEventListener("pointerup", ({ target }) => (released = target));
dialog.addEventListener("click", ({ target }) => {
  if ([pressed, released, target].every(one => one === dialog)) dialog.close();
});

// Left to itself, a browser copies a no-break space in a path as an ordinary one.
document.addEventListener("copy", event => {
  const selected = getSelection().rangeCount && getSelection().getRangeAt(0);
  const holder = selected && selected.commonAncestorContainer;
  if (holder && [holder, holder.parentElement].some(one => one?.matches?.(".source"))) setCopied(event, selected.toString());
});

fill("#leaks", leakList);
fill("#groups", () => standingTable("groups", "group", data.groups, data.groupNames, "group"));
fill("#classes", () => standingTable("classes", "class", data.classes, data.classNames, "label"));
fill("#confusions", () => confusionTable(rowsOf(data.confusions), "of class", { total: data.confusions.total }));
fill("#to-check", () => cardList(mistakes, data.mistakes.total));

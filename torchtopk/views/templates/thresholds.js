// Finds thresholds for one of two classes, by the rules of Result.threshold.

const USUAL = [["threshold", 0.5], ["recall", 0.9], ["recall", 0.95], ["recall", 0.99], ["precision", 0.9], ["precision", 0.95], ["precision", 0.99]];
const ROUNDING = 2 ** -20;
const NONE_FLAGGED = { found: 0, flagged: 0 };
const question = document.querySelector("#question");

// For each probability, from the highest: how many samples have at least that, and how many of those are positive.
function stepsOf(curve) {
  let found = 0, flagged = 0;
  return rowsOf(curve).map(({ chance, positives, negatives }, place) => {
    found += positives;
    flagged += positives + negatives;
    return { place, chance: Math.fround(chance), found, flagged };
  });
}

// Four digits, or more where those would flag other samples.
function inFewDigits(lowestIn, highestOut) {
  const threshold = lowestIn * (1 - ROUNDING);
  for (let digits = 4; digits < 9; digits++) {
    const typed = Number(threshold.toPrecision(digits));
    if (typed <= threshold && Math.fround(typed) > highestOut) return typed;
  }
  return Number(lowestIn.toPrecision(9));
}

function answer(curve, measure, target) {
  const { steps } = curve, isThinned = steps.length < curve.total;
  let step;
  if (measure === "recall") step = steps.find(({ found }) => found / curve.positives >= target);
  else if (measure === "precision") step = steps.findLast(({ found, flagged }) => found / flagged >= target);
  else step = steps.findLast(({ chance }) => chance >= Math.fround(target)) ?? NONE_FLAGGED;

  const asked = measure === "threshold" ? `threshold ${target}` : `${measure} ${Number((100 * target).toPrecision(12))}%`;
  if (!step) return { asked };
  if (measure === "threshold" && (!isThinned || step === NONE_FLAGGED)) return { asked, threshold: target, ...step };
  // Between the steps of a thinned curve lie samples that the page does not know of.
  const threshold = isThinned ? Number(step.chance.toPrecision(9)) : inFewDigits(step.chance, steps[step.place + 1]?.chance ?? 0);
  return { asked, threshold, ...step };
}

// It is never rounded up to a whole percent, so that 1,899 of 1,999 does not pass for 95%.
function fraction(part, whole) {
  if (!whole) return "–";
  let digits = 2;
  const rounded = () => (100 * part / whole).toFixed(digits);
  while (Number.isInteger(Number(rounded())) && rounded() * whole > 100 * part) digits++;
  return [`${rounded()}% `, element("small", {}, `${number(part)} of ${number(whole)}`)];
}

// A recall or a precision may be typed as 95, 95% or 0.95. The result is NaN for anything out of range.
function targetOf(measure, text) {
  const typed = Number(text.replace(",", ".").replace(/%\s*$/, "").trim() || NaN);
  const isPercent = text.includes("%") || (measure !== "threshold" && typed > 1);
  const target = isPercent ? Number((typed / 100).toPrecision(12)) : typed;
  return target <= 1 && (target > 0 || (target === 0 && measure === "threshold")) ? target : NaN;
}

function answerTable(curve, rows) {
  const rightlyPassed = row => curve.negatives - (row.flagged - row.found);
  const reached = value => row => (row.threshold === undefined ? null : value(row));
  const figures = row => [
    String(row.threshold), fraction(row.found, curve.positives), fraction(row.found, row.flagged), fraction(rightlyPassed(row), curve.negatives),
  ].map(content => element("td", {}, content));
  const tableRow = row => element(
    "tr", { class: row.isTyped ? "typed" : "" },
    element("td", { class: "name" }, row.asked),
    reached(figures)(row) ?? element("td", { colspan: 4, class: "name" }, "No threshold reaches it."),
  );
  const headings = ["asked for", "threshold", "recall", "precision", "specificity"].map((title, place) => element("th", { class: place ? "" : "name" }, title));
  const fields = {
    class: () => exactName(data.classNames, curve.positive),
    asked: row => row.asked,
    threshold: row => row.threshold,
    true_positives: row => row.found,
    false_positives: reached(row => row.flagged - row.found),
    false_negatives: reached(row => curve.positives - row.found),
    true_negatives: reached(rightlyPassed),
  };
  const draw = page => element("table", {}, element("thead", {}, element("tr", {}, headings)), element("tbody", {}, page.map(tableRow)));
  return pagedList({ name: "thresholds", rows, size: rows.length, fields, draw });
}

function showThresholds() {
  const curve = data.curves[question.positive.selectedIndex], measure = question.measure.value;
  curve.steps ??= stepsOf(curve);
  const target = targetOf(measure, question.typed.value);
  const range = measure === "threshold" ? "a probability from 0 to 1" : "a percentage above 0 and up to 100";
  question.problem.value = Number.isNaN(target) && question.typed.value ? `Type ${range}.` : "";

  const typed = Number.isNaN(target) ? [] : [{ ...answer(curve, measure, target), isTyped: true }];
  fill("#thresholds", () => answerTable(curve, [...typed, ...USUAL.map(usual => answer(curve, ...usual))]));
  for (const part of document.querySelectorAll("[data-positive]")) part.hidden = Number(part.dataset.positive) !== curve.positive;
}

question.oninput = showThresholds;
question.onsubmit = event => event.preventDefault();
addEventListener("pageshow", showThresholds); // by then the browser has put back what was typed before a reload
showThresholds();

// Making elements. What a model or a user wrote only ever becomes a text node, and is never parsed as HTML.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Control characters are invisible, and a direction override would reorder the text around it. So we show their codes.
const HIDDEN = /((?!\t)[\p{Cc}\p{Cs}\p{Bidi_Control}\p{Zl}\p{Zp}\u200b\ufeff])/u;

function visible(text) {
  return String(text).split(HIDDEN).map((part, place) => {
    if (place % 2 === 0) return part;
    if (part === "\n") return element("span", { class: "newline" }, part);
    const code = part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    return element("span", { class: "escape" }, `U+${code}`);
  });
}

function short(number) {
  if (number === null || number === undefined) return "none";
  const size = Math.abs(number);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return number.toExponential(1);
  return String(Number(size >= 100 ? number.toFixed(2) : number.toPrecision(3)));
}

// A function that writes each of these numbers with enough digits to tell it from the others, up to rounding errors.
function tellingApart(numbers) {
  const withDigits = (digits) => (number) => (number === null ? "none" : String(Number(number.toPrecision(digits))));
  const distinct = (write) => new Set(numbers.map(write)).size;
  const longer = [4, 5, 6, 7, 8, 9, 10, 11, 12].map(withDigits);
  return [short, ...longer].find((write) => distinct(write) >= distinct(longer.at(-1)));
}

const signed = (number) => (number > 0 ? "+" : "") + short(number);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// The place in `numbers` of the one that is nearest to `wanted`.
function nearest(numbers, wanted) {
  let best = 0;
  numbers.forEach((number, place) => {
    if (Math.abs(number - wanted) < Math.abs(numbers[best] - wanted)) best = place;
  });
  return best;
}

// One completion, token by token: its colours, its turns, and the numbers of the token under the pointer or the focus.

// `amount` turns a saved number into the size of a colour. A signed one is blue above zero, and orange below.
const COLOURS = {
  advantage: { label: "advantage", column: "advantage", signed: true },
  entropy: { label: "entropy", column: "entropy" },
  probability: { label: "probability", column: "logp", amount: (logp) => 1 - Math.exp(logp), ends: ["1", "0"] },
  kl: { label: "KL", column: "kl", signed: true },
  value: { label: "value", column: "value", signed: true },
};
const MEANINGS = {
  advantage: "Blue tokens are pushed up: the update makes them more likely. Orange tokens are pushed down.",
  entropy: "The stronger the colour, the less sure the model was which token to choose.",
  probability: "The stronger the colour, the less likely the token was.",
  kl: "A token's colour is its term in the KL to the reference model: blue above 0, and orange below.",
  value: "A token's colour is the reward that the critic expected just before it: blue above 0, and orange below.",
};
const NUMBERS = { logp: "log-prob", entropy: "entropy", advantage: "advantage", kl: "KL", value: "value", turn_reward: "turn's reward" };
const shownTokens = new WeakMap(); // a completion's element -> its line's `tokens`

// One scale for all these lines. It ends at their 99th percentile, or a single outlier would make the rest pale.
function colourScale(name, lines) {
  const colour = COLOURS[name];
  if (!colour) return null;
  if (colour.ends) return { ...colour, limit: 1 };
  const sizes = Float64Array.from(lines.flatMap((line) => line.tokens?.[colour.column] ?? []).filter(Boolean), Math.abs).sort();
  const limit = sizes[Math.floor(0.99 * sizes.length)] ?? 1;
  const isCut = limit < sizes.at(-1);
  const low = colour.signed ? (isCut ? "≤ " : "") + short(-limit) : "0";
  return { ...colour, limit, ends: [low, (isCut ? "≥ " : "") + (colour.signed ? signed : short)(limit)] };
}

function showLegend(legend, scale) {
  legend.hidden = !scale;
  if (!scale) return;
  const ramp = element("span", { class: `ramp ${scale.signed ? "signed" : "amount"}`, role: "img", "aria-label": "to" });
  legend.replaceChildren(`${scale.label}: ${scale.ends[0]}`, ramp, scale.ends[1]);
}

function tokenElement(tokens, place, scale) {
  const token = element("span", { class: "token", tabindex: -1, "data-place": place }, visible(tokens.text[place]));
  const number = scale && tokens[scale.column]?.[place];
  if (typeof number === "number") {
    const amount = scale.amount ? scale.amount(number) : number;
    token.style.setProperty("--tint", `var(--${scale.signed ? (amount < 0 ? "negative" : "positive") : "amount"})`);
    token.style.setProperty("--strength", `${Math.round(100 * Math.min(1, Math.abs(amount) / scale.limit))}%`);
  }
  return token;
}

// The runs of tokens that one speaker wrote: [{ acted, places }]. A turn that earned a reward ends there.
function turnsOf(tokens) {
  const turns = [];
  tokens.acted.forEach((acted, place) => {
    const goesOn = turns.at(-1)?.acted === acted && typeof tokens.turn_reward?.[place - 1] !== "number";
    if (!goesOn) turns.push({ acted, places: [] });
    turns.at(-1).places.push(place);
  });
  return turns;
}

function block(kind, speaker, content) {
  const heading = speaker && element("div", { class: "speaker" }, speaker);
  return element("div", { class: kind }, heading, element("div", { class: "text", dir: "auto" }, content));
}

const turnTitle = (number, reward) => `Turn ${number}` + (typeof reward === "number" ? ` · reward ${signed(reward)}` : "");

// A game's reply to the final turn is not among the tokens, since nothing was written after it.
const lastReply = (line) => (typeof line.tokens?.turn_reward?.at(-1) === "number" && line.turns?.at(-1).observation) || "";

function completionElement(line, scale, pattern) {
  if (!line.tokens) return element("div", { class: "completion" }, block("action", null, visible(line.completion)));
  const tokens = line.tokens;
  const elements = tokens.text.map((_, place) => tokenElement(tokens, place, scale));
  if (pattern) markMatches(elements, tokens.text, line.shared_text ?? "", pattern);
  const turns = turnsOf(tokens);
  let number = 0;
  const blocks = turns.map(({ acted, places }) => {
    const content = places.map((place) => elements[place]);
    if (!acted) return block("observation", line.calls ? "Tool reply" : "Observation", content);
    number += 1;
    return block("action", (turns.length > 1 || line.turns) && turnTitle(number, tokens.turn_reward?.[places.at(-1)]), content);
  });
  if (line.shared_text) blocks[0].lastChild.prepend(element("span", { class: "shared" }, visible(line.shared_text)));
  if (lastReply(line)) blocks.push(block("observation", "Last reply, which the model did not read", visible(lastReply(line))));
  if (elements.length) elements[0].tabIndex = 0; // Tab stops once at each completion. The arrow keys do the rest.
  const completion = element("div", { class: "completion" }, blocks);
  shownTokens.set(completion, tokens);
  return completion;
}

function markMatches(elements, pieces, start, pattern) {
  const owners = [start, ...pieces].flatMap((piece, place) => Array(piece.length).fill(place - 1)); // of each character
  for (const match of (start + pieces.join("")).matchAll(pattern)) {
    for (const place of owners.slice(match.index, match.index + match[0].length)) elements[place]?.classList.add("match");
  }
}

function showTooltip(token) {
  const tooltip = byId("tooltip");
  document.querySelector("[aria-describedby]")?.removeAttribute("aria-describedby");
  tooltip.hidden = !token;
  if (!token) return;
  const tokens = shownTokens.get(token.closest(".completion"));
  const place = Number(token.dataset.place);
  const rows = Object.entries(NUMBERS).map(([column, label]) => [label, tokens[column]?.[place]]);
  const logp = tokens.logp?.[place];
  if (typeof logp === "number") rows.unshift(["probability", Number(Math.exp(logp).toPrecision(4))]);
  const known = rows.filter(([, number]) => typeof number === "number");
  const text = tokens.text[place] ? element("bdi", { class: "text" }, "“", visible(tokens.text[place]), "”") : "part of a character";
  tooltip.replaceChildren(
    element("p", {}, `Token ${place + 1}: `, text),
    element("dl", {}, known.map(([label, number]) => [element("dt", {}, label), element("dd", {}, String(number))])),
    tokens.acted[place] ? "" : "The model read this token, and did not choose it. It is not in the loss.",
  );
  token.setAttribute("aria-describedby", "tooltip");
  const box = token.getBoundingClientRect();
  const fitsBelow = box.bottom + tooltip.offsetHeight + 12 < innerHeight;
  tooltip.style.left = `${scrollX + Math.max(0, Math.min(box.left, document.documentElement.clientWidth - 330))}px`;
  tooltip.style.top = `${scrollY + (fitsBelow ? box.bottom + 6 : box.top - tooltip.offsetHeight - 6)}px`;
}

function moveFocus(event) {
  if (event.key === "Escape") showTooltip(null);
  const token = event.target.closest?.(".token");
  if (!token) return;
  const all = token.closest(".completion").querySelectorAll(".token");
  const place = Number(token.dataset.place);
  const next = all[{ ArrowRight: place + 1, ArrowLeft: place - 1, Home: 0, End: all.length - 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  for (const other of all) other.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
}

document.addEventListener("pointerover", (event) => showTooltip(event.target.closest(".token") ?? document.querySelector(".token:focus")));
document.addEventListener("focusin", (event) => showTooltip(event.target.closest(".token")));
document.addEventListener("keydown", moveFocus);

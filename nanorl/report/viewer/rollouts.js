// Groups of rollouts side by side: choosing, sorting and drawing them.

const TOKENS_AT_ONCE = 10000; // a browser draws this many quickly. The rest wait behind a button.
const parsed = new Map();

// The saved lines of one step. `split` is "train" or "eval".
function linesOf(run, split, step) {
  const id = `${split}-${run.number}-${step}`;
  if (!parsed.has(id)) {
    const lines = JSON.parse(byId(id).textContent);
    lines.forEach((line, place) => {
      line.step = step;
      line.role = run.pairs ? ["Chosen", "Rejected"][place % 2] : null;
      line.margin = line.role === "Chosen" ? line.reward - lines[place + 1]?.reward : NaN;
      line.length = line.tokens ? sum(line.tokens.acted) + (line.shared_tokens ?? 0) : null;
    });
    Map.groupBy(lines, (line) => line.group).forEach(chooseDigits);
    parsed.set(id, lines);
  }
  return parsed.get(id);
}

// Lines that stand side by side get one way to write their rewards. The filter reads what it writes.
function chooseDigits(lines) {
  const write = tellingApart(lines.flatMap((line) => [line.reward, ...Object.values(line.rewards)]));
  for (const line of lines) line.write = write;
}

const messagesOf = (prompt) => (typeof prompt === "string" ? [{ role: "prompt", content: prompt }] : prompt);
const promptText = (line) => messagesOf(line.prompt).map((message) => message.content ?? "").join("\n");
const completionText = (line) => (line.tokens ? (line.shared_text ?? "") + line.tokens.text.join("") : line.completion);
const callText = (call) => `${call.name}(${JSON.stringify(call.arguments)}) → ${call.result}`;
const extraTexts = (line) => Object.entries(line.extras ?? {}).map(([name, text]) => `${name}: ${text}`);
const searchedTexts = (line) => [completionText(line), promptText(line), lastReply(line), extraTexts(line), (line.calls ?? []).map(callText)].flat();

function searchPattern() {
  const words = byId("search").value;
  return words ? new RegExp(words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu") : null;
}

// NaN if the box is empty or refused. It takes text, because a browser's box for numbers would turn 1/2 into 12.
function numberIn(box) {
  const number = box.value.trim() ? Number(box.value) : NaN;
  box.setCustomValidity(box.value.trim() && isNaN(number) ? "Type a number, such as 0.5." : "");
  return number;
}

function filtered(lines, pattern) {
  const range = (name) => {
    const [least, most] = [numberIn(byId(`least-${name}`)), numberIn(byId(`most-${name}`))];
    return (x) => (x === null ? isNaN(least) && isNaN(most) : !(x < least || x > most));
  };
  const [rewardFits, lengthFits, ending] = [range("reward"), range("length"), byId("ending").value];
  return lines.filter((line) => {
    if (!rewardFits(line.reward && Number(line.write(line.reward))) || !lengthFits(line.length)) return false;
    if (byId("task").value && line.task !== byId("task").value) return false;
    if (ending !== "any" && line.finished !== (ending === "finished")) return false;
    return !pattern || searchedTexts(line).some((text) => text.search(pattern) >= 0);
  });
}

// The lowest key comes first.
const SORT_KEYS = {
  sampled: () => 0,
  best: (line) => -(line.reward ?? -Infinity),
  worst: (line) => line.reward ?? Infinity,
  longest: (line) => -(line.length ?? line.completion.length),
  shortest: (line) => line.length ?? line.completion.length,
  truncated: (line) => Number(line.finished),
};

// Groups stay together, in the order of their first lines.
function sortedGroups(lines) {
  const key = SORT_KEYS[byId("sort").value];
  const sorted = lines.toSorted((a, b) => key(a) - key(b) || 0);
  return [...Map.groupBy(sorted, (line) => `${line.step}/${line.group}`).values()];
}

function promptElement(line) {
  const messages = messagesOf(line.prompt).map(({ role, content, tool_calls }) => {
    return block("message", role, visible((content ?? "") + (tool_calls ? JSON.stringify(tool_calls) : "")));
  });
  return element("div", { class: "prompt" }, element("div", {}, messages));
}

function rolloutElement(run, line, scale, pattern, title) {
  const fact = (...content) => element("span", {}, content);
  const isScored = line.reward !== null || Object.keys(line.rewards).length > 0;
  const figures = [
    title && element("b", {}, title),
    line.role && element("b", {}, line.role),
    isScored && fact(run.pairs ? "score " : "reward ", element("b", { class: "reward", title: line.reward }, line.write(line.reward))),
    !isNaN(line.margin) && fact("margin ", element("b", { class: "margin" }, signed(line.margin))),
    typeof line.advantage === "number" && fact("advantage ", element("b", {}, signed(line.advantage))),
  ];
  const parts = Object.entries(line.rewards).map(([name, value]) => {
    const weight = run.weights[line.task ?? ""]?.[name] ?? 1;
    return fact(visible(name), ` reward: ${line.write(value)}`, weight !== 1 && ` × ${weight}`);
  });
  const details = [
    parts,
    line.shaping && fact(`penalties ${signed(line.shaping)}`),
    extraTexts(line).map((text) => fact(visible(text))),
    Object.entries(line.info ?? {}).map(([name, value]) => fact(visible(`info ${name}: ${value}`))),
    line.tokens && fact(counted(line.length, "token")),
    !line.finished && element("span", { class: "alarm" }, "truncated"),
    line.in_loss === false && fact("not in the loss"),
  ];
  const head = [figures, details].map((facts) => element("p", { class: "facts" }, facts));
  const calls = (line.calls ?? []).map((call) => {
    return block("call", `Tool call of turn ${call.turn}${call.failed ? ", which failed" : ""}`, visible(callText(call)));
  });
  return element("article", { class: "rollout" }, head, completionElement(line, scale, pattern), calls);
}

// Draw each list of lines with `draw`, as many as are quick. A button draws the next ones.
function showSome(container, lists, draw) {
  let [shown, tokens] = [0, 0];
  for (; shown < lists.length && tokens < TOKENS_AT_ONCE; shown++) {
    container.append(...draw(lists[shown]));
    tokens += sum(lists[shown].map((line) => 20 + (line.tokens?.text.length ?? 0)));
  }
  if (shown === lists.length) return;
  const more = element("button", { type: "button" }, `Show more (${lists.length - shown} left)`);
  more.onclick = () => {
    const last = more.previousElementSibling;
    more.remove();
    showSome(container, lists.slice(shown), draw);
    last.nextElementSibling.querySelector(".token")?.focus();
  };
  container.append(more);
}

const problemOf = (line) => (line.task ? `${line.task}/${line.group}` : String(line.group));
const taskOf = (line) => (line.task ? visible(` · task: ${line.task}`) : "");
const goldOf = (line) => (line.gold === null || line.gold === undefined ? "" : visible(` · gold answer: ${line.gold}`));

function thinning({ steps, saved }, noun) {
  return steps.length < saved ? ` To stay small, this page holds ${steps.length} of the ${counted(saved, noun)}.` : "";
}

function showGroups(run, step, colour) {
  const steps = byId("every-step").checked ? run.train.steps : [step];
  const saved = steps.flatMap((each) => linesOf(run, "train", each));
  const pattern = searchPattern();
  const lines = filtered(saved, pattern);
  const scale = colourScale(colour, saved);
  showLegend(byId("legend"), scale);
  byId("meaning").textContent = MEANINGS[colour] ?? "";
  const where = steps.length > 1 ? counted(steps.length, "step") : `step ${step}`;
  const hint = run.train.steps.length < run.train.saved ? " nanorl report --html FILE --step N adds any other." : "";
  byId("count").textContent = `${lines.length.toLocaleString("en")} of ${counted(saved.length, "saved rollout")} in ${where}.`;
  byId("count").append(thinning(run.train, "step") + hint);
  byId("groups").replaceChildren();
  showSome(byId("groups"), sortedGroups(lines), (group) => {
    const title = element("h3", {}, `Step ${group[0].step}, group ${group[0].group}`, taskOf(group[0]), goldOf(group[0]));
    const cards = element("div", { class: "side-by-side" }, group.map((line) => rolloutElement(run, line, scale, pattern)));
    return [element("div", { class: "group" }, title, promptElement(group[0]), cards)];
  });
}

function showAnswers(run, problem) {
  const evaluations = run.eval.steps.map((step) => {
    return linesOf(run, "eval", step).filter((line) => problemOf(line) === problem).slice(0, run.pairs ? 2 : 1);
  });
  const first = evaluations.flat()[0];
  chooseDigits(evaluations.flat());
  const scale = evaluations.flat().some((line) => line.tokens) ? colourScale("probability") : null;
  showLegend(byId("held-out-legend"), scale);
  byId("held-out-count").textContent = thinning(run.eval, "evaluation");
  const cards = element("div", { class: "side-by-side" });
  showSome(cards, evaluations, (lines) => lines.map((line) => rolloutElement(run, line, scale, null, `Step ${line.step}`)));
  const title = element("h3", {}, `Evaluation problem ${first.group + 1}`, taskOf(first), goldOf(first));
  byId("answers").replaceChildren(element("div", { class: "group" }, title, promptElement(first), cards));
}

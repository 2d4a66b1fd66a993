// The page's state, and its controls.

const index = JSON.parse(byId("index").textContent);
index.runs.forEach((run, number) => (run.number = number));
const state = { run: null, step: null, colour: null, pointAt: null }; // step and colour: null until the reader chooses

function showComparison({ cells, notes, panel }) {
  const [head, ...rows] = cells;
  const row = (tag, texts) => element("tr", {}, texts.map((text, place) => element(tag, { "data-title": head[place] }, visible(text))));
  byId("table").append(element("thead", {}, row("th", head)), element("tbody", {}, rows.map((texts) => row("td", texts))));
  byId("notes").append(...notes.map((note) => element("li", {}, visible(note))));
  const lastStep = Math.max(0, ...panel.series.map((series) => series.steps.at(-1) ?? 0));
  const chart = new Chart(panel, 0, lastStep);
  chart.listen(chart.pointAt.bind(chart), chart.pointAt.bind(chart));
  chart.pointAt(lastStep);
  byId("compared-curves").append(chart.figure);
  byId("alarms").append(...index.runs.flatMap(alarmsOf));
  byId("comparison").hidden = false;
}

function alarmsOf(run) {
  const alarms = run.findings.filter((finding) => finding.level === "alarm");
  if (!alarms.length) return [];
  const button = element("button", { type: "button" }, visible(run.choice));
  button.onclick = () => {
    byId("run").value = run.number;
    showRun();
    writeAddress();
    byId("findings").scrollIntoView();
  };
  const names = alarms.map(({ kind, step, now }) => `${kind.replaceAll("_", " ")} (step ${step}${now ? "" : ", has passed"})`);
  const title = element("b", { class: "alarm" }, `${counted(alarms.length, "alarm")}: ${names.join(", ")}. `);
  return [element("li", {}, button, element("p", {}, title, visible(alarms[0].evidence)))];
}

function showRun() {
  const run = (state.run = index.runs[byId("run").value]);
  document.title = `${run.name} · nanorl`;
  byId("name").replaceChildren(element("span", {}, visible(run.name)));
  byId("summary").textContent = run.summary + (run.ours ? "" : ". A log holds no rollouts, so there are only curves.");
  byId("unfinished").hidden = !run.unfinished;
  byId("of-pairs").hidden = !run.pairs;
  byId("of-samples").hidden = !Object.values(run.weights).some((weights) => Object.keys(weights).length);
  byId("task").replaceChildren(new Option("all", ""), ...run.tasks.map((name) => new Option(name)));
  byId("task-choice").hidden = !run.tasks.length;
  readAddress([byId("task")]);
  state.pointAt = showCurves(run, openStep);

  byId("rollouts").hidden = byId("curves-hint").hidden = !run.train.steps.length;
  if (run.train.steps.length) {
    byId("step").max = run.train.steps.length - 1;
    showColourChoices(run.columns);
    showStep();
  }

  byId("held-out").hidden = !run.eval.steps.length;
  if (run.eval.steps.length) {
    const problems = new Map(linesOf(run, "eval", run.eval.steps[0]).map((line) => [problemOf(line), line]));
    const title = (line) => `${line.task ?? ""} ${line.group + 1}. ${messagesOf(line.prompt).at(-1).content}`.trimStart();
    const option = ([problem, line]) => new Option(title(line).slice(0, 140), problem);
    byId("problem").replaceChildren(...[...problems].map(option));
    readAddress([byId("problem")]);
    showAnswers(run, byId("problem").value);
  }
}

function showColourChoices(columns) {
  const names = Object.keys(COLOURS).filter((name) => columns.includes(COLOURS[name].column));
  const chosen = [state.colour, state.run.pairs && "kl", names[0]].find((name) => names.includes(name));
  const choices = names.map((name) => {
    const button = element("input", { type: "radio", name: "colour", value: name, autocomplete: "off" });
    button.checked = name === chosen;
    return element("label", {}, button, COLOURS[name].label);
  });
  byId("colours").replaceChildren(byId("colours").firstElementChild, ...choices);
  byId("colours").hidden = !names.length;
}

// The chosen step, or the nearest whose rollouts the page holds.
function showStep() {
  const place = nearest(state.run.train.steps, state.step ?? index.step ?? state.run.last);
  const step = state.run.train.steps[place];
  byId("step").value = place;
  byId("step").setAttribute("aria-valuetext", step);
  byId("step-number").textContent = step;
  state.pointAt(step);
  showTooltip(null);
  showGroups(state.run, step, byId("colours").querySelector(":checked")?.value);
}

function openStep(step) {
  if (!state.run.train.steps.length) return state.pointAt(step);
  byId("every-step").checked = false;
  state.step = step;
  showStep();
  writeAddress();
  byId("step").focus({ preventScroll: true });
  byId("rollouts").scrollIntoView();
}

function showAddress() {
  const values = readAddress(KEPT);
  state.step = /^\d+$/.test(values.get("step")) ? Number(values.get("step")) : null;
  state.colour = values.get("colour");
  showRun();
}

document.oninput = ({ target }) => {
  if (target.name === "colour") state.colour = target.value;
  if (target.id === "step") {
    state.step = state.run.train.steps[target.value];
    byId("every-step").checked = false;
  } else writeAddress(); // browsers limit how often the address changes, so the slider waits until it is let go
  if (target.id === "run") showRun();
  else if (target.id === "problem") showAnswers(state.run, target.value);
  else showStep();
};
byId("step").onchange = writeAddress;
window.onhashchange = showAddress;
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};

byId("run").append(...index.runs.map((run) => new Option(run.choice, run.number)));
byId("run-choice").hidden = index.runs.length < 2;
if (index.comparison) showComparison(index.comparison);
showAddress();

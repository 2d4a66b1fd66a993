// The page's state, and its controls.

const index = JSON.parse(byId("index").textContent);
index.runs.forEach((run, number) => (run.number = number));
const state = { run: null, step: null, colour: null, pointAt: null };

function showComparison({ cells, notes, panel }) {
  const [head, ...rows] = cells;
  const row = (tag, texts) => element("tr", {}, texts.map((text) => element(tag, {}, visible(text))));
  byId("table").append(element("thead", {}, row("th", head)), element("tbody", {}, rows.map((texts) => row("td", texts))));
  byId("notes").append(...notes.map((note) => element("li", {}, visible(note))));
  const lastStep = Math.max(0, ...panel.series.map((series) => series.steps.at(-1) ?? 0));
  const chart = new Chart(panel, 0, lastStep);
  chart.plot.onpointermove = (event) => chart.pointAt(chart.stepUnder(event));
  chart.pointAt(lastStep);
  byId("compared-curves").append(chart.figure);
  byId("comparison").hidden = false;
}

function showRun(run) {
  state.run = run;
  document.title = `${run.name} · nanorl`;
  byId("name").replaceChildren(element("span", {}, visible(run.name)));
  byId("summary").textContent = run.summary + (run.ours ? "" : ". A log holds no rollouts, so there are only curves.");
  state.pointAt = showCurves(run, openStep);

  byId("rollouts").hidden = byId("curves-hint").hidden = !run.train.steps.length;
  if (run.train.steps.length) {
    byId("step").max = run.train.steps.length - 1;
    showColourChoices(run.columns);
    goTo(state.step ?? index.step ?? run.last);
  }

  byId("held-out").hidden = !run.eval.steps.length;
  if (run.eval.steps.length) {
    const problems = new Map(linesOf(run, "eval", run.eval.steps[0]).map((line) => [line.group, line]));
    const option = ([group, line]) => new Option(`${group + 1}. ${messagesOf(line.prompt).at(-1).content}`.slice(0, 140), group);
    byId("problem").replaceChildren(...[...problems].map(option));
    showAnswers(run, Number(byId("problem").value));
  }
}

function showColourChoices(columns) {
  const names = Object.keys(COLOURS).filter((name) => columns.includes(COLOURS[name].column));
  if (!names.includes(state.colour)) state.colour = state.run.pairs && names.includes("kl") ? "kl" : names[0];
  const choices = names.map((name) => {
    const button = element("input", { type: "radio", name: "colour", value: name });
    button.checked = name === state.colour;
    return element("label", {}, button, COLOURS[name].label);
  });
  byId("colours").replaceChildren(byId("colours").firstElementChild, ...choices);
  byId("colours").hidden = !names.length;
}

// The nearest step whose rollouts the page holds.
function goTo(wanted) {
  const place = nearest(state.run.train.steps, wanted);
  state.step = state.run.train.steps[place];
  byId("step").value = place;
  byId("step").setAttribute("aria-valuetext", state.step);
  byId("step-number").textContent = state.step;
  state.pointAt(state.step);
  showTooltip(null);
  showGroups(state.run, state.step, state.colour);
}

function openStep(step) {
  if (!state.run.train.steps.length) return state.pointAt(step);
  byId("every-step").checked = false;
  goTo(step);
  byId("step").focus({ preventScroll: true });
  byId("rollouts").scrollIntoView();
}

byId("toolbar").oninput = ({ target }) => {
  if (target.name === "colour") state.colour = target.value;
  if (target.id === "step") byId("every-step").checked = false;
  goTo(state.run.train.steps[byId("step").value]);
};
byId("problem").oninput = ({ target }) => showAnswers(state.run, Number(target.value));
byId("run").oninput = ({ target }) => showRun(index.runs[target.value]);
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};

byId("run").append(...index.runs.map((run) => new Option(run.choice, run.number)));
byId("run-choice").hidden = index.runs.length < 2;
if (index.comparison) showComparison(index.comparison);
showRun(index.runs[0]);

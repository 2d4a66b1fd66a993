// The controls' values live in the address, so a reload, the Back button and a link all show the same rollouts.
// Each control has autocomplete="off", or the browser would restore it on its own, after the page is drawn.

const KEPT = [...document.querySelectorAll("select, input:not(#step)")];
const valueOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
const defaultOf = (control) => (control.type === "checkbox" ? "false" : (control.options?.[0]?.value ?? ""));

function writeAddress() {
  const changed = KEPT.filter((control) => valueOf(control) !== defaultOf(control));
  const values = new URLSearchParams(changed.map((control) => [control.id, valueOf(control)]));
  for (const name of ["step", "colour"]) if (state[name] !== null) values.set(name, state[name]);
  if (location.protocol !== "about:") history.replaceState(null, "", `#${values}`); // a notebook's frame has no address
}

function readAddress(controls) {
  const values = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    if (control.type === "checkbox") control.checked = values.get(control.id) === "true";
    else control.value = values.get(control.id) ?? defaultOf(control);
    if (control.selectedIndex === -1) control.selectedIndex = 0; // this page has no such choice
  }
  return values;
}

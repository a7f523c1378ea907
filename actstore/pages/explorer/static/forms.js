// A view's settings are the fields of a form, and the URL holds their values.
const link = (view, values = {}) =>
  `#/${view}?${new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== "" && value !== false))}`;

const field = (label, control, kind = "") => h(`label${kind}`, null, h("span", null, label), control);
const words = (label, name, value, more) => field(label, h("input", { name, value, spellcheck: "false", autocomplete: "off", ...more }), ".wide");
const number = (label, name, value, more) => field(label, h("input", { type: "number", name, value, min: 0, required: true, ...more }));
const tick = (label, name, value) => h("label.check", null, h("input", { type: "checkbox", name, value: "true", checked: Boolean(value) }), h("span", null, label));
const filter = (value, name = "where", label = "Filter (SQL)") => words(label, name, value, { placeholder: "all rows" });

// Each option is a value, or a value with its label. A value from the URL stays, so that the server can say what is wrong with it.
function menu(label, name, options, value) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (value && !pairs.some(([one]) => one === value)) pairs.push([value, value]);
  return field(label, h("select", { name }, pairs.map(([one, shown]) => h("option", { value: one, selected: one === value }, shown))));
}

// If it is `live`, a menu or a box submits it at once.
function form(fields, action, onsubmit, live = true) {
  const element = h("form.fields", null, fields, h("button", { type: "submit", name: "submit" }, action));
  element.onsubmit = (event) => {
    event.preventDefault();
    onsubmit(Object.fromEntries(new FormData(element)));
  };
  element.onchange = ({ target }) => live && target.matches("select, [type=checkbox]") && element.requestSubmit();
  return element;
}

const layerName = (hook) => hook.replace(/^blocks\.(\d+)\.(?:hook_)?(.*)/, "$2 $1");
const layerMenu = (hooks, value) => menu("Layer", "hook", hooks.map((hook) => [hook, layerName(hook)]), value);

// The hook that was asked for or, if these lack it, the block's output in the middle.
function hookAmong(hooks, asked) {
  const outputs = hooks.filter((hook) => hook.endsWith("resid_post")), likely = outputs.length ? outputs : hooks;
  return hooks.includes(asked) ? asked : likely[likely.length >> 1];
}

const membersOf = (store, union) => (union ?? "").split("+").flatMap((name) => store.datasets.filter((one) => one.dataset === name));
const withRows = (store) => store.datasets.filter((one) => one.complete && one.keep !== "stats");
const namesOf = (datasets) => datasets.map((one) => one.dataset);

// A menu of the datasets, and one of those that can join the chosen ones in a union.
function datasetMenus(store, value) {
  const chosen = value.split("+"), names = namesOf(withRows(store));
  const keep = membersOf(store, value)[0]?.keep, others = namesOf(withRows(store).filter((one) => one.keep === keep && !chosen.includes(one.dataset)));
  const together = menu("Together with", "", [["", "nothing more"], ...others]), first = menu("Dataset", "dataset", names, value);
  together.onchange = ({ target }) => first.lastChild.append(new Option("", `${value}+${target.value}`, true, true));
  return [first, others.length > 0 && together];
}

function hooksOf(store, union) {
  const [first, ...others] = membersOf(store, union);
  return first?.hook_names.filter((hook) => others.every((one) => one.hook_names.includes(hook))) ?? [];
}

// `by` is "vector:NAME", "neuron" or "like". The last two take their number from `index`.
const scoreOptions = (store) => [...store.vectors.map(({ vector }) => [`vector:${vector}`, `the vector ${vector}`]), ["neuron", "one neuron"]];
const scoreValues = ({ by = "", index = 0 }) => (by.startsWith("vector:") ? { vector: by.slice(7) } : by === "none" ? {} : { [by]: index });

const originOf = ({ dataset, sequence, position }) => `${dataset}, sequence ${sequence}${position == null ? "" : `, position ${position}`}`;

function table(columns, rows) {
  const cell = (tag, value, properties, ...content) => h(typeof value === "number" ? `${tag}.number` : tag, properties, content);
  return h("table", null, h("thead", null, h("tr", null, columns.map((name, i) => cell("th", rows[0][i], { scope: "col" }, name)))),
    h("tbody", null, rows.map((row) => h("tr", null, row.map((value, i) =>
      cell("td", value, { "data-column": columns[i] }, h("span", null, typeof value === "number" ? value.toLocaleString("en") : value)))))));
}

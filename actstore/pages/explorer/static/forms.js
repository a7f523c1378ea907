// A view's settings are the fields of a form, and the URL holds their values.
const link = (view, values = {}) => `#/${view}?${new URLSearchParams(given(values))}`;
const linkTo = (label, view, values, more) => h("a", { href: link(view, values), ...more }, label);

const field = (label, control, kind = "") => h(`label${kind}`, null, h("span", null, label), control);
const words = (label, name, value, more, kind = ".words") => field(label, h("input", { name, value, spellcheck: "false", autocomplete: "off", ...more }), kind);
const number = (label, name, value, more) => field(label, h("input", { type: "number", name, value, min: 0, required: true, ...more }));
const tick = (label, name, value) => h("label.check", null, h("input", { type: "checkbox", name, value: "true", checked: Boolean(value) }), h("span", null, label));
const filter = (value, name = "where", label = "Filter (SQL)") => words(label, name, value, { placeholder: "all rows" }, ".wide");

// Each option is a value, or a value with its label.
const pairsOf = (options) => options.map((option) => (Array.isArray(option) ? option : [option, option]));
const optionsOf = (options, value) => pairsOf(options).map(([one, shown]) => h("option", { value: one, selected: one === value }, shown));
const menu = (label, name, options, value) => field(label, h("select", { name }, optionsOf(options, value)));

// The value that was asked for, if it is among the options.
function among(options, asked, otherwise = pairsOf(options)[0]?.[0]) {
  return pairsOf(options).some(([one]) => one === asked) ? asked : otherwise;
}

const valuesOf = (element) => given(Object.fromEntries(new FormData(element)));

// If it is `live`, a menu or a box submits it at once.
function form(fields, action, onsubmit, live = true) {
  const submit = h("button", { type: "submit", name: "submit" }, action);
  const last = fields.at(-1);
  const element = h("form.fields", null, last?.matches?.(".wide") ? [fields.slice(0, -1), h("div.fields.last", null, last, submit)] : [fields, submit]);
  element.onsubmit = (event) => {
    event.preventDefault();
    onsubmit(valuesOf(element));
  };
  if (live) element.onchange = ({ target }) => target.matches("select, [type=checkbox]") && element.requestSubmit();
  return element;
}

// On a phone they are folded away, since they would fill the screen.
function settings(summary, content) {
  const earlier = document.querySelector("main .settings");
  const open = innerWidth > 760 || (earlier?.open && earlier.contains(document.activeElement) && document.activeElement.matches("select"));
  return h("details.settings", { open }, h("summary", null, "Settings ", h("span.note", null, summary)), content);
}

const facts = (pairs) => h("dl", null, Object.entries(pairs).map(([name, value]) => value != null && [h("dt", null, name), h("dd", null, h("bdi", null, value))]));
const tokenChip = (token, score) => h("span.token", { title: score?.toPrecision(4) }, token);

// Details beside a view. While they hold only a hint, they take no room on a phone's screen.
const hint = (text) => h("p.note.hint", null, text);
const closeButton = (aside, text) => button("×", () => keepingFocus(fill(aside, hint(text))), { class: "close", "aria-label": "Close" });

function table(columns, rows) {
  const cell = (tag, value, properties, content) => h(typeof value === "number" ? `${tag}.number` : tag, properties, content);
  const shown = (value) => h("span", null, typeof value === "number" ? value.toLocaleString("en") : value);
  return h("table", null,
    h("thead", null, h("tr", null, columns.map((name, i) => cell("th", rows[0][i], { scope: "col" }, name)))),
    h("tbody", null, rows.map((row) => h("tr", null, row.map((value, i) => cell("td", value, { "data-column": columns[i] }, shown(value)))))));
}

// Passages with their scores. `href(passage)` leads to the whole text.
function rankedList(passages, href) {
  return h("ol.passages", null, passages.map((one) => h("li", null,
    h("strong.score", null, one.score.toPrecision(4)), " ", h("a.note", { href: href(one) }, originOf(one)), h("p", { dir: "auto" }, passage(one)))));
}

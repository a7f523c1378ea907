// A map's legend. A click on a class shows it alone, and further clicks add classes or take them away.
const MOST_IN_LEGEND = 200;

// null stands for the points without a value, and "" for all the numbers of a scale.
const classOf = ({ classes }, code) => (code < 0 ? null : classes?.[code] ?? "");
const classLabel = (value) => (value == null ? "no value" : value.trim() ? value : JSON.stringify(value));

function valueAt(coloring, index) {
  const { codes, values } = coloring;
  if (!values || codes[index] < 0) return classLabel(classOf(coloring, codes[index]));
  return Number.isInteger(values[index]) ? String(values[index]) : String(Number(values[index].toPrecision(6)));
}

// `only` lists the classes that are shown. If it is empty, all are.
function legendOf(coloring, only, onchange) {
  const { name, codes, values, low, high, colors, clipped } = coloring;
  const counts = new Map();
  for (const code of codes) if (code < 0 || !values) counts.set(code, (counts.get(code) ?? 0) + 1);
  const order = counts.size > 12 ? (a, b) => counts.get(b) - counts.get(a) : (a, b) => (a < 0) - (b < 0) || a - b;
  const listed = [...counts.keys()].sort(order).slice(0, MOST_IN_LEGEND);

  const entry = (code) => {
    const value = classOf(coloring, code);
    const isOn = only.includes(value);
    const content = [
      h("i", { style: `background: ${colors[code] ?? NO_VALUE}` }),
      h("bdi", null, classLabel(value)), " ", h("span.note", null, counts.get(code).toLocaleString("en")),
    ];
    const toggle = () => onchange(isOn ? only.filter((other) => other !== value) : [...only, value], code);
    return h("li", { class: only.length > 0 && !isOn && "off" }, button(content, toggle, { "aria-pressed": String(isOn), "data-code": code }));
  };

  const [left, middle, right] = values ? distinct([low, (low + high) / 2, high]) : [];
  return [
    h("strong", null, name), " ",
    only.length > 0 && button("Show all", () => onchange([], listed[0]), { class: "link note" }),
    values && scaleBar(colors, clipped ? [`≤ ${left}`, middle, `≥ ${right}`] : [left, middle, right]),
    h("ul", null, listed.map(entry), counts.size > listed.length && h("li.note", null, `and ${counted(counts.size - listed.length, "more value")}`)),
  ];
}

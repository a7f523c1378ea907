// Builds elements. A string child becomes a text node, so a user's text can never become markup.
function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (value == null || value === false) continue;
    if (key.startsWith("on")) element[key] = value;
    else element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, ...children);
}

function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) fragment.append(child);
  element.replaceChildren(fragment);
  return element;
}

const button = (label, onclick, properties) => h("button", { type: "button", onclick, ...properties }, label);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Numbers with the fewest digits that tell them apart.
function distinct(numbers) {
  const written = (digits) => numbers.map((n) => (Number.isInteger(n) ? String(n) : String(Number(n.toPrecision(digits)))));
  let digits = 3;
  while (digits < 17 && new Set(written(digits)).size < new Set(numbers).size) digits++;
  return written(digits);
}

// A text with one token marked.
const passage = ({ before, token, after }) => [before, token ? h("mark", null, token) : null, after];

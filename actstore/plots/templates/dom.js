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
const reveal = (element) => element.scrollIntoView({ block: "nearest", inline: "nearest" });

// Numbers with the fewest digits that tell them apart.
function distinct(numbers) {
  const written = (digits) => numbers.map((n) => (Number.isInteger(n) ? String(n) : String(Number(n.toPrecision(digits)))));
  let digits = 3;
  while (digits < 17 && new Set(written(digits)).size < new Set(numbers).size) digits++;
  return written(digits);
}

const scaleBar = (colors, ends) =>
  h("div.scale", null, h("div", { style: `background: linear-gradient(to right, ${colors})` }), ends.map((end) => h("span", null, end)));

// What a reader sees as one character, such as a flag, can be several. A browser draws it whole only within one element.
const charactersOf = (text) => new Intl.Segmenter().segment(text);

// A text with one token marked.
function passage({ before = "", token = "", after = "" }) {
  const text = before + token + after;
  if (!token) return text;
  const characters = charactersOf(text);
  const start = characters.containing(before.length).index;
  const last = characters.containing(before.length + token.length - 1);
  const end = last.index + last.segment.length;
  return [text.slice(0, start), h("mark", null, text.slice(start, end)), text.slice(end)];
}

const originOf = ({ dataset, sequence, position }) => `${dataset}, sequence ${sequence}${position == null ? "" : `, position ${position}`}`;

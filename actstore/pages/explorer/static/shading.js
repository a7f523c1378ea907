// A text with its tokens shaded, and the grid of those tokens by layers.
const shade = (share) => `rgba(${share < 0 ? "30, 130, 210" : "235, 125, 0"}, ${(0.65 * Math.min(Math.abs(share), 1)).toFixed(3)})`;

// How far a row's score lies from the middle of its layer's scale, where 1 is the scale's end.
const shareOf = (layer, index) => (layer?.scores[index] == null ? 0 : (layer.scores[index] - layer.centre) / layer.reach);

// The text as pieces in order, each with the indices of its rows. Tokens that share a character form one piece, so the
// text is drawn as it was written. A piece without rows has characters that no stored row covers.
function piecesOf({ text, rows }) {
  const offsets = [0]; // of each code point, by which the server counts
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  const ends = new Set([...charactersOf(text)].map(({ index }) => index)).add(text.length);
  const pieces = [];
  let done = 0;
  const reach = (end, piece) => {
    while (!ends.has(end)) end++;
    piece.text += text.slice(done, Math.max(done, end));
    done = Math.max(done, end);
  };
  const skipTo = (start) => {
    while (!ends.has(start)) start--;
    if (start > done) pieces.push({ text: text.slice(done, start), rows: [] });
    done = Math.max(done, start);
  };
  rows.forEach(({ start, end, position }, index) => {
    if (start == null) {
      if (position > 0 && index === rows.length - 1 && !rows[index].token.startsWith("position")) skipTo(text.length); // as [SEP] ends a text
      return pieces.push({ text: "", rows: [index] });
    }
    skipTo(offsets[start]);
    if (offsets[start] >= done || !pieces.at(-1)?.text) pieces.push({ text: "", rows: [] });
    pieces.at(-1).rows.push(index);
    reach(offsets[end], pieces.at(-1));
  });
  skipTo(text.length);
  return pieces;
}

// The pieces' elements in blocks: one for each turn of a conversation, and one for the template's tokens between turns.
function turnsOf(pieces, rows) {
  const isConversation = rows.some(({ columns }) => "role" in columns && "turn" in columns);
  const blocks = [];
  for (const piece of pieces) {
    const { role, turn } = (isConversation && rows[piece.rows[0]]?.columns) || {};
    const last = blocks.at(-1);
    if (!last || (piece.rows.length && (last.role !== role || last.turn !== turn))) blocks.push({ role, turn, elements: [] });
    blocks.at(-1).elements.push(piece.element);
  }
  return blocks.map(({ role, elements }) => (role == null
    ? h(isConversation ? "p.template" : "p", { dir: "auto" }, elements)
    : h("section.turn", { "data-role": role, "aria-label": role }, h("h3", null, role), h("p", { dir: "auto" }, elements))));
}

class ShadedText {
  // `onchoose(index, hook)` hears of a click on a token, and of its layer if that was in the grid.
  constructor(read, onchoose) {
    const { rows, layers } = (this.read = read);
    this.pieces = piecesOf(read);
    for (const piece of this.pieces) {
      const onclick = () => onchoose(piece.rows[(piece.rows.indexOf(this.chosen) + 1) % piece.rows.length]);
      if (!piece.rows.length) piece.element = piece.text;
      else if (piece.text) piece.element = h(piece.text.startsWith("\n") ? "span.row.break" : "span.row", { onclick }, piece.text);
      else piece.element = h("bdi.row.outside", { onclick }, rows[piece.rows[0]].token);
    }
    this.text = h("div.shaded", { tabindex: 0, "aria-label": "The text. Arrow keys choose a token and a layer." }, turnsOf(this.pieces, rows));

    // One element for each token, with its layers as stripes, keeps a long text quick.
    this.hooks = Object.keys(layers);
    this.columns = this.hooks.length > 1 ? rows.map(({ token }, index) => {
      const stripes = this.hooks.map((hook, i) => `${shade(shareOf(layers[hook], index))} calc(var(--cell) * ${i}) calc(var(--cell) * ${i + 1})`);
      const cells = h("div.cells", { style: `background: linear-gradient(${stripes})` });
      const hookAt = ({ target, offsetY }) => (target === cells ? this.hooks[Math.floor((offsetY / cells.clientHeight) * this.hooks.length)] : undefined);
      return h("div", { onclick: (event) => onchoose(index, hookAt(event)) }, cells, h("bdi", null, token));
    }) : [];
    this.layers = this.hooks.map((hook) => button(layerName(hook), () => onchoose(this.chosen, hook), { class: "link" }));
    this.grid = this.columns.length > 0 && h("div.grid", { style: `--layers: ${this.hooks.length}` }, h("div.layers", null, this.layers), this.columns);
  }

  // A piece of several tokens takes the strongest shade among them.
  paint(hook) {
    const layer = this.read.layers[hook];
    for (const { element, rows } of this.pieces.filter((piece) => piece.rows.length)) {
      const shares = rows.map((index) => shareOf(layer, index));
      element.style.background = shade(shares.reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a)));
      element.title = rows.map((index) => `${this.read.rows[index].token}  ${layer?.scores[index]?.toPrecision(4) ?? ""}`.trim()).join("\n");
    }
    this.layers.forEach((one, i) => (one.ariaCurrent = this.hooks[i] === hook ? "true" : null));
    if (this.grid) this.grid.style.setProperty("--layer", this.hooks.indexOf(hook));
  }

  pieceOf(index) {
    return this.pieces.find((piece) => piece.rows.includes(index));
  }

  // It gives the token's element in the text.
  mark(index) {
    for (const element of this.marked ?? []) element.ariaCurrent = null;
    this.chosen = index;
    this.marked = [this.pieceOf(index).element, this.columns[index]].filter(Boolean);
    for (const element of this.marked) element.ariaCurrent = "true";
    const { grid } = this, left = this.columns[index]?.offsetLeft - grid.scrollLeft;
    if (left < 120 || left > grid.clientWidth - 30) grid.scrollLeft += left - grid.clientWidth / 2;
    return this.marked[0];
  }
}

// A map of points, with what it shows beside it: the legend, one point's text, and the selected points' texts.
const LISTED = 50; // texts of a selection at a time

class PointMap {
  // `describe(indices, whole)` gives the points' passages, `search(words)` gives the indices of those whose texts hold
  // the words (or nothing, if it fails), and `onchange(state)` hears of each change of the state.
  constructor({ describe, search, onchange = () => {} }) {
    Object.assign(this, { describe, search, onchange, state: {}, selected: [], found: null, shown: null });
    this.plane = new Plane({
      view: (view) => this.change({ view }),
      hover: (index) => index != null && index !== this.shown && this.state.pin == null && this.show(index),
      pin: (index) => this.pin(index),
      region: (region) => this.narrow({ region }),
    });
    this.legend = h("div.legend");
    this.reading = h("div.reading", { "aria-live": "polite" });
    this.heading = h("h3");
    this.actions = h("div.actions");
    this.list = h("div");
    this.selection = h("div.selection", { hidden: true }, this.heading, this.actions, this.list);
    this.caption = h("p.caption.note");
    this.more = h("div");
    this.side = h("div.side", null, this.legend, this.reading, this.selection, this.caption, this.more);
    this.element = h("div.map", null, this.tools(), this.plane.element, this.side);
  }

  tools() {
    const { plane } = this;
    const lasso = button("Select", () => {
      plane.isLasso = plane.element.classList.toggle("lasso");
      lasso.setAttribute("aria-pressed", plane.isLasso);
    }, { "aria-pressed": "false", title: "Draw around points. So does dragging with Shift." });
    this.box = h("input", { type: "search", placeholder: "Search", "aria-label": "Search the texts" });
    this.box.oninput = () => {
      clearTimeout(this.typing);
      this.typing = setTimeout(() => this.narrow({ search: this.box.value }), 250);
    };
    return h("div.tools", null, lasso,
      button("All in view", () => plane.encloseView(), { "aria-label": "Select all in view" }),
      button("+", () => plane.zoom(0.5), { "aria-label": "Zoom in" }),
      button("−", () => plane.zoom(2), { "aria-label": "Zoom out" }),
      button("Reset", () => plane.look(null), { "aria-label": "Reset the view" }),
      this.box);
  }

  // `points` has x, y, labels and a caption. The state has a view (x0, x1, y0, y1), a pin (an index), a region
  // (corners), a search (words) and `only` (the classes that are shown).
  async draw(points, coloring, state = this.state) {
    if (points !== this.points) this.found = this.listed = this.shown = null;
    Object.assign(this, { points, coloring, state });
    if (!(state.pin in points.x)) state.pin = null;
    state.only = state.only?.filter((value) => value == null || coloring.classes?.includes(value));
    this.plane.load(points, coloring, state.view);
    this.caption.textContent = `${points.caption} Coloured by ${coloring.name}.`;
    this.box.value = state.search ?? "";
    this.drawLegend();
    await Promise.all([this.select(), this.show(state.pin ?? this.shown)]);
  }

  drawLegend() {
    fill(this.legend, legendOf(this.coloring, this.state.only ?? [], (only, code) => {
      this.change({ only });
      this.drawLegend();
      this.legend.querySelector(`[data-code="${code}"]`).focus();
      this.select();
    }));
  }

  change(state) {
    this.state = { ...this.state, ...state };
    this.onchange(this.state);
  }

  async narrow(state) {
    this.change(state);
    await this.select();
    if (!this.selection.hidden) this.side.scrollTop = this.selection.offsetTop - this.legend.offsetTop;
  }

  // The selected points are those that the legend shows, that lie in the region and that the search finds.
  async select() {
    const { points, coloring, state: { region, search, only } } = this;
    const isShown = (i) => !only?.length || only.includes(classOf(coloring, coloring.codes[i]));
    const restyle = (isBright) => this.plane.restyle((i) => (!isShown(i) ? HIDDEN : isBright(i) ? BRIGHT : FADED), region);
    if (search && this.found?.words !== search) {
      this.selected = [];
      this.selection.hidden = true;
      restyle(() => false);
      const indices = await this.search(search);
      if (!indices || points !== this.points || search !== this.state.search) return;
      this.found = { words: search, indices: new Set(indices) };
      return this.select();
    }
    const isChosen = (i) => (!search || this.found.indices.has(i)) && (!region || isInside(points.x[i], points.y[i], region));
    this.selection.hidden = !region && !search;
    this.selected = this.selection.hidden ? [] : [...points.x.keys()].filter((i) => isShown(i) && isChosen(i));
    const chosen = new Set(this.selected);
    restyle((i) => this.selection.hidden || chosen.has(i));
    await this.listSelected();
  }

  async listSelected() {
    const { selected } = this;
    const clear = () => {
      this.box.value = "";
      this.narrow({ region: null, search: null });
      this.plane.element.focus();
    };
    fill(this.heading, selected.length ? `${counted(selected.length, "point")} selected ` : "No point is selected. ", button("Clear", clear));
    this.actions.hidden = !selected.length;
    const key = `${this.coloring.name} ${selected}`;
    if (this.listed === key) return; // it stays as long as it was made, and as it was scrolled
    this.listed = key;

    const list = h("ol.passages");
    const item = (about, index) => h("li", null,
      button(this.originOf(about, index), () => this.pin(index), { class: "link note" }), h("p", { dir: "auto" }, passage(about)));
    const extend = async () => {
      const some = selected.slice(list.children.length, list.children.length + LISTED);
      more.disabled = true;
      const abouts = some.length ? await this.described(some, false) : [];
      const items = abouts.map((about, i) => item(about, some[i]));
      list.append(...items);
      Object.assign(more, { disabled: false, hidden: list.children.length === selected.length });
      return items;
    };
    const more = button("Show more", async () => (await extend())[0].firstChild.focus(), { hidden: true });
    fill(this.list, list, more);
    await extend();
  }

  described(indices, whole) {
    return this.describe(indices, whole).catch((error) => indices.map(() => ({ after: error.message })));
  }

  originOf(about, index) {
    const { name } = this.coloring;
    return [about.dataset && originOf(about), name !== "dataset" && `${name}: ${valueAt(this.coloring, index)}`].filter(Boolean).join(" · ");
  }

  async pin(index) {
    this.change({ pin: index });
    await this.show(index);
    if (index != null) reveal(this.reading);
  }

  // One request at a time: the points that the pointer crosses meanwhile are skipped.
  async show(index) {
    this.shown = index;
    this.plane.ringAround(index);
    if (index == null) return fill(this.reading, h("p.note", null, "Point at a dot to read its text. Click or tap it to keep the text here."));
    while (this.asking) await this.asking;
    if (this.shown !== index) return;
    const [about] = await (this.asking = this.described([index], true).finally(() => (this.asking = null)));
    if (this.shown !== index) return;
    const text = h("p.text", { dir: "auto", tabindex: 0 }, passage(about));
    const unpin = () => {
      this.pin(null);
      this.plane.element.focus();
    };
    fill(this.reading, h("p.origin.note", null, this.originOf(about, index)), text,
      h("p.links", null, about.href && h("a", { href: about.href }, "Read it token by token"), this.state.pin === index && button("Unpin", unpin, { class: "link" })));
    text.scrollTop = (text.querySelector("mark")?.offsetTop ?? 0) - text.clientHeight / 2;
  }
}

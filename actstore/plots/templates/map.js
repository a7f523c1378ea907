// A map of points that can be zoomed, read and selected. The report and the explorer share it.
// Plotly draws the points. It is given numbers and colours only, since it would read markup in a text.
const SHAPES = [["circle", "●"], ["square", "■"], ["triangle-up", "▲"]]; // for classes past the palette's length
const REACH = 16; // how near, in pixels, the pointer must come to a point
const MOST_IN_SVG = 3000; // more points need WebGL
const LISTED = 50; // texts of a region at a time
const ARROWS = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class PointMap {
  // `describe(indices, whole)` gives the points' passages, and `onchange(state)` hears of each zoom, pin and region.
  constructor({ describe, onchange = () => {} }) {
    Object.assign(this, { describe, onchange, state: {}, selected: [], shown: null, mode: "pan" });
    this.plot = h("div.plot");
    this.ring = h("div.ring", { hidden: true });
    this.frame = h("div.frame", {
      tabindex: 0, role: "application", onkeydown: (event) => this.press(event),
      "aria-label": "The map. Arrow keys move to the next point, and with Shift they pan. Plus and minus zoom.",
    }, this.plot, this.ring);
    this.modes = ["pan", "lasso"].map((mode) =>
      button(mode === "pan" ? "Pan" : "Select", () => this.setMode(mode), { "aria-pressed": String(mode === "pan") }));
    this.caption = h("p.caption.note");
    this.legend = h("div.legend");
    this.reading = h("div.reading", { "aria-live": "polite" });
    this.actions = h("div.actions");
    this.region = h("div.region");
    const tools = h("div.tools", null, this.modes,
      button("+", () => this.zoom(0.5), { "aria-label": "Zoom in" }),
      button("−", () => this.zoom(2), { "aria-label": "Zoom out" }),
      button("Reset view", () => this.look(null)),
      button("Select all in view", () => this.selectView()));
    this.element = h("div.map", null, h("div.view", null,
      h("div", null, tools, this.frame, this.caption), h("div", null, this.legend, this.reading)), this.actions, this.region);
    this.listen();
  }

  listen() {
    const at = ({ clientX, clientY }) => {
      const { left, top } = this.plot.getBoundingClientRect();
      return this.nearest(clientX - left, clientY - top);
    };
    this.frame.onpointermove = (event) => {
      if (event.pointerType === "touch" || event.buttons || this.state.pin != null) return;
      const index = at(event);
      if (index != null && index !== this.shown) this.show(index);
    };
    // Plotly covers the page during a drag, so the release is heard on the window.
    this.frame.addEventListener("pointerdown", (down) => addEventListener("pointerup", (up) => {
      const index = Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) < 6 ? at(up) : null;
      if (index != null) this.pin(index);
      this.frame.focus({ preventScroll: true, focusVisible: false });
    }, { once: true, capture: true }), true);
    new ResizeObserver(() => this.points && this.plot.clientWidth && Plotly.Plots.resize(this.plot).then(() => this.placeRing()))
      .observe(this.frame);
  }

  // `points` has x, y and a caption. The state has a view (x0, x1, y0, y1), a pin (an index) and a region (corners).
  async draw(points, coloring, state = this.state) {
    const isNew = !this.points;
    Object.assign(this, { points, coloring, state });
    if (!(state.pin in points.x)) state.pin = null;
    this.home = [points.x, points.y].flatMap((values) => {
      const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
      const margin = (high - low) * 0.05 || 1;
      return [low - margin, high + margin];
    });
    this.range = state.view ?? this.home;
    this.caption.textContent = `${points.caption} Coloured by ${coloring.name}.`;
    this.drawLegend();
    this.listRegion();
    await this.drawPoints();
    if (isNew) this.follow();
    await this.show(state.pin ?? (this.shown in points.x ? this.shown : null));
  }

  follow() {
    const moved = (change) => {
      if (!("xaxis.range[0]" in change)) return false;
      this.range = ["xaxis.range[0]", "xaxis.range[1]", "yaxis.range[0]", "yaxis.range[1]"].map((key, i) => change[key] ?? this.range[i]);
      this.placeRing();
      return true;
    };
    this.plot.on("plotly_relayouting", moved);
    this.plot.on("plotly_relayout", (change) => moved(change) && this.change({ view: this.range }));
    this.plot.on("plotly_selected", (event) => {
      const { x, y } = event?.lassoPoints ?? {};
      if (!(x?.length > 2)) return;
      const step = Math.ceil(x.length / 60); // few enough corners for a URL
      setTimeout(() => this.select(x.flatMap((_, i) => (i % step ? [] : [x[i], y[i]]))));
    });
  }

  styleOf(code) {
    if (code < 0) return { color: "#b9c0c8", symbol: "x", sign: "✖" };
    const { colors } = this.coloring, [symbol, sign] = SHAPES[Math.floor(code / colors.length) % SHAPES.length];
    return { color: colors[code % colors.length], symbol, sign };
  }

  drawPoints() {
    const { x, y } = this.points, { codes, values, low, high, colors } = this.coloring, region = this.state.region;
    const chosen = new Set(this.selected), size = x.length > 20000 ? 3 : x.length > 1500 ? 5 : 8;
    const groups = Map.groupBy(x.keys(), (i) => codes[i]);
    const traces = [...groups].sort(([a], [b]) => a - b).map(([code, members]) => {
      const { color, symbol } = this.styleOf(code);
      const marker = values && code === 0
        ? { color: members.map((i) => values[i]), cmin: low, cmax: high, colorscale: colors.map((c, i) => [i / (colors.length - 1), c]) }
        : { color, symbol };
      return {
        type: x.length > MOST_IN_SVG ? "scattergl" : "scatter", mode: "markers", hoverinfo: "none",
        x: Float64Array.from(members, (i) => x[i]), y: Float64Array.from(members, (i) => y[i]),
        marker: { size, opacity: 0.8, ...marker }, unselected: { marker: { opacity: 0.18 } },
        selectedpoints: region ? members.flatMap((i, place) => (chosen.has(i) ? [place] : [])) : null,
      };
    });
    const axis = (range) => ({ range, visible: false });
    const outline = region && `M${region.map((n, i) => (i % 2 ? `,${n}` : `L${n}`)).join("").slice(1)}Z`;
    const layout = {
      margin: { l: 0, r: 0, t: 0, b: 0 }, showlegend: false, hovermode: false, dragmode: this.mode, selections: [],
      xaxis: axis(this.range.slice(0, 2)), yaxis: axis(this.range.slice(2)),
      shapes: outline ? [{ type: "path", path: outline, line: { color: "#57606a", width: 1, dash: "dot" } }] : [],
    };
    return Plotly.react(this.plot, traces, layout, { displayModeBar: false, scrollZoom: true, doubleClick: false, showTips: false });
  }

  drawLegend() {
    const { name, classes, codes, values, low, high, colors, clipped } = this.coloring;
    const counts = Map.groupBy(codes, (code) => code);
    const entry = (label, code) => {
      const { color, sign } = this.styleOf(code);
      return counts.has(code) && h("li", null, h("span", { style: `color: ${color}` }, sign), " ", h("bdi", null, label), " ",
        h("span.note", null, counts.get(code).length.toLocaleString("en")));
    };
    const ends = values && distinct([low, (low + high) / 2, high]);
    fill(this.legend, h("strong", null, name),
      values && h("div.scale", null, h("div", { style: `background: linear-gradient(to right, ${colors})` }),
        [`${clipped ? "≤ " : ""}${ends[0]}`, ends[1], `${clipped ? "≥ " : ""}${ends[2]}`].map((end) => h("span", null, end))),
      h("ul", null, classes?.map(entry), entry("no value", -1)));
  }

  change(state) {
    this.state = { ...this.state, ...state };
    this.onchange(this.state);
  }

  setMode(mode) {
    this.mode = mode;
    this.modes.forEach((one, i) => one.setAttribute("aria-pressed", String(Boolean(i) === (mode === "lasso"))));
    Plotly.relayout(this.plot, { dragmode: mode });
  }

  look(view) {
    this.range = view ?? this.home;
    this.change({ view });
    Plotly.relayout(this.plot, { "xaxis.range": this.range.slice(0, 2), "yaxis.range": this.range.slice(2) });
    this.placeRing();
  }

  // Around the pinned point, if there is one.
  zoom(factor, [x, y] = this.state.pin == null ? this.centre() : [this.points.x[this.state.pin], this.points.y[this.state.pin]]) {
    const [x0, x1, y0, y1] = this.range, across = (x1 - x0) * factor / 2, up = (y1 - y0) * factor / 2;
    this.look([x - across, x + across, y - up, y + up]);
  }

  centre(right = 0, down = 0) {
    const [x0, x1, y0, y1] = this.range;
    return [x0 + (x1 - x0) * (0.5 + right), y0 + (y1 - y0) * (0.5 - down)];
  }

  // A function from a point's index to its pixel.
  pixels() {
    const [x0, x1, y0, y1] = this.range, { x, y } = this.points, { clientWidth, clientHeight } = this.plot;
    return (i) => [(x[i] - x0) / (x1 - x0) * clientWidth, (y1 - y[i]) / (y1 - y0) * clientHeight];
  }

  // The point for which `cost`, of its offset in pixels from a place, is lowest and finite.
  cheapest(left, top, cost) {
    const pixel = this.pixels();
    let best = null, lowest = Infinity;
    for (let i = 0; i < this.points.x.length; i++) {
      const [x, y] = pixel(i), price = cost(x - left, y - top, i);
      if (price < lowest) [best, lowest] = [i, price];
    }
    return best;
  }

  nearest(left, top, reach = REACH) {
    return this.points ? this.cheapest(left, top, (x, y) => (x * x + y * y <= reach * reach ? x * x + y * y : Infinity)) : null;
  }

  press(event) {
    const arrow = ARROWS[event.key], [zoomIn, zoomOut] = [() => this.zoom(0.5), () => this.zoom(2)];
    const action = arrow
      ? () => (event.shiftKey ? this.zoom(1, this.centre(arrow[0] / 4, arrow[1] / 4)) : this.step(...arrow))
      : { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: () => this.look(null), Escape: () => this.pin(null) }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  // To the next point in a direction. Straying from the line costs more than going along it.
  step(right, down) {
    const from = this.shown, { clientWidth, clientHeight } = this.plot;
    const next = from == null ? this.nearest(clientWidth / 2, clientHeight / 2, Infinity)
      : this.cheapest(...this.pixels()(from), (x, y, i) => {
        const along = x * right + y * down, across = Math.abs(x * down - y * right);
        const isStacked = !x && !y && (i - from) * (right + down) > 0; // points on one spot come in their order
        return isStacked ? Math.abs(i - from) * 1e-9 : along > 0 ? along + 3 * across : Infinity;
      });
    if (next == null) return;
    this.pin(next);
    if (this.ring.hidden) this.zoom(1);
  }

  pin(index) {
    this.change({ pin: index });
    this.show(index);
  }

  placeRing() {
    const [x, y] = this.shown == null ? [-1, -1] : this.pixels()(this.shown);
    this.ring.hidden = !(x >= 0 && y >= 0 && x <= this.plot.clientWidth && y <= this.plot.clientHeight);
    Object.assign(this.ring.style, { left: `${x}px`, top: `${y}px` });
  }

  valueOf(index) {
    const { name, classes, codes, values } = this.coloring;
    const value = codes[index] < 0 ? "no value" : values ? distinct([values[index]])[0] : classes[codes[index]];
    return name === "dataset" ? "" : ` · ${name}: ${value}`;
  }

  // One request at a time: the points that the pointer crosses meanwhile are skipped.
  async show(index) {
    this.shown = index;
    this.placeRing();
    if (index == null) return fill(this.reading, h("p.note", null, "Point at a dot to read its text. Click or tap it to keep the text here."));
    if (this.asking) return;
    this.asking = true;
    const [about] = await this.describe([index], true).catch((error) => [{ origin: error.message }]);
    this.asking = false;
    if (this.shown !== index) return this.show(this.shown);
    fill(this.reading, h("p.origin.note", null, about.origin, this.valueOf(index)), h("p.text", { dir: "auto", tabindex: 0 }, passage(about)),
      h("p.links", null, about.href && h("a", { href: about.href }, "Read it token by token"),
        this.state.pin === index && button("Unpin", () => { this.pin(null); this.frame.focus(); })));
  }

  selectView() {
    const [x0, x1, y0, y1] = this.range;
    this.select([x0, y0, x1, y0, x1, y1, x0, y1]);
  }

  select(region) {
    const digits = Math.min(Math.max(4 - Math.floor(Math.log10(Math.min(this.range[1] - this.range[0], this.range[3] - this.range[2]))), 0), 100);
    this.change({ region: region?.map((n) => Number(n.toFixed(digits))) });
    this.listRegion();
    this.drawPoints();
  }

  listRegion() {
    const { x, y } = this.points, region = this.state.region;
    const selected = this.selected = region ? [...x.keys()].filter((i) => isInside(x[i], y[i], region)) : [];
    this.actions.hidden = !selected.length;
    if (!region) return fill(this.region);
    const list = h("ol.passages"), more = button("Show more", () => extend());
    const extend = async () => {
      const some = selected.slice(list.children.length, list.children.length + LISTED);
      more.hidden = true;
      try {
        list.append(...(some.length ? await this.describe(some, false) : []).map((about, i) => h("li", null,
          button(about.origin + this.valueOf(some[i]), () => { this.pin(some[i]); this.frame.focus(); }, { class: "link note" }),
          h("p", { dir: "auto" }, passage(about)))));
        more.hidden = list.children.length === selected.length;
      } catch (error) {
        list.after(h("p.error", { role: "alert" }, error.message));
      }
    };
    fill(this.region, h("h3", null, selected.length ? `${counted(selected.length, "point")} selected ` : "No point lies in that region. ",
      button("Clear", () => { this.select(null); this.frame.focus(); })), list, more);
    extend();
  }
}

// Whether a ray from the point crosses the polygon's edges an odd number of times.
function isInside(x, y, corners) {
  let inside = false;
  for (let i = 0, j = corners.length - 2; i < corners.length; j = i, i += 2) {
    const x0 = corners[j], y0 = corners[j + 1], x1 = corners[i], y1 = corners[i + 1];
    if (y0 > y !== y1 > y && x < x0 + (y - y0) / (y1 - y0) * (x1 - x0)) inside = !inside;
  }
  return inside;
}

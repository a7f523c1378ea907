// The part of a map that zooms and pans: its dots, its clusters' words, a region's outline and a ring around one point.
const REACH = 16; // how near, in pixels, the pointer must come to a point
const ARROWS = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const MOST_CORNERS = 60; // of a region, which must fit a URL
const WORDS_ZOOM = [0, 0, 2]; // at which each level of words appears, where it has room

// A range (x0, x1, y0, y1) that holds all the points.
function rangeOf({ x, y }) {
  return [x, y].flatMap((values) => {
    const low = values.reduce((a, b) => Math.min(a, b));
    const high = values.reduce((a, b) => Math.max(a, b));
    const margin = (high - low) * 0.06 || 1;
    return [low - margin, high + margin];
  });
}

// Whether a ray from the point crosses the polygon's edges an odd number of times.
function isInside(x, y, corners) {
  let inside = false;
  for (let i = 0, j = corners.length - 2; i < corners.length; j = i, i += 2) {
    const x0 = corners[j], y0 = corners[j + 1], x1 = corners[i], y1 = corners[i + 1];
    if (y0 > y !== y1 > y && x < x0 + ((y - y0) / (y1 - y0)) * (x1 - x0)) inside = !inside;
  }
  return inside;
}

class Plane {
  // `on` has view(range or null), hover(index), pin(index or null) and region(corners).
  constructor(on) {
    Object.assign(this, { on, isLasso: false, ringed: null, outline: null, traced: [] });
    this.canvas = h("canvas.dots");
    this.lines = h("canvas");
    this.words = h("div.cluster-words");
    this.ring = h("div.ring", { hidden: true });
    this.element = h("div.frame", {
      tabindex: 0, role: "application", onkeydown: (event) => this.press(event),
      "aria-label": "The map. Arrow keys move to the next point, and with Shift they pan. Plus and minus zoom.",
    }, this.canvas, this.lines, this.words, this.ring);
    followGestures(this.element, {
      isLasso: () => this.isLasso,
      hover: (place) => on.hover(this.nearest(place)),
      tap: (place) => on.pin(this.nearest(place)),
      move: (from, to, factor) => this.move(from, to, factor),
      trace: (places) => this.drawLines((this.traced = places)),
      lasso: (places) => this.enclose(places.filter((_, i) => i % Math.ceil(places.length / MOST_CORNERS) === 0)),
    });
    new ResizeObserver(() => this.repaint()).observe(this.element);
  }

  load(points, coloring, view) {
    this.points = points;
    this.dots = new Dots(this.canvas, points, coloring);
    this.home = rangeOf(points);
    this.range = view ?? this.home;
  }

  restyle(lookOf, outline) {
    Object.assign(this, { lookOf, outline });
    this.dots.restyle(lookOf);
    this.repaint();
  }

  get size() {
    return [this.element.clientWidth, this.element.clientHeight];
  }

  get middle() {
    return this.size.map((length) => length / 2);
  }

  pixelAt(x, y) {
    const [x0, x1, y0, y1] = this.range, [width, height] = this.size;
    return [((x - x0) / (x1 - x0)) * width, ((y1 - y) / (y1 - y0)) * height];
  }

  pixelOf(index) {
    return this.pixelAt(this.points.x[index], this.points.y[index]);
  }

  coordinatesAt([left, top]) {
    const [x0, x1, y0, y1] = this.range, [width, height] = this.size;
    return [x0 + (left / width) * (x1 - x0), y1 - (top / height) * (y1 - y0)];
  }

  isInView([left, top]) {
    const [width, height] = this.size;
    return left >= 0 && top >= 0 && left <= width && top <= height;
  }

  // At most once for each frame of the screen.
  repaint() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (!this.dots) return;
      this.dots.paint(this.range);
      this.drawLines();
      this.placeWords();
      this.ringAround(this.ringed);
    });
  }

  drawLines() {
    const [width, height] = this.size, corners = this.outline ?? [];
    const outline = corners.flatMap((x, i) => (i % 2 ? [] : [this.pixelAt(x, corners[i + 1])]));
    const pen = Object.assign(this.lines, { width, height }).getContext("2d");
    pen.strokeStyle = getComputedStyle(this.element).color;
    pen.setLineDash([4, 3]);
    for (const place of this.traced.length ? this.traced : outline) pen.lineTo(...place);
    pen.closePath();
    pen.stroke();
  }

  // Earlier labels take their room first.
  placeWords() {
    const zoom = (this.home[1] - this.home[0]) / (this.range[1] - this.range[0]);
    const placed = [];
    for (const { x, y, level, words } of this.points.labels) {
      const text = words.join(" · ");
      const half = text.length * 3.8;
      const [middle, top] = this.pixelAt(x, y);
      const left = Math.max(Math.min(middle, this.size[0] - half), half);
      const crowds = (other) => Math.abs(other.left - left) < other.half + half + 30 && Math.abs(other.top - top) < 55;
      const isNew = !placed.some((other) => crowds(other) || other.words[0] === words[0]);
      if (isNew && zoom >= WORDS_ZOOM[level] && this.isInView([middle, top])) placed.push({ text, words, half, left, top });
    }
    fill(this.words, placed.map(({ text, left, top }) => h("span", { style: `left: ${left}px; top: ${top}px` }, text)));
  }

  ringAround(index) {
    this.ringed = index;
    const place = index == null ? [-1, -1] : this.pixelOf(index);
    this.ring.hidden = !this.isInView(place);
    Object.assign(this.ring.style, { left: `${place[0]}px`, top: `${place[1]}px` });
  }

  look(view) {
    this.range = view ?? this.home;
    this.repaint();
    this.on.view(view);
  }

  // What lay at the pixel `from` comes to lie at `to`, and the view's sides grow by the factor.
  move(from, [left, top], factor) {
    const [x0, x1, y0, y1] = this.range, [width, height] = this.size, [x, y] = this.coordinatesAt(from);
    const share = ((x1 - x0) * factor) / (this.home[1] - this.home[0]);
    if (share < 1e-6 || share > 20) return;
    const across = (x1 - x0) * factor, up = (y1 - y0) * factor;
    const start = x - (left / width) * across, end = y + (top / height) * up;
    this.look([start, start + across, end - up, end]);
  }

  // Towards the ringed point, if it is in view.
  zoom(factor) {
    this.move(this.ring.hidden ? this.middle : this.pixelOf(this.ringed), this.middle, factor);
  }

  enclose(places) {
    const [x0, x1, y0, y1] = this.range;
    const digits = Math.min(Math.max(4 - Math.floor(Math.log10(Math.min(x1 - x0, y1 - y0))), 0), 100);
    this.on.region(places.flatMap((place) => this.coordinatesAt(place)).map((n) => Number(n.toFixed(digits))));
  }

  encloseView() {
    const [width, height] = this.size;
    this.enclose([[0, 0], [width, 0], [width, height], [0, height]]);
  }

  // The shown point for which `cost`, of its offset in pixels from a place, is lowest and finite.
  cheapest(place, cost) {
    const [x0, x1, y0, y1] = this.range, [width, height] = this.size, { x, y } = this.points;
    const [fromX, fromY] = this.coordinatesAt(place);
    let best = null, lowest = Infinity;
    for (let i = 0; i < x.length; i++) {
      const price = cost(((x[i] - fromX) / (x1 - x0)) * width, ((fromY - y[i]) / (y1 - y0)) * height, i);
      if (price < lowest && this.lookOf(i) !== HIDDEN) [best, lowest] = [i, price];
    }
    return best;
  }

  nearest(place, reach = REACH) {
    return this.points ? this.cheapest(place, (x, y) => (x * x + y * y <= reach * reach ? x * x + y * y : Infinity)) : null;
  }

  // To the next point in a direction. Straying from the line costs more than going along it.
  step([right, down]) {
    const from = this.ringed;
    const cost = (x, y, i) => {
      const along = x * right + y * down, across = Math.abs(x * down - y * right);
      if (Math.hypot(x, y) > 1e-6) return along > 0 ? along + 3 * across : Infinity;
      return (i - from) * (right + down) > 0 ? Math.abs(i - from) * 1e-12 : Infinity; // points on one spot come in their order
    };
    const next = from == null ? this.nearest(this.middle, Infinity) : this.cheapest(this.pixelOf(from), cost);
    if (next == null) return;
    if (!this.isInView(this.pixelOf(next))) this.move(this.pixelOf(next), this.middle, 1);
    this.on.pin(next);
  }

  press(event) {
    const arrow = ARROWS[event.key];
    const pan = () => this.move(this.middle.map((half, i) => half + (arrow[i] * half) / 2), this.middle, 1);
    const actions = {
      "+": () => this.zoom(0.5), "=": () => this.zoom(0.5), "-": () => this.zoom(2),
      0: () => this.look(null), Escape: () => this.on.pin(null),
    };
    const action = arrow ? () => (event.shiftKey ? pan() : this.step(arrow)) : actions[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}

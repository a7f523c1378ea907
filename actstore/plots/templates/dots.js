// Paints points into a canvas's pixels. That needs no GPU, and takes some milliseconds for 200,000 points.
const NO_VALUE = "#9aa3ad";
const [HIDDEN, FADED, BRIGHT] = [0, 1, 2]; // how a point is shown
const FADED_OPACITY = 0.25;

const channelsOf = (color) => [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
const packed = ([red, green, blue]) => red | (green << 8) | (blue << 16);

// Each point's colour, as a pixel holds it.
function pixelColors({ codes, values, low, high, colors }) {
  const stops = colors.map(channelsOf);
  const alongScale = (_, step) => {
    const at = (step / 255) * (stops.length - 1);
    const from = Math.min(Math.floor(at), stops.length - 2);
    return packed(stops[from].map((channel, i) => Math.round(channel + (stops[from + 1][i] - channel) * (at - from))));
  };
  const table = values ? Array.from({ length: 256 }, alongScale) : stops.map(packed);
  const stepOf = (value) => Math.round(255 * Math.min(Math.max((value - low) / (high - low || 1), 0), 1));
  const none = packed(channelsOf(NO_VALUE));
  return Uint32Array.from(codes, (code, i) => (code < 0 ? none : table[values ? stepOf(values[i]) : code]));
}

// Painted in this order, each class shows in proportion to its points wherever classes overlap.
function shuffledIndices(count) {
  const order = Uint32Array.from({ length: count }, (_, i) => i);
  let random = 1;
  for (let i = count - 1; i > 0; i--) {
    random = (random * 48271) % 2147483647;
    const other = random % (i + 1);
    [order[i], order[other]] = [order[other], order[i]];
  }
  return order;
}

// The pixels of a dot, as offsets from its middle, and how much of each it covers.
function dotShape(radius, width) {
  const reach = Math.ceil(radius - 0.5);
  const offsets = [];
  const covers = [];
  for (let down = -reach; down <= reach; down++) {
    for (let right = -reach; right <= reach; right++) {
      const cover = Math.min(radius + 0.5 - Math.hypot(right, down), 1);
      if (cover <= 0.1) continue;
      offsets.push(down * width + right);
      covers.push(cover);
    }
  }
  return { reach, offsets: Int32Array.from(offsets), covers: Float32Array.from(covers) };
}

class Dots {
  constructor(canvas, { x, y }, coloring) {
    this.canvas = canvas;
    this.order = shuffledIndices(x.length);
    const colors = pixelColors(coloring);
    // Kept in the order of painting, since reading memory in order is several times faster.
    this.x = Float64Array.from(this.order, (i) => x[i]);
    this.y = Float64Array.from(this.order, (i) => y[i]);
    this.colors = this.order.map((i) => colors[i]);
    this.looks = new Uint8Array(x.length).fill(BRIGHT);
  }

  // `lookOf(index)` gives HIDDEN, FADED or BRIGHT.
  restyle(lookOf) {
    this.order.forEach((index, i) => (this.looks[i] = lookOf(index)));
  }

  countWithin([x0, x1, y0, y1]) {
    const { x, y, looks } = this;
    let count = 0;
    for (let i = 0; i < x.length; i++) if (looks[i] !== HIDDEN && x[i] >= x0 && x[i] <= x1 && y[i] >= y0 && y[i] <= y1) count++;
    return count;
  }

  paint(range) {
    const { canvas } = this;
    const ratio = Math.min(devicePixelRatio, 2);
    const width = Math.round(canvas.clientWidth * ratio);
    const height = Math.round(canvas.clientHeight * ratio);
    if (!width || !height) return;
    if (this.image?.width !== width || this.image.height !== height) {
      Object.assign(canvas, { width, height });
      this.image = new ImageData(width, height);
    }
    const room = Math.sqrt((width * height) / (this.countWithin(range) || 1)); // in pixels, between evenly spread points
    const shape = dotShape(Math.min(Math.max(room * 0.17, 0.9), 4.5 * ratio), width);
    this.image.data.fill(0);
    this.paintLayer(FADED, range, shape, FADED_OPACITY, FADED_OPACITY);
    this.paintLayer(BRIGHT, range, shape, room < 6 ? 0.6 : 0.85, 1);
    canvas.getContext("2d").putImageData(this.image, 0, 0);
  }

  // A pixel has the colour of its last point, never a blend that could pass for a class. Its opacity shows the density.
  paintLayer(look, [x0, x1, y0, y1], { reach, offsets, covers }, opacity, mostOpacity) {
    const { x, y, colors, looks, image: { width, height, data } } = this;
    const pixels = new Uint32Array(data.buffer);
    const across = width / (x1 - x0);
    const up = height / (y1 - y0);
    const full = 255 * mostOpacity;
    for (let i = 0; i < x.length; i++) {
      const left = Math.floor((x[i] - x0) * across);
      const top = Math.floor((y1 - y[i]) * up);
      if (looks[i] !== look || left < reach || top < reach || left >= width - reach || top >= height - reach) continue;
      for (let k = 0; k < offsets.length; k++) {
        const at = top * width + left + offsets[k];
        const alpha = pixels[at] >>> 24;
        const color = covers[k] >= 0.5 || !alpha ? colors[i] : pixels[at] & 0xffffff;
        pixels[at] = color | ((alpha + (full - alpha) * covers[k] * (opacity / mostOpacity)) << 24);
      }
    }
  }
}

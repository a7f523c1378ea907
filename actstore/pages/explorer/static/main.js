// Shows the view that the URL names.
const VIEWS = {
  overview: [overviewView, "Overview"],
  map: [mapView, "Map", "Points that lie close together have similar activations. Read a cluster, then select it to list and label its texts."],
  read: [readView, "Read", "One text, with each token shaded by how far its activation points along a vector or a neuron."],
  top: [topView, "Top examples", "The rows that score highest along a vector or a neuron, or that are most like one row."],
  vectors: [vectorsView, "Vectors", "A vector is a direction that sets some texts apart from others. Its nearest tokens hint at what it means."],
  steer: [steerView, "Steer", "The model continues a prompt twice from the same seed: as it is, and with the vector applied at one layer."],
};
let overview, shownView;

function current() {
  const [name, query] = location.hash.slice(2).split(/\?(.*)/s);
  return { name: Object.hasOwn(VIEWS, name) ? name : "overview", values: Object.fromEntries(new URLSearchParams(query)) };
}

function go(view, values) {
  if (link(view, values) !== location.hash) history.pushState(null, "", link(view, values));
  render();
}

async function refreshStore() {
  overview = await request("overview", {}).catch(() => overview);
}

// Why the store cannot give this view, if it cannot.
function lacking(view, { dataset, vector }) {
  const unknown = dataset?.split("+").find((name) => !membersOf(overview, name).length);
  if (unknown != null) return `The store has no dataset ${unknown}. The overview lists those that it has.`;
  if (vector && !overview.vectors.some((one) => one.vector === vector)) return `The store has no vector ${vector}. The overview lists those that it has.`;
  if (["map", "read", "top"].includes(view) && !withRows(overview).length) return "No dataset of this store is complete and holds rows. Make one with `actstore extract`.";
}

async function render() {
  leaving.abort();
  leaving = new AbortController();
  const { name, values } = current(), [view, title, about] = VIEWS[name], main = document.querySelector("main");
  const focused = document.activeElement.closest("form") && document.activeElement.name, isSameView = name === shownView;
  const [controls, status, body] = [h("div"), h("div"), h("div.body")], heading = h("h1", { tabindex: -1 }, title), { signal } = leaving;
  document.title = `${title} · actstore`;
  for (const one of document.querySelectorAll("header a")) one.ariaCurrent = one.hash === `#/${name}` ? "page" : null;
  fill(main, heading, about && h("p.about", null, about), controls, status, body).ariaBusy = "true";
  if (shownView && !isSameView) heading.focus();
  shownView = name;
  if (!overview || name === "overview" || lacking(name, values)) overview = await ask("overview", {}, status, "Opening the store") ?? overview;
  if (overview && !signal.aborted) {
    const why = lacking(name, values);
    const shown = why ? fill(body, h("p.error", { role: "alert" }, why)) : view({ store: overview, values, controls, status, body });
    if (isSameView && focused) controls.querySelector("form")?.elements[focused]?.focus();
    await shown;
  }
  if (!signal.aborted) main.ariaBusy = "false";
}

addEventListener("hashchange", render);
render();

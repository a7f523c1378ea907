// Shows the view that the URL names, and keeps the focus and the scroll position where the user left them.
const VIEWS = {
  overview: [overviewView, "Overview"],
  map: [mapView, "Map"],
  read: [readView, "Read", "One text, with each token shaded by how far its activation points along a vector, a feature or a neuron."],
  top: [topView, "Top examples", "The rows that score highest along a vector or a neuron, or that are most like one token."],
  features: [featuresView, "Features", "The features of the sparse autoencoder that are active in a dataset. Choose one to see what it responds to, and what it does."],
  vectors: [vectorsView, "Vectors", "A vector is a direction that sets some texts apart from others. Its nearest tokens hint at what it means."],
  steer: [steerView, "Steer", "The model continues a prompt twice from the same seed: as it is, and with the vector applied at one layer."],
};
const main = document.querySelector("main");
const scrolls = new Map(); // by entry of the history
let overview;
let shown = {}; // the view's name and parts, and its entry of the history
let remembered; // a URL that is yet to be written

function current() {
  const [name, query] = (remembered ?? location.hash).slice(2).split(/\?(.*)/s);
  return { name: Object.hasOwn(VIEWS, name) ? name : "overview", values: Object.fromEntries(new URLSearchParams(query)) };
}

// Puts a view's state in the URL. Browsers refuse that if it comes too often, as it would during a drag.
function remember(view, values) {
  if (view !== shown.name) return;
  if (!remembered) setTimeout(writeUrl, 200);
  remembered = link(view, values);
}

function writeUrl() {
  if (remembered && history.state === shown.entry) history.replaceState(history.state, "", remembered);
  remembered = null;
}

function go(view, values) {
  writeUrl();
  if (link(view, values) !== location.hash) history.pushState(null, "", link(view, values));
  return render();
}

// Until a view says that it has its answer, its body shows the last one, dimmed. So an error takes nothing away.
function fresh(body) {
  body.classList.remove("stale");
  return body;
}

// Why the store cannot give this view, if it cannot.
function lacking(view, { dataset, vector }) {
  const unknown = dataset?.split("+").find((name) => !membersOf(overview, name).length);
  if (unknown != null) return `The store has no dataset ${unknown}. The overview lists those that it has.`;
  if (vector && !vectorNamed(overview, vector)) return `The store has no vector ${vector}. The overview lists those that it has.`;
  if (view === "steer" && !canSteer(overview)) return overview.has_model ? "This model is an encoder, which writes no text." : NO_MODEL;
  if (view === "features" && !overview.sae) return "Features need a sparse autoencoder. Start the explorer again with `--sae FOLDER`.";
  if (["overview", "vectors", "steer"].includes(view)) return null;
  if (!withRows(overview).length) return "No dataset of this store is complete and holds rows. Make one with `actstore extract`.";
  const empty = membersOf(overview, dataset).find((one) => !withRows(overview).includes(one));
  if (empty) return `${empty.dataset} is incomplete or holds no rows. The overview lists the datasets that do.`;
  if (dataset && !hooksOf(overview, dataset).length) return `The datasets of ${dataset} share no layer. Choose one of them in the overview.`;
}

// The overview is asked for again where the store may have changed. If it has not, what was made from it stays.
async function openStore(name, values) {
  if (overview && name !== "overview" && !lacking(name, values)) return;
  const latest = await ask("overview", {}, "Opening the store");
  if (latest && JSON.stringify(latest) !== JSON.stringify(overview)) overview = latest;
  document.querySelector("header a[href='#/steer']").hidden = overview && !canSteer(overview);
  document.querySelector("header a[href='#/features']").hidden = !overview?.sae;
}

function frame(name) {
  const [, title, about] = VIEWS[name];
  const parts = { name, heading: h("h1", { tabindex: -1 }, title), controls: h("div"), body: h("div.body") };
  document.title = `${title} · actstore`;
  document.body.dataset.view = name;
  for (const one of document.querySelectorAll("header a")) one.ariaCurrent = one.hash === `#/${name}` ? "page" : null;
  fill(main, parts.heading, about && h("p.about", null, about), parts.controls, parts.body);
  scrollTo(0, 0);
  return parts;
}

const scroller = () => main.querySelector(".side") ?? document.scrollingElement;

async function render() {
  if (main.ariaBusy === "false") scrolls.set(shown.entry, scroller().scrollTop);
  leaving.abort();
  leaving = new AbortController();
  remembered = null;
  if (!history.state) history.replaceState(Math.random(), "");
  const { signal } = leaving, { name, values } = current();
  const scrolled = history.state === shown.entry ? null : scrolls.get(history.state);
  const focused = main.contains(document.activeElement) && document.activeElement.getAttribute("name");
  const isFirst = !shown.name;
  shown = { ...(name === shown.name ? shown : frame(name)), entry: history.state };
  const { heading, controls, body } = shown;
  const refocus = () => {
    const lost = document.activeElement === document.body || document.activeElement.closest("header");
    const same = focused && main.querySelector(`[name="${focused}"]`);
    if (lost && !isFirst) (same?.checkVisibility?.() ? same : heading).focus({ preventScroll: true });
  };
  main.ariaBusy = "true";
  body.classList.add("stale");
  fill(tray.status);

  await openStore(name, values);
  if (signal.aborted) return;
  const why = overview && lacking(name, values);
  if (why) fill(fresh(body), h("p.error", { role: "alert" }, why));
  const filled = overview && !why && VIEWS[name][0]({ store: overview, values, controls, body });
  refocus();
  await filled;
  if (signal.aborted) return;
  refocus();
  if (scrolled != null) scroller().scrollTop = scrolled;
  main.ariaBusy = "false";
}

history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => target.closest("a") && writeUrl(), true);
addEventListener("hashchange", render);
render();

// Asks the server for a view's data, and shows the progress, the errors and the commands that come with it.
const TOKEN = new URLSearchParams(location.search).get("token");
const NO_ANSWER = "The explorer does not answer. Start it again with `actstore explore`, and open the URL that it prints.";
const given = (values) => Object.fromEntries(Object.entries(values).filter(([, value]) => value != null && value !== "" && value !== false));

async function request(view, values, { signal, onprogress } = {}) {
  let last = {};
  try {
    const response = await fetch(`views/${view}?token=${TOKEN}`, { method: "POST", body: JSON.stringify(given(values)), signal });
    if (!response.ok) last = { error: await response.text() };
    const reader = response.ok && response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk, rest = ""; reader && !(chunk = await reader.read()).done; ) {
      const lines = chunk.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if ((last = JSON.parse(line)).progress) onprogress?.(last.progress);
    }
  } catch (error) {
    if (signal?.aborted) throw error;
  }
  if (last.answer) return last.answer;
  throw Object.assign(new Error(last.error ?? NO_ANSWER), { commands: last.commands, isLost: !last.error || last.died });
}

// The tray floats over the page, so that what it says is in view. `status` is about the view, and `notice` about a write.
const tray = { status: document.querySelector("#status"), notice: document.querySelector("#notice") };

// The element that had the focus gets it back, unless it has gone meanwhile.
function keepingFocus(element) {
  if (document.activeElement !== document.body) return;
  const target = element.isConnected && element !== document.body ? element : document.querySelector("h1");
  target.focus({ preventScroll: true });
}

function say(place, kind, ...content) {
  const focused = document.activeElement;
  const close = () => {
    fill(place);
    keepingFocus(focused);
  };
  fill(place, h(`div.message.${kind}`, null, h("div", { role: kind === "error" ? "alert" : "status" }, content), button("×", close, { "aria-label": "Close" })));
}

const sayError = (error) => say(tray.status, "error", error.message, commands(error, "The command that failed", true));

// Shows a progress bar while `work(onprogress)` runs.
async function working(label, cancel, work) {
  const start = Date.now();
  const words = h("span", { role: "status" }, `${label}…`);
  const bar = h("progress", { "aria-label": label });
  const seconds = h("span.note");
  const box = h("div.message.working", null, words, bar, seconds, cancel && button("Cancel", cancel));
  let focused = document.activeElement;
  box.addEventListener("focusin", ({ relatedTarget }) => (focused = relatedTarget ?? focused));
  const clock = setInterval(() => (seconds.textContent = `${Math.round((Date.now() - start) / 1000)} s`), 1000);
  fill(tray.status).before(box);
  try {
    return await work(({ label: step, done, total }) => {
      words.textContent = `${step}…`;
      if (total > 1 && done < total) Object.assign(bar, { max: total, value: done });
      else bar.removeAttribute("value");
    });
  } finally {
    const hadFocus = box.contains(document.activeElement);
    clearInterval(clock);
    box.remove();
    if (hadFocus) keepingFocus(focused);
  }
}

let leaving = new AbortController(); // aborts when another view is asked for

// A request that writes nothing, and so can be cancelled. It gives nothing if it fails or is cancelled.
async function ask(view, values, label, cancelled = "Cancelled.") {
  const own = new AbortController();
  const signal = AbortSignal.any([own.signal, leaving.signal]);
  try {
    const answer = await working(label, () => own.abort(), (onprogress) => request(view, values, { signal, onprogress }));
    signal.throwIfAborted();
    return answer;
  } catch (error) {
    if (own.signal.aborted) say(tray.status, "plain", cancelled);
    else if (!signal.aborted) sayError(error);
  }
}

// Fills a part of a view that comes later than the rest. An error shows there too.
async function fillLater(element, view, values, content, signal = leaving.signal) {
  fill(element, h("p.note", null, "Reading…")).ariaBusy = "true";
  const shown = await request(view, values, { signal }).then(content, (error) => h("p.error", null, error.message));
  if (!signal.aborted) fill(element, shown).ariaBusy = "false";
}

// The same for a part that follows clicks. A request under way is left to finish, as it may be loading a model, and of
// those that are asked for meanwhile only the last is made.
function latestOnly() {
  let running = Promise.resolve();
  let latest;
  return (element, view, values, content) => {
    latest = element;
    fill(element, h("p.note", null, "Reading…")).ariaBusy = "true";
    running = running.then(() => latest === element && element.isConnected && fillLater(element, view, values, content, new AbortController().signal));
    return running;
  };
}

const notes = (...answers) => [...new Set(answers.flatMap((answer) => answer.notes))].map((note) => h("p.note", null, note));

function commands({ commands: lines, file }, title = "The same from a terminal", isFolded = false) {
  const table = file && h("p.note", null, "It reads ", h("a", { href: URL.createObjectURL(new Blob([file.content])), download: file.name }, file.name), ".");
  return lines?.length > 0 && h("details.commands", { open: !isFolded }, h("summary.note", null, title), lines.map((line) => h("pre", { tabindex: 0 }, line)), table);
}

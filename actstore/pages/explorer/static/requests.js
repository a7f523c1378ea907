// Asks the server for a view's data, and shows the progress, the errors and the commands that come with it.
const TOKEN = new URLSearchParams(location.search).get("token");

async function request(view, values, { signal, onprogress } = {}) {
  const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value != null && value !== ""));
  let last = {}, rest = "";
  try {
    const response = await fetch(`views/${view}?token=${TOKEN}`, { method: "POST", body: JSON.stringify(given), signal });
    if (!response.ok) last = { error: await response.text() };
    const reader = response.ok && response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk; reader && !(chunk = await reader.read()).done; ) {
      const lines = chunk.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if ((last = JSON.parse(line)).progress) onprogress?.(last.progress);
    }
  } catch (error) {
    if (signal?.aborted) throw error;
  }
  if (last.answer) return last.answer;
  const message = last.error ?? "The explorer does not answer. Start it again with `actstore explore`, and open the URL that it prints.";
  throw Object.assign(new Error(message), { commands: last.commands });
}

let leaving = new AbortController(); // aborts when another view is asked for

// A request with a progress bar and a Cancel button in `status`. It gives nothing if it fails or is cancelled.
async function ask(view, values, status, label = "Working") {
  const own = new AbortController(), signal = AbortSignal.any([own.signal, leaving.signal]), start = Date.now();
  const words = h("span", null, `${label}…`), bar = h("progress", { "aria-label": label }), seconds = h("span.note");
  const box = h("div.working", null, h("span", { role: "status" }, words), bar, seconds, button("Cancel", () => own.abort()));
  const clock = setInterval(() => (seconds.textContent = `${Math.round((Date.now() - start) / 1000)} s`), 1000);
  const onprogress = ({ label: step, done, total }) => {
    words.textContent = `${step}…`;
    if (total > 1 && done < total) Object.assign(bar, { max: total, value: done });
    else bar.removeAttribute("value");
  };
  fill(status, box);
  try {
    const answer = await request(view, values, { signal, onprogress });
    return signal.aborted ? undefined : answer;
  } catch (error) {
    if (own.signal.aborted) fill(status, h("p.note", { role: "status" }, "Cancelled."));
    else if (!signal.aborted) fill(status, h("p.error", { role: "alert" }, error.message), commands(error, "The command that failed"));
  } finally {
    clearInterval(clock);
    box.remove();
  }
}

const notes = (...answers) => [...new Set(answers.flatMap((answer) => answer.notes))].map((note) => h("p.note", null, note));

function commands({ commands: lines }, title = "The same from a terminal") {
  return lines?.length > 0 && h("div.commands", null, h("p.note", null, title), lines.map((line) => h("pre", { tabindex: 0 }, line)));
}

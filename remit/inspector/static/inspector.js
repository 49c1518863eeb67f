// The server draws every page. This keeps one up to date, streams text into a chat, and sends what a person decides.
// Text from a run gets into the page in two ways only: escaped by the server's templates, or as `textContent`.

const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const runPath = (id) => `/api/runs/${encodeURIComponent(id)}`;

function show(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

// Keeping a page up to date.

/** Make `old` like `fresh`, and leave alone what is open, focused or typed. */
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const unused = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [unused.get(keyOf(child))?.shift(), child]);
  for (const gone of [...unused.values()].flat()) gone.remove();
  // Moving an element would take its focus away and reload its frames, so white space gives way to it.
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    while (kept?.nodeType === Node.ELEMENT_NODE && next !== kept && next?.nodeType === Node.TEXT_NODE) {
      next = next.nextSibling;
    }
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
    if (kept) morph(kept, child);
  }
}

const keyOf = (node) => `${node.nodeName} ${node.id ?? ""}`;

/** Call `work` again and again while the page is in view, and rest the longer the slower it is. Gives a way to hurry it. */
function repeat(work, milliseconds) {
  let timer, isWorking, isWanted;
  async function turn() {
    clearTimeout(timer);
    if (isWorking) return void (isWanted = true);
    const began = performance.now();
    [isWorking, isWanted] = [true, false];
    try {
      if (!document.hidden) await work();
    } catch {
      show(byId("offline"), "The inspector does not answer. If it was started again, open the address that it printed.");
    }
    isWorking = false;
    const took = performance.now() - began;
    timer = setTimeout(turn, isWanted ? took : Math.max(milliseconds, 5 * took));
  }
  document.addEventListener("visibilitychange", turn);
  turn();
  return turn;
}

let version = "";
const refresh = repeat(async () => {
  if (!main.hasAttribute("data-live")) return;
  const response = await fetch(location.href, { headers: { "If-None-Match": version } });
  if (response.status === 401) throw new Error("The token has changed.");
  const fresh = response.status === 304 ? null : parse(await response.text());
  show(byId("offline"), fresh?.getElementById("reason")?.textContent ?? "");
  if (response.ok) {
    version = response.headers.get("ETag");
    morph(main, fresh.querySelector("main"));
    document.title = fresh.title;
  }
  followStream();
}, 1000);

const recount = repeat(async () => {
  const response = await fetch("/inbox/count");
  const count = response.ok ? await response.json() : 0;
  show(byId("asked"), count ? count.toLocaleString("en") : "");
  if (response.ok && !main.hasAttribute("data-live")) show(byId("offline"), "");
}, 2000);

document.addEventListener("toggle", async ({ target: fold }) => {
  if (!fold.open || !fold.dataset.src) return;
  try {
    const response = await fetch(fold.dataset.src);
    const part = parse(await response.text());
    if (!response.ok) throw new Error(part.getElementById("reason")?.textContent);
    fold.lastElementChild.replaceChildren(...part.body.children);
  } catch (error) {
    show(byId("problem"), `These steps could not be loaded. ${error.message}`);
  }
}, true);

// Streaming. A reply has a bubble of this script's until the server's page has it.

const DRAWN_BY_THE_SERVER = [
  "owner_changed", "tool_started", "tool_finished", "artifact_published", "caveat_added", "question_asked",
  "question_answered", "run_finished",
];
let stream = null;

function followStream() {
  // A browser allows a server only six connections, so a tab that is out of view gives its own up.
  const runId = document.hidden ? undefined : main.dataset.stream;
  if (stream && (stream.runId !== runId || stream.source.readyState === EventSource.CLOSED)) {
    stream.source.close();
    stream = null;
  }
  if (runId && !stream) stream = openStream(runId);
  stream?.draw();
}
document.addEventListener("visibilitychange", followStream);

function openStream(runId) {
  const source = new EventSource(`${runPath(runId)}/events?through_waits=true`);
  const calls = new Map();
  const on = (kind, take) => source.addEventListener(kind, (event) => take(JSON.parse(event.data)));
  let frame;

  function draw() {
    frame = null;
    for (const step of calls.keys()) if (byId(`m-${runId}:${step}`)) calls.delete(step);
    byId("streamed")?.replaceChildren(...[...calls.values()].filter((call) => call.text).slice(-12).map(bubble));
  }
  const drawSoon = () => (frame ??= requestAnimationFrame(draw));

  on("model_started", (event) => {
    calls.delete(event.task_id);
    drawSoon();
  });
  on("text_delta", ({ task_id, actor, text }) => {
    calls.set(task_id, { actor, text: (calls.get(task_id)?.text ?? "") + text });
    drawSoon();
  });
  on("model_finished", ({ task_id }) => {
    refresh();
    setTimeout(() => calls.delete(task_id), 2000); // A long turn's page has only its newest replies.
  });
  for (const kind of DRAWN_BY_THE_SERVER) on(kind, refresh);
  return { runId, source, draw };
}

function bubble({ actor, text }) {
  const make = (tag, className, ...children) => {
    const element = Object.assign(document.createElement(tag), { className });
    element.append(...children);
    return element;
  };
  const colour = document.querySelector(`[data-actor="${CSS.escape(actor)}"]`)?.className ?? "actor";
  return make("div", "said", make("p", "", make("b", colour, actor)), make("p", "text", text));
}

// Acting.

async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(path, { method: "POST", headers, body: typeof body === "string" ? body : JSON.stringify(body) });
  const reply = response.status === 204 ? {} : await response.json();
  if (!response.ok) throw new Error(reply.error);
  return reply;
}

const ACTIONS = {
  async send(form) {
    const { goal, to } = form.elements;
    const sent = goal.value;
    if (!sent.trim()) return;
    await post("/api/runs", { goal: sent, conversation: form.dataset.id, to: to?.value });
    if (goal.value.startsWith(sent)) goal.value = goal.value.slice(sent.length);
    byId("turns").scrollTop = 0;
  },
  suggest(form, text) {
    const composer = byId("composer");
    composer.elements.goal.value = text;
    composer.elements.goal.focus();
    composer.requestSubmit();
  },
  async answer(form, choice) {
    const { text, arguments: edited } = form.elements;
    let body = JSON.stringify({ approve: choice ? choice === "true" : null, text: text.value || null });
    // What is approved is what is in view, and a closed editor shows the arguments as they were asked for.
    if (choice === "true" && edited?.closest("details").open && edited.value !== edited.defaultValue) {
      try {
        JSON.parse(edited.value);
      } catch (error) {
        throw new Error(`The arguments are not valid JSON: ${error.message}`);
      }
      // As it was typed, since parsing here would round large numbers.
      body = `${body.slice(0, -1)},"arguments":${edited.value}}`;
    }
    await post(`/api/questions/${encodeURIComponent(form.dataset.id)}/answer`, body);
    byId("composer")?.elements.goal.focus();
  },
  cancel: (form) => post(`${runPath(form.dataset.id)}/cancel`, {}),
  retry: (form) => post(`${runPath(form.dataset.id)}/retry`, {}),
  async fork(form, turns) {
    const { conversation } = await post("/api/fork", { conversation: form.dataset.id, turns: Number(turns) });
    location.assign(`/chat?${new URLSearchParams({ id: conversation })}`);
  },
};

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.action) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  show(byId("problem"), "");
  try {
    await ACTIONS[form.dataset.action](form, event.submitter?.value);
  } catch (error) {
    show(byId("problem"), error.message);
  }
  form.ariaBusy = null;
  refresh();
  recount();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") show(byId("problem"), "");
  if (event.key === "Enter" && event.target.name === "goal" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
byId("problem").addEventListener("click", () => show(byId("problem"), ""));

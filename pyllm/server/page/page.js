// Whatever a person or a model wrote enters the page as textContent, and never as markup.

const [log, problem, message, models, settings, sendButton, stopButton, toggle] =
  ["log", "problem", "message", "model", "settings", "send", "stop", "toggle"].map((id) => document.getElementById(id));
const view = log.parentElement; // Its style makes it follow the end of the log, until the reader scrolls away.
const fields = settings.elements;
const numbers = [...settings.querySelectorAll("[type=number]")];

let history = [];
let running = null;

function element(parent, className, text = "") {
  const child = parent.appendChild(document.createElement(className === "token" ? "span" : "div"));
  return Object.assign(child, { className, textContent: text });
}

function report(text) {
  Object.assign(problem, { textContent: text, hidden: !text });
}

function showSettings(isShown) {
  settings.hidden = !isShown;
  toggle.setAttribute("aria-expanded", isShown);
}

async function call(path, options = {}) {
  const key = fields.key.value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) showSettings(true);
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", rested = 0; ; ) {
    if (performance.now() - rested > 50) {
      // A fast model always has more to read, and clicks would never get their turn.
      await new Promise((resolve) => setTimeout(resolve));
      rested = performance.now();
    }
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection broke before the reply was finished");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

class Reply {
  constructor() {
    this.root = element(log, "assistant");
    [this.reasoning, this.answer, this.figures] = ["reasoning", "answer", "figures"].map((name) => element(this.root, name));
    this.unshown = []; // The tokens whose text is held back, as with half a character.
    this.count = 0;
  }

  add({ choices: [{ delta, logprobs, finish_reason }], timings }) {
    this.unshown.push(...(logprobs?.content ?? []));
    if (delta.reasoning_content) this.write(this.reasoning, delta.reasoning_content);
    if (delta.content) this.write(this.answer, delta.content);
    if (timings) {
      this.showRate(timings.predicted_n, timings.predicted_per_second);
      if (finish_reason === "length") this.figures.append(", cut off at the limit");
    } else if (!delta.role) {
      this.started ??= performance.now();
      this.showRate(++this.count, (1000 * (this.count - 1)) / (performance.now() - this.started || 1));
    }
  }

  write(parent, text) {
    const tokens = this.unshown.splice(0);
    if (!tokens.length) return parent.append(text);
    const span = element(parent, "token", text);
    const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
    const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
    const others = tokens[0].top_logprobs.map((other) => `${percent(other.logprob)}  ${JSON.stringify(other.token)}`);
    span.style.setProperty("--doubt", 1 - Math.exp(logprob));
    span.title = [percent(logprob), "", ...others].join("\n");
  }

  showRate(count, rate) {
    this.figures.textContent = `${count} tokens, ${rate.toFixed(1)} tokens/s`;
  }

  get message() {
    const reasoning_content = this.reasoning.textContent || undefined;
    return { role: "assistant", content: this.answer.textContent, reasoning_content };
  }
}

function requestFor(messages) {
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  return JSON.stringify({
    model: models.value || undefined,
    messages: [...system, ...messages],
    stream: true,
    ...(fields.colours.checked && { logprobs: true, top_logprobs: 5 }),
    ...Object.fromEntries(numbers.filter((input) => input.value).map((input) => [input.name, input.valueAsNumber])),
  });
}

function setRunning(controller) {
  running = controller;
  [sendButton.hidden, stopButton.hidden] = [Boolean(controller), !controller];
}

async function send() {
  const question = { role: "user", content: message.value };
  if (running || !question.content.trim()) return;
  const [turns, bubble, reply] = [history, element(log, "user", question.content), new Reply()];
  message.value = "";
  view.scrollTop = 0;
  report("");
  setRunning(new AbortController());
  try {
    const body = requestFor([...turns, question]);
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      reply.add(event);
    }
  } catch (error) {
    if (error.name === "AbortError") reply.figures.append(", stopped");
    else report(error.message);
    if (!reply.count) {
      // Nothing was answered, so the question goes back to be changed or sent again.
      bubble.remove();
      reply.root.remove();
      message.value = [question.content, message.value].filter(Boolean).join("\n");
      return;
    }
  } finally {
    setRunning(null);
    message.focus();
  }
  turns.push(question, reply.message);
}

async function describeServer() {
  try {
    const [{ data }, properties] = await Promise.all(["v1/models", "props"].map(async (path) => (await call(path)).json()));
    models.replaceChildren(...data.map(({ id }) => new Option(id, id)));
    for (const input of numbers) {
      const value = properties.default_generation_settings.params[input.name];
      if (value >= 0) input.placeholder = Number(value.toPrecision(6));
    }
    if (!properties.logprobs) Object.assign(fields.colours, { checked: false, disabled: true });
    report("");
  } catch (error) {
    report(error.message);
  }
}

document.getElementById("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.getElementById("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  report("");
});
stopButton.addEventListener("click", () => running?.abort());
toggle.addEventListener("click", () => showSettings(settings.hidden));
fields.key.addEventListener("change", describeServer);
describeServer();

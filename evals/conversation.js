"use strict";
// Shows one trace: `traceView(trace)` gives its elements, and conversation.css styles them.
// Results enter the document only as text nodes, through `make`, or as images that need no request.

const LONG_TEXT = 10000; // Laying out megabytes of text would freeze the page.
const LONG_FIELD = 600;
const INLINE_IMAGE = /^data:image\/(png|jpe?g|gif|webp|bmp|avif);base64,/i;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (child != null) element.append(child);
  return element;
}

const box = (className, ...children) => make("div", { className }, ...children);
const whole = (value) => Math.round(value).toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const brief = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const seconds = (value) => (value == null ? "–" : `${brief(value)} s`);
const listOf = (value) => (Array.isArray(value) ? value : value ? [value] : []);
const label = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const folded = (name, ...children) => make("details", {}, make("summary", {}, name), ...children);

function text(value, className = "text", limit = LONG_TEXT) {
  const raw = typeof value === "string" ? value : JSON.stringify(value, null, 2) ?? "";
  // Controls and direction overrides would hide or reorder what the model wrote.
  const all = raw.replace(/[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`);
  if (all.length <= limit) return box(className, all);
  const more = make("button", { onclick: () => element.replaceChildren(all) }, `Show all ${whole(all.length)} characters`);
  const element = box(className, all.slice(0, limit), "\n", more);
  return element;
}

// An image at any other address stays text: fetching it would tell its server who reads the page.
const image = (url) => (INLINE_IMAGE.test(url) ? make("img", { src: url, alt: "an image" }) : text(`[image: ${url}]`));

function partView(part, className) {
  const url = part?.image_url?.url ?? part?.image_url;
  if (typeof url === "string") return image(url);
  return text(part?.text ?? (part?.type ? `[${label(part.type)}]` : part), className);
}

function messageView(message, turn, toolNames, manyRows) {
  const role = label(message.role);
  const kind = role === "assistant" || role === "tool" ? role : "";
  const reasoning = message.reasoning_content ?? message.reasoning;
  const parts = listOf(message.content).map((part) => partView(part, role === "tool" ? "code" : "text"));
  const calls = listOf(message.tool_calls).map((call) => {
    const { name, arguments: values } = call?.function ?? { name: "call", arguments: call };
    toolNames.set(call?.id, label(name));
    return text(`${label(name)}(${label(values) ?? ""})`, "code call");
  });
  const tool = role === "tool" && toolNames.get(message.tool_call_id);
  const facts = turn && [
    turn.trained === false && "not trained",
    turn.output_tokens && counted(turn.output_tokens, "token"),
    turn.policy_version != null && `version ${turn.policy_version}`,
    manyRows && turn.row != null && `row ${turn.row}`,
    turn.reward != null && `reward ${brief(turn.reward)}`,
  ].filter(Boolean).join(" · ");
  return box(`message ${kind}`, box("role", tool ? `tool: ${tool}` : role, facts ? make("small", {}, facts) : null),
    reasoning ? folded("Reasoning", text(reasoning)) : null, parts, calls,
    parts.length + calls.length ? null : box("note", "(empty)"),
    turn?.finish_reason === "length" ? box("cut", "Cut off here by a length limit") : null);
}

// Each conversation in full, as a list of { message, turn }, with the turns that are its own.
function conversationsOf(trace) {
  const all = [];
  for (const [index, { messages, parent = 0, shared = 0 }] of [trace, ...listOf(trace.branches)].entries()) {
    const steps = [...(all[parent]?.steps.slice(0, shared) ?? []), ...listOf(messages).map((message) => ({ message }))];
    const turns = listOf(trace.turns).filter((turn) => turn.conversation === index);
    for (const turn of turns) if (steps[turn.message]) steps[turn.message].turn = turn;
    all.push({ index, steps, shared, turns });
  }
  return all;
}

// The turns that start a training row, other than their chat's first row.
function rowBreaks(trace) {
  const rows = new Set(), chats = new Set(), breaks = new Set();
  for (const turn of listOf(trace.turns).filter((each) => each.row != null).sort((a, b) => a.row - b.row)) {
    if (!rows.has(turn.row) && chats.has(turn.chat)) breaks.add(turn);
    rows.add(turn.row);
    chats.add(turn.chat);
  }
  return breaks;
}

function chatsView(trace) {
  const breaks = rowBreaks(trace), toolNames = new Map();
  const stepsView = (steps) => steps.map(({ message, turn }) => [
    breaks.has(turn) ? box("break", `Training row ${turn.row} starts here: this turn's prompt extends no earlier row`) : null,
    messageView(message, turn, toolNames, breaks.size > 0),
  ]);
  const conversations = conversationsOf(trace);
  const named = Object.entries(trace.chats ?? {}).filter(([, chat]) => conversations[chat.conversation]);
  const shown = new Set(named.map(([, chat]) => chat.conversation));
  const chats = named.map(([name, chat]) => {
    const trained = chat.trained !== false;
    const title = `${name || "(no name)"} · ${trained ? `reward ${brief(chat.reward)}` : "not trained"}`;
    return Object.assign(folded(title, stepsView(conversations[chat.conversation].steps)), { className: "chat", open: trained });
  });
  const others = conversations.slice(1).filter(({ index }) => !shown.has(index)).map(({ index, steps, shared, turns }) => folded(
    [
      `Side conversation ${index}${turns[0]?.chat ? ` of ${turns[0].chat}` : ""}`,
      shared && `after ${counted(shared, "shared message")}`,
      turns.some((turn) => breaks.has(turn)) && "with a row break",
    ].filter(Boolean).join(", "), stepsView(steps.slice(shared))));
  return [shown.has(0) ? null : stepsView(conversations[0].steps), chats, others];
}

function taskView({ task, messages }) {
  // The prompt is left out where the conversation opens with it.
  const fields = Object.entries(task ?? {}).filter(([name, value]) =>
    name !== "prompt" || (value && !listOf(messages).some((message) => message.content === value)));
  if (!fields.length) return null;
  // As JSON, so that "5" differs from 5 and a stray space shows. Text of several lines reads better as it is.
  const valueView = (value) => typeof value === "string" && INLINE_IMAGE.test(value) ? image(value)
    : text(typeof value === "string" && !value.trim().includes("\n") ? JSON.stringify(value) : value, "code", LONG_FIELD);
  return make("aside", { className: "task" }, box("role", "The task's fields"),
    fields.map(([name, value]) => box("field", make("b", {}, name), valueView(value))));
}

function traceView(trace) {
  const { error, usage, timings } = trace;
  const scores = [trace.rewards, trace.metrics].flatMap((values) => Object.entries(values ?? {}));
  const chips = [
    ...scores.map(([name, value]) => `${name} ${brief(value)}`),
    trace.stop_condition,
    trace.truncated && "truncated",
    trace.token_breaks && counted(trace.token_breaks, "row break"),
    usage && `${whole(usage.input_tokens)} in, ${whole(usage.output_tokens)} out`,
    timings && seconds(timings.total),
    ...listOf(trace.tags).map((tag) => `tag ${tag}`),
  ];
  return [
    box("row", chips.filter(Boolean).map((chip) => box("chip", chip))),
    error ? box("message error", box("role", `error in ${error.phase}: ${error.code}`), text(error.cause),
      error.traceback ? folded("Traceback", text(error.traceback, "code")) : null) : null,
    box("beside", box("chats", chatsView(trace)), taskView(trace)),
    Object.keys(trace.info ?? {}).length ? folded("Info", text(trace.info, "code")) : null,
  ].filter(Boolean);
}

"use strict";

const PAGE_SIZE = 20;
const BINS = 10;
const MAX_MARKS = 8;

const byId = (id) => document.getElementById(id);
const { summary, sampling, tasks } = JSON.parse(byId("run").textContent);
const state = { sort: "index", direction: 1, page: 0, bin: null, shown: [], task: null };

const fixed = (value) => (value == null ? "–" : Math.abs(value) < 1e6 ? value.toFixed(3) : value.toExponential(2));
const percent = (value) => (value == null ? "–" : `${(100 * value).toFixed(1)}%`);
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
const passes = (reward) => reward >= summary.pass_threshold - 1e-9;
const source = (task, rollout) => byId(`r${task.index}-${rollout.number}`).textContent;

for (const task of tasks) {
  task.rollouts.sort((a, b) => a.number - b.number);
  task.rewards = task.rollouts.map((rollout) => rollout.reward).filter((reward) => reward != null);
  task.mean = mean(task.rewards);
  task.tokens = mean(task.rollouts.map((rollout) => rollout.tokens));
  task.errors = task.rollouts.filter((rollout) => rollout.failed).length;
}

// The summary

function showSummary() {
  const s = summary;
  document.title = byId("title").textContent = `${s.env} · ${s.model}`;
  byId("subtitle").textContent = [
    `${counted(s.num_tasks, "task")} × ${counted(s.rollouts_per_task, "rollout")}`,
    s.missing && `unfinished: ${whole(s.missing)} missing`,
    s.toy && "the model is a toy, so these figures measure nothing real",
    Object.keys(sampling).length && `sampling ${JSON.stringify(sampling)}`,
  ].filter(Boolean).join(" · ");

  const card = (name, value, note, kind = "") =>
    box(`card ${kind}`, make("span", {}, name), make("b", {}, value), make("small", {}, note));
  const k = Object.keys(s.pass_at_k).at(-1) ?? 1;
  byId("cards").append(
    card("Mean reward", fixed(s.mean_reward), s.standard_error == null ? "" : `± ${fixed(s.standard_error)} std. error`),
    card(`pass@${k}`, percent(s.pass_at_k[k]), `a pass is ${s.pass_threshold} or more`),
    card("Errors", whole(s.errors), `of ${counted(s.rollouts, "rollout")}`, s.errors ? "bad" : ""),
    card("All-equal groups", percent(s.equal_group_share), `of ${counted(s.groups, "group")}`),
    card("Truncated", percent(s.truncated_share), counted(s.truncated, "rollout")),
    card("Output tokens", whole(s.tokens.mean_output), `mean; ${whole(s.tokens.mean_input)} input`),
    card("Median latency", seconds(s.latency.p50), `p99 ${seconds(s.latency.p99)}`),
  );

  const entries = (values, name, show) =>
    Object.entries(values).flatMap(([key, value]) => [make("dt", {}, name(key)), make("dd", {}, show(value))]);
  byId("means").append(
    ...entries(s.rewards, (key) => key, fixed),
    ...entries(s.metrics, (key) => `${key} (metric)`, fixed),
    ...entries(s.pass_at_k, (key) => `pass@${key}`, fixed),
  );
  byId("endings").append(
    ...entries(s.stop_conditions, (key) => key, whole),
    ...s.errors_by_cause.flatMap((error) => [
      make("dt", { className: "bad" }, `${error.phase}: ${error.code}`, make("small", {}, error.cause)),
      make("dd", {}, whole(error.count)),
    ]),
  );
}

function rewardBins() {
  const rewards = tasks.flatMap((task) => task.rewards).sort((a, b) => a - b);
  const values = [...new Set(rewards)];
  let bins = values.map((value) => ({ label: brief(value), name: `${value}`, holds: (reward) => reward === value }));
  if (values.length > BINS + 1) {
    const width = (values.at(-1) - values[0]) / BINS;
    const place = (reward) => Math.min(BINS - 1, Math.floor((reward - values[0]) / width + 1e-9));
    bins = Array.from({ length: BINS }, (_, i) => {
      const [from, to] = [i, i + 1].map((edge) => brief(values[0] + edge * width));
      return { label: `≥${from}`, name: `${from} to ${to}`, holds: (reward) => place(reward) === i };
    });
  }
  return bins.map((bin) => ({ ...bin, count: rewards.filter(bin.holds).length }));
}

function showHistogram() {
  const bins = rewardBins();
  const tallest = Math.max(...bins.map((bin) => bin.count));
  for (const bin of bins) {
    const bar = make("i");
    bar.style.height = `${Math.ceil((88 * bin.count) / tallest)}px`;
    const onclick = () => {
      state.bin = state.bin === bin ? null : bin;
      for (const each of bins) each.button.ariaPressed = each === state.bin;
      applyFilters();
    };
    const properties = { className: "bin", title: `Show tasks with a reward of ${bin.name}`, onclick };
    bin.button = make("button", properties, make("span", {}, whole(bin.count)), bar, make("span", {}, bin.label));
    byId("histogram").append(bin.button);
  }
  if (!bins.length) byId("histogram").append(box("note", "No rollout has a reward."));
}

// The table of tasks

const FILTERS = {
  all: () => true,
  errors: (task) => task.errors > 0,
  never: (task) => task.rewards.length > 0 && !task.rewards.some(passes),
  mixed: (task) => new Set(task.rewards).size > 1,
  always: (task) => task.rewards.length > 0 && task.rewards.every(passes),
  truncated: (task) => task.rollouts.some((rollout) => rollout.truncated),
};

function textOf(value) {
  if (typeof value === "string") return value;
  return value && typeof value === "object" ? Object.values(value).map(textOf).join("\n") : "";
}

function rolloutFilter() {
  const query = byId("search").value.trim().toLowerCase();
  const index = /^#(\d+)$/.exec(query)?.[1];
  return (task, rollout) => {
    if (state.bin && (rollout.reward == null || !state.bin.holds(rollout.reward))) return false;
    if (index) return task.index === Number(index);
    return !query || (rollout.text ??= textOf(JSON.parse(source(task, rollout))).toLowerCase()).includes(query);
  };
}

function applyFilters() {
  const { sort, direction } = state;
  const wanted = rolloutFilter();
  const order = (a, b) =>
    (a[sort] == null) - (b[sort] == null) || direction * ((a[sort] > b[sort]) - (a[sort] < b[sort])) || a.index - b.index;
  state.shown = tasks
    .filter(FILTERS[byId("filter").value])
    .filter((task) => task.rollouts.some((rollout) => wanted(task, rollout)))
    .sort(order);
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentNode.ariaSort = button.dataset.sort !== sort ? null : direction > 0 ? "ascending" : "descending";
  }
  showPage(0);
  openTask(state.shown[0]);
}

function mark({ failed, reward }) {
  const kind = failed ? "error" : reward == null ? "" : passes(reward) ? "pass" : reward > 0 ? "part" : "";
  return make("span", { className: `mark ${kind}`, title: failed ? "error" : brief(reward) });
}

function showPage(page) {
  state.page = page;
  const start = page * PAGE_SIZE;
  const visible = state.shown.slice(start, start + PAGE_SIZE);
  const number = (value) => make("td", { className: "number" }, value);
  byId("tasks").replaceChildren(...visible.map((task) => {
    const onclick = () => {
      openTask(task);
      byId("detail").scrollIntoView({ block: "nearest" });
    };
    const onkeydown = (event) => event.key === "Enter" && onclick();
    // With more rollouts than marks, errors go first so that none is hidden.
    const marked = task.rollouts.length > MAX_MARKS ? [...task.rollouts].sort((a, b) => b.failed - a.failed) : task.rollouts;
    return make("tr", { task, tabIndex: 0, ariaCurrent: task === state.task, onclick, onkeydown },
      number(task.index), make("td", {}, task.prompt), make("td", {}, marked.slice(0, MAX_MARKS).map(mark)),
      number(fixed(task.mean)), number(whole(task.tokens)));
  }));
  const end = start + visible.length;
  byId("count").textContent = end ? `${whole(start + 1)}–${whole(end)} of ${counted(state.shown.length, "task")}` : "No task matches.";
  if (state.bin) byId("count").append(` with a reward of ${state.bin.name}`);
  byId("previous").disabled = page === 0;
  byId("next").disabled = end >= state.shown.length;
}

// One task's conversations

function openTask(task, rollout) {
  state.task = task;
  for (const row of byId("tasks").children) row.ariaCurrent = row.task === task;
  if (!task) return byId("detail").replaceChildren(box("note", "No task is open."));
  if (!rollout) {
    const wanted = rolloutFilter();
    const matching = task.rollouts.filter((each) => wanted(task, each));
    const flag = { errors: "failed", truncated: "truncated" }[byId("filter").value];
    rollout = matching.find((each) => each[flag]) ?? matching[0] ?? task.rollouts[0];
  }
  const tabs = task.rollouts.map((each) => make("button",
    { title: `Rollout ${each.number}`, ariaPressed: each === rollout, onclick: () => openTask(task, each) },
    mark(each), each.failed ? "error" : brief(each.reward)));
  byId("detail").replaceChildren(box("", make("h3", {}, `Task ${task.index}, rollout ${rollout.number}`),
    box("row", tabs), traceView(JSON.parse(source(task, rollout)))));
}

let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, 150);
};
byId("filter").onchange = applyFilters;
byId("previous").onclick = () => showPage(state.page - 1);
byId("next").onclick = () => showPage(state.page + 1);
for (const button of document.querySelectorAll("[data-sort]")) {
  button.onclick = () => {
    state.direction = state.sort === button.dataset.sort ? -state.direction : 1;
    state.sort = button.dataset.sort;
    applyFilters();
  };
}

showSummary();
showHistogram();
applyFilters();

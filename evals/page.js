
// What the pages of an eval and of a recording share: the histogram, the table of groups, and the open rollout.

const PAGE_SIZE = 20;
const BINS = 10;
const MAX_MARKS = 8;

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const state = { groups: [], shown: [], sort: "index", direction: 1, page: 0, bin: null, group: null, rollout: null };
// The next script adds `noun`, and functions for a group's `cells`, and a rollout's `title`, `text` and `trace`.
const source = { passMark: 1 };

const fixed = (value) => (value == null ? "–" : Math.abs(value) < 1e6 ? value.toFixed(3) : value.toExponential(2));
const percent = (value) => (value == null ? "–" : `${(100 * value).toFixed(1)}%`);
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
const passes = (reward) => reward >= source.passMark - 1e-9;
const same = (a, b) => Math.abs(a - b) <= 1e-12 * Math.abs(a);

const card = (name, value, note, kind = "") =>
  box(`card ${kind}`, make("span", {}, name), make("b", {}, value), make("small", {}, note));
const entry = (name, value, cause) =>
  [make("dt", { className: cause == null ? "" : "bad" }, name, cause && make("small", {}, cause)), make("dd", {}, value)];

function describe(group) {
  const rewards = (group.rewards = group.rollouts.map((rollout) => rollout.reward).filter((reward) => reward != null));
  group.mean = mean(rewards);
  group.tokens = mean(group.rollouts.map((rollout) => rollout.tokens));
  group.errors = group.rollouts.filter((rollout) => rollout.failed).length;
  group.flat = rewards.length < 2 ? null : !group.signal && rewards.every((reward) => same(reward, rewards[0]));
  return group;
}

// The histogram

function rewardBins() {
  const rewards = state.groups.flatMap((group) => group.rewards).sort((a, b) => a - b);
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
  byId("histogram").replaceChildren();
  const tallest = Math.max(...bins.map((bin) => bin.count));
  for (const bin of bins) {
    const bar = make("i");
    bar.style.height = `${Math.ceil((88 * bin.count) / tallest)}px`;
    const onclick = () => {
      state.bin = state.bin?.name === bin.name ? null : bin;
      for (const each of bins) each.button.ariaPressed = each === state.bin;
      applyFilters();
    };
    const properties = { className: "bin", title: `Show ${source.noun}s with a reward of ${bin.name}`, ariaPressed: state.bin?.name === bin.name, onclick };
    bin.button = make("button", properties, make("span", {}, whole(bin.count)), bar, make("span", {}, bin.label));
    byId("histogram").append(bin.button);
  }
  if (!bins.length) byId("histogram").append(box("note", "No rollout has a reward."));
}

// The table of groups

const FILTERS = {
  all: () => true,
  errors: (group) => group.errors > 0,
  never: (group) => group.rewards.length > 0 && !group.rewards.some(passes),
  mixed: (group) => new Set(group.rewards).size > 1,
  always: (group) => group.rewards.length > 0 && group.rewards.every(passes),
  flat: (group) => group.flat,
  tools: (group) => group.rollouts.some((rollout) => rollout.toolErrors),
  truncated: (group) => group.rollouts.some((rollout) => rollout.truncated),
};

function rolloutFilter() {
  const query = byId("search").value.trim().toLowerCase();
  const index = /^#(\d+)$/.exec(query)?.[1];
  return (group, rollout) => {
    if (state.bin && (rollout.reward == null || !state.bin.holds(rollout.reward))) return false;
    if (index) return group.index === Number(index);
    return !query || (rollout.text ??= source.text(group, rollout).toLowerCase()).includes(query);
  };
}

function applyFilters({ keepPlace = false } = {}) {
  const { sort, direction } = state;
  const wanted = rolloutFilter();
  const last = (group) => 2 * Boolean(group.absent) + (group[sort] == null);
  const order = (a, b) => last(a) - last(b) || direction * ((a[sort] > b[sort]) - (a[sort] < b[sort])) || a.index - b.index;
  state.shown = state.groups
    .filter(FILTERS[byId("filter").value])
    .filter((group) => group.rollouts.some((rollout) => wanted(group, rollout)))
    .sort(order);
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentNode.ariaSort = button.dataset.sort !== sort ? null : direction > 0 ? "ascending" : "descending";
  }
  showPage(keepPlace && state.page * PAGE_SIZE < state.shown.length ? state.page : 0);
  if (!keepPlace || !state.group) openGroup(state.shown[0]);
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
  byId("tasks").replaceChildren(...visible.map((group) => {
    const onclick = () => {
      openGroup(group);
      byId("detail").scrollIntoView({ block: "nearest" });
    };
    const onkeydown = (event) => event.key === "Enter" && onclick();
    // With more rollouts than marks, errors go first so that none is hidden.
    const marked = group.rollouts.length > MAX_MARKS ? [...group.rollouts].sort((a, b) => b.failed - a.failed) : group.rollouts;
    return make("tr", { group, className: group.absent ? "absent" : "", tabIndex: 0, ariaCurrent: group === state.group, onclick, onkeydown },
      source.cells(group), number(group.index ?? "–"), make("td", {}, group.prompt), make("td", {}, marked.slice(0, MAX_MARKS).map(mark)),
      number(fixed(group.mean)), number(whole(group.tokens)));
  }));
  const end = start + visible.length;
  byId("count").textContent = end ? `${whole(start + 1)}–${whole(end)} of ${counted(state.shown.length, source.noun)}` : `No ${source.noun} matches.`;
  if (state.bin) byId("count").append(` with a reward of ${state.bin.name}`);
  byId("previous").disabled = page === 0;
  byId("next").disabled = end >= state.shown.length;
}

// One group's conversations

async function openGroup(group, rollout) {
  if (group && !rollout) {
    const wanted = rolloutFilter();
    const matching = group.rollouts.filter((each) => wanted(group, each));
    const flag = { errors: "failed", truncated: "truncated", tools: "toolErrors" }[byId("filter").value];
    rollout = matching.find((each) => each[flag]) ?? matching[0] ?? group.rollouts[0];
  }
  Object.assign(state, { group, rollout });
  for (const row of byId("tasks").children) row.ariaCurrent = row.group === group;
  if (!group) return byId("detail").replaceChildren(box("note", `No ${source.noun} is open.`));
  let view;
  try {
    view = traceView(await source.trace(group, rollout));
  } catch (error) {
    view = box("note", error.message);
  }
  if (state.rollout !== rollout) return; // Another was opened while this one loaded.
  const tabs = group.rollouts.map((each) => make("button",
    { title: `Rollout ${each.number}`, ariaPressed: each === rollout, onclick: () => openGroup(group, each) },
    mark(each), each.failed ? "error" : brief(each.reward)));
  byId("detail").replaceChildren(box("", make("h3", {}, source.title(group, rollout)), box("row", tabs), view));
}

let typing;
byId("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilters, 150);
};
byId("filter").onchange = () => applyFilters();
byId("previous").onclick = () => showPage(state.page - 1);
byId("next").onclick = () => showPage(state.page + 1);
for (const button of document.querySelectorAll("[data-sort]")) {
  button.onclick = () => {
    state.direction = state.sort === button.dataset.sort ? -state.direction : 1;
    state.sort = button.dataset.sort;
    applyFilters();
  };
}

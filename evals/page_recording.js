
// A recording: plots for each environment, and figures for the groups that are chosen in them.

const MAX_POINTS = 50;
const POLL_MS = 3000;

const groups = new Map(); // By id, oldest first.
const choice = { env: null, range: null }; // `range` has `from`, `to` and `name`, on the axis in use.
const listing = { name: "", damaged: 0, next: 0, problem: null };

// A sample keeps every group with an error, so each rollout counts by its weight.
function weighted(items, value) {
  let sum = 0, total = 0;
  for (const item of items) {
    const number = value(item);
    if (number != null) [sum, total] = [sum + item.weight * number, total + item.weight];
  }
  return total ? sum / total : null;
}

const ofRollouts = (value) => (chosen) => weighted(chosen.flatMap((group) => group.rollouts), value);
const MEASURES = {
  reward: { name: "Reward", of: ofRollouts((each) => each.reward), show: brief, filter: "all" },
  tokens: { name: "Output tokens", of: ofRollouts((each) => (each.failed ? null : each.tokens)), show: whole, filter: "all" },
  truncated: { name: "Truncated", of: ofRollouts((each) => Boolean(each.truncated)), filter: "truncated" },
  errors: { name: "Errors", of: ofRollouts((each) => each.failed), filter: "errors" },
  tools: { name: "With tool errors", of: ofRollouts((each) => each.toolErrors > 0), filter: "tools" },
  flat: { name: "Groups with no signal", of: (chosen) => weighted(chosen, (group) => group.flat), filter: "flat" },
};

const clock = (time) => new Date(1000 * time).toLocaleString("sv").slice(5);
const AXES = {
  version: { of: (group) => group.version, show: String, name: (from, to) => (from === to ? `version ${from}` : `versions ${from} to ${to}`) },
  time: { of: (group) => Math.floor(group.started) || null, show: clock, name: (from, to) => (from === to ? clock(from) : `${clock(from)} to ${clock(to)}`) },
};
const axis = () => AXES[byId("axis").value];
const extent = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

function takeIn({ name, damaged, oldest, parts }) {
  const before = groups.size;
  for (const [id, group] of groups) if (oldest == null || group.rollouts.at(-1).part < oldest) groups.delete(id);
  const changed = parts.length > 0 || groups.size < before;
  for (const part of parts) {
    const group = groups.get(part.id) ?? { ...part, order: part.part, weight: 1, rollouts: [] };
    for (const [place, rollout] of part.rollouts.entries()) {
      const number = group.rollouts.length;
      group.rollouts.push(Object.assign(rollout, { number, place, part: part.part, weight: part.weight ?? 1, failed: "cause" in rollout }));
    }
    group.weight = Math.max(group.weight, part.weight ?? 1);
    group.prompt ||= part.prompt;
    group.absent = !run.address && !byId(`g${part.part}`);
    groups.set(part.id, describe(group));
    listing.next = part.part + 1;
  }
  Object.assign(listing, { name, damaged });
  return changed;
}

function showPlots() {
  const { of, show, name } = axis();
  const placed = [...groups.values()].filter((group) => of(group) != null);
  const [first, last] = extent(placed.map(of));
  const step = Math.ceil((last - first + 1) / MAX_POINTS);
  const steps = Math.floor((last - first) / step);
  const envs = [...new Set([...groups.values()].map((group) => group.env))].sort();
  byId("plots").replaceChildren(...envs.map((env) => {
    const buckets = [];
    for (const group of placed) if (group.env === env) (buckets[Math.floor((of(group) - first) / step)] ??= []).push(group);
    const figures = Object.entries(MEASURES).map(([key, measure]) => {
      const points = buckets.flatMap((bucket, i) => {
        const from = first + i * step, to = Math.min(from + step - 1, last), range = { from, to, name: name(from, to) };
        const chosen = choice.env === env && choice.range != null && from <= choice.range.to && choice.range.from <= to;
        const value = measure.of(bucket);
        const onclick = () => choose(env, range, value ? measure.filter : "all");
        return value == null ? [] : [{ x: steps ? i / steps : 0.5, value, name: range.name, chosen, onclick }];
      });
      const [low, high] = extent([0, 1, ...points.map((point) => point.value)]);
      const scale = { low, high, show: measure.show ?? ((value) => `${brief(100 * value)}%`), ends: [show(first), show(last)] };
      if (axis() === AXES.time) scale.ends = scale.ends.map((end) => (last - first < 86400 ? end.slice(6) : end.slice(0, 11)));
      const figure = make("figure", {}, make("figcaption", {}, measure.name), points.length ? plot(points, scale) : box("note", "Nothing to plot"));
      figure.dataset.measure = key;
      return figure;
    });
    const pressed = choice.env === env;
    const onclick = () => choose(pressed && !choice.range ? null : env, null, "all");
    const row = box("env", make("button", { ariaPressed: pressed, title: "Show all groups of this environment", onclick }, env), figures);
    row.dataset.env = env;
    return row;
  }));
  const unplaced = groups.size - placed.length;
  byId("hint").textContent = `Click a point to see its groups.${unplaced ? ` Not plotted, for lack of a ${byId("axis").value}: ${counted(unplaced, "group")}.` : ""}`;
}

function showSubtitle() {
  const all = [...groups.values()], absent = all.filter((group) => group.absent).length;
  document.title = byId("title").textContent = listing.name;
  byId("subtitle").textContent = [
    `${counted(all.reduce((sum, group) => sum + group.rollouts.length, 0), "rollout")} in ${counted(all.length, "group")}`,
    all.some((group) => group.weight > 1) && "a sample: means and shares are weighted to stand for the whole run",
    listing.damaged && `${counted(listing.damaged, "damaged line")} skipped`,
    absent && `this file lacks the conversations of ${counted(absent, "group")}; view --serve has them all`,
    run.address && (listing.problem ?? "following the recording"),
  ].filter(Boolean).join(" · ");
}

function showFigures(chosen) {
  const rollouts = chosen.flatMap((group) => group.rollouts), value = (key) => MEASURES[key].of(chosen);
  const count = (test) => counted(rollouts.filter(test).length, "rollout");
  const bad = (key) => (value(key) ? "bad" : "");
  byId("cards").replaceChildren(
    card("Mean reward", fixed(value("reward")), `of ${count((each) => each.reward != null)}`),
    card("Output tokens", whole(value("tokens")), "mean"),
    card("Truncated", percent(value("truncated")), count((each) => each.truncated)),
    card("Errors", percent(value("errors")), count((each) => each.failed), bad("errors")),
    card("With tool errors", percent(value("tools")), count((each) => each.toolErrors), bad("tools")),
    card("Groups with no signal", percent(value("flat")), `of ${counted(chosen.filter((group) => group.flat != null).length, "group")}`),
  );
  const names = new Set(), endings = new Map();
  for (const { rewards, stop = "completed", cause } of rollouts) {
    for (const name of Object.keys(rewards)) names.add(name);
    endings.set(stop, { cause, count: (endings.get(stop)?.count ?? 0) + 1 });
  }
  const meanOf = (name) => weighted(rollouts, (each) => (Object.hasOwn(each.rewards, name) ? each.rewards[name] : null));
  byId("means").replaceChildren(...[...names].slice(0, 100).flatMap((name) => entry(name, fixed(meanOf(name)))));
  byId("endings").replaceChildren(...[...endings].flatMap(([stop, { cause, count }]) => entry(stop, whole(count), cause)));
}

function showAll({ keepPlace = false } = {}) {
  const { env, range } = choice, { of } = axis();
  state.groups = [...groups.values()].filter((group) =>
    (env == null || group.env === env) && (!range || (of(group) != null && range.from <= of(group) && of(group) <= range.to)));
  byId("chosen").replaceChildren(make("h3", {}, env == null ? "All environments" : [env, range?.name].filter(Boolean).join(", ")),
    ...(env == null ? [] : [make("button", { onclick: () => choose(null, null, "all") }, "Show all")]));
  showSubtitle();
  showPlots();
  showFigures(state.groups);
  showHistogram();
  applyFilters({ keepPlace });
}

function choose(env, range, filter) {
  Object.assign(choice, { env, range });
  [byId("filter").value, byId("search").value, state.bin] = [filter, "", null];
  showAll();
  if (range) byId("chosen").scrollIntoView();
}

async function ask(route) {
  const response = await fetch(`${run.address}/${route}`).catch(() => {
    throw new Error("rolloutd view has stopped");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function unpack(element) {
  const bytes = Uint8Array.from(atob(JSON.parse(element.textContent)), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

Object.assign(source, {
  noun: "group",
  cells: (group) => [make("td", { className: "number" }, group.version ?? "–"), make("td", { title: group.env }, group.env)],
  title: (group, rollout) =>
    [group.env, group.version != null && `version ${group.version}`, group.index != null && `task ${group.index}`, `rollout ${rollout.number}`]
      .filter(Boolean).join(", "),
  text: (group, rollout) => [group.id, group.prompt, group.tags, rollout.stop, rollout.cause].join("\n"),
  async trace(group, { part, place }) {
    if (!run.address && !byId(`g${part}`)) throw new Error("This file had no room for this group. Open the recording with view --serve.");
    const traces = await (run.address ? ask(`traces/${part}`) : unpack(byId(`g${part}`)));
    if (!traces) throw new Error("The recording's size limit has dropped this group.");
    return traces[place];
  },
});

let axisChosen = false;
function update(news) {
  const first = listing.name === "";
  if (!takeIn(news) && !first) return showSubtitle();
  if (!axisChosen && !choice.range) {
    const versions = new Set([...groups.values()].map((group) => group.version ?? null));
    byId("axis").value = versions.size > 1 || !versions.has(null) ? "version" : "time";
  }
  showAll({ keepPlace: !first });
}

async function follow() {
  const started = performance.now();
  try {
    const news = await ask(`groups/${listing.next}`);
    listing.problem = null;
    update(news);
  } catch (error) {
    listing.problem = `not following: ${error.message}`;
    showSubtitle();
  }
  setTimeout(follow, Math.max(POLL_MS, 4 * (performance.now() - started))); // So that a large page stays responsive.
}

byId("axis").onchange = () => {
  axisChosen = true;
  choose(choice.env, null, "all");
};
byId("search").placeholder = "Search prompts, tags and errors, or #task";
byId("filter").options[0].textContent = "All groups";
Object.assign(state, { sort: "order", direction: -1 });
if (run.address) follow();
else update(run);

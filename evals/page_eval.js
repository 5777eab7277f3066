
// An eval: its summary, and a group for each task.

const { summary, sampling } = run;

function showSummary() {
  const s = summary;
  document.title = byId("title").textContent = `${s.env} · ${s.model}`;
  byId("subtitle").textContent = [
    `${counted(s.num_tasks, "task")} × ${counted(s.rollouts_per_task, "rollout")}`,
    s.missing && `unfinished: ${whole(s.missing)} missing`,
    s.toy && "the model is a toy, so these figures measure nothing real",
    Object.keys(sampling).length && `sampling ${JSON.stringify(sampling)}`,
  ].filter(Boolean).join(" · ");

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

  const entries = (values, name, show) => Object.entries(values).flatMap(([key, value]) => entry(name(key), show(value)));
  byId("means").append(
    ...entries(s.rewards, (key) => key, fixed),
    ...entries(s.chats, (key) => `${key} (chat)`, fixed),
    ...entries(s.metrics, (key) => `${key} (metric)`, fixed),
    ...entries(s.pass_at_k, (key) => `pass@${key}`, fixed),
  );
  byId("endings").append(
    ...entries(s.stop_conditions, (key) => key, whole),
    ...s.errors_by_cause.flatMap((error) => entry(`${error.phase}: ${error.code}`, whole(error.count), error.cause)),
  );
}

function textOf(value) {
  if (typeof value === "string") return value;
  return value && typeof value === "object" ? Object.values(value).map(textOf).join("\n") : "";
}

const traceOf = (task, rollout) => JSON.parse(byId(`r${task.index}-${rollout.number}`).textContent);

Object.assign(source, {
  noun: "task",
  passMark: summary.pass_threshold,
  cells: () => [],
  title: (task, rollout) => `Task ${task.index}, rollout ${rollout.number}`,
  text: (task, rollout) => textOf(traceOf(task, rollout)),
  trace: traceOf,
});

for (const element of document.querySelectorAll(".recorded")) element.remove();
for (const task of run.tasks) task.rollouts.sort((a, b) => a.number - b.number);
state.groups = run.tasks.map(describe);
showSummary();
showHistogram();
applyFilters();

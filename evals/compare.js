// The page of `rolloutd compare`. conversation.js comes before it.

const element = (id) => document.getElementById(id);
const stored = (id) => JSON.parse(element(id).textContent);
const { comparison, rollouts } = stored("comparison");

// Buttons of which one is pressed. `open` is called with its item, at first with `first`.
function choices(items, first, name, open) {
  const buttons = items.map((item) => make("button", { onclick: () => press(item) }, name(item)));
  function press(chosen) {
    buttons.forEach((button, place) => button.setAttribute("aria-pressed", items[place] === chosen));
    open(chosen);
  }
  if (first) press(first);
  return buttons;
}

function showSide(side, move) {
  const run = comparison[side], all = rollouts[side][move.task_idx], body = box("rollout");
  // The better run's best rollout and the other's worst show the move most clearly.
  const isBetter = (move.b > move.a) === (side === "b");
  const buttons = choices(all, all.at(isBetter ? -1 : 0), (each) => `#${each.number}: ${brief(each.reward)}`,
    (each) => body.replaceChildren(...traceView(stored(`${side}${move.task_idx}-${each.number}`))));
  element(`side-${side}`).replaceChildren(
    make("h2", {}, `${side.toUpperCase()}: ${run.model}, mean ${brief(move[side])} on task ${move.task_idx}`),
    box("note", run.folder), box("row", buttons), body);
}

function showComparison({ a, b, difference, standard_error: error, tasks, rose, fell, unchanged, moves, changes }) {
  const spread = error == null ? "" : ` ± ${error.toFixed(3)}`;
  element("title").textContent = `B − A: ${difference > 0 ? "+" : ""}${difference.toFixed(3)}${spread}`;
  element("subtitle").textContent = `${b.env}: mean reward ${a.mean_reward.toFixed(3)} in A and ` +
    `${b.mean_reward.toFixed(3)} in B, on ${counted(tasks, "paired task")}. ${rose} rose, ${fell} fell, ` +
    `${unchanged} did not move.${spread && " ± is the paired standard error."}`;
  element("changes").textContent = changes.length ? `From A to B: ${changes.join("; ")}.` : "";
  element("moved").textContent = moves.length ? `The ${counted(moves.length, "task")} that moved most` : "No task moved";
  const name = (move) => [
    make("span", {}, `task ${move.task_idx}`),
    make("span", { className: move.b > move.a ? "rose" : "fell" }, `${brief(move.a)} → ${brief(move.b)}`),
  ];
  element("moves").append(...choices(moves, moves[0], name, (move) => ["a", "b"].forEach((side) => showSide(side, move))));
  for (const side of ["a", "b"]) element(`side-${side}`).hidden = !moves.length;
}

showComparison(comparison);

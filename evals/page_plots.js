
// Small line plots, whose points can be clicked.

const PLOT = { width: 200, height: 96, left: 36, right: 8, top: 8, bottom: 18 };

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

// Each point has `x` from 0 to 1, `value`, `name`, `chosen` and `onclick`. `ends` label the x axis.
function plot(points, { low, high, show, ends }) {
  const { width, height, left, right, top, bottom } = PLOT;
  const x = (point) => left + point.x * (width - left - right);
  const y = (value) => top + ((high - value) / (high - low)) * (height - top - bottom);
  const caption = (words, at, level, anchor) => shape("text", { x: at, y: level, "text-anchor": anchor }, words);
  const dots = points.map((point, i) => {
    // The whole column around a point takes the click.
    const from = i ? (x(points[i - 1]) + x(point)) / 2 : x(point) - 6;
    const to = points[i + 1] ? (x(point) + x(points[i + 1])) / 2 : x(point) + 6;
    const name = `${point.name}: ${show(point.value)}`;
    const dot = shape("g", { class: "point", role: "button", tabindex: 0, "aria-label": name, "aria-pressed": point.chosen },
      shape("title", {}, name),
      shape("rect", { x: from, y: 0, width: to - from, height: height - bottom + 4 }),
      shape("circle", { cx: x(point), cy: y(point.value), r: points.length > 25 ? 1.5 : 2.3 }));
    dot.onclick = point.onclick;
    dot.onkeydown = (event) => event.key === "Enter" && point.onclick();
    return dot;
  });
  return shape("svg", { viewBox: `0 0 ${width} ${height}` },
    [low, high].flatMap((value) => [
      shape("line", { x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      caption(show(value), left - 5, y(value) + 3, "end"),
    ]),
    caption(ends[0], left, height - 3, "start"), caption(ends[1], width - right, height - 3, "end"),
    shape("polyline", { points: points.map((point) => `${x(point)},${y(point.value)}`).join(" ") }), dots);
}

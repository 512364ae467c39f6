// Small charts: a histogram for each large group, and each role's spread by layer.
{
  const [WIDTH, HEIGHT, BELOW] = [240, 64, 14];

  function shape(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
    made.append(...children);
    return made;
  }

  function chart(caption, title, marks, [first, last], left = 0) {
    const label = (x, anchor, text) => shape("text", { x, y: HEIGHT + BELOW - 2, "text-anchor": anchor }, text);
    const axis = [shape("line", { x1: left, x2: WIDTH, y1: HEIGHT, y2: HEIGHT }), label(left, "start", first), label(WIDTH, "end", last)];
    const picture = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT + BELOW}`, role: "img", "aria-label": title }, ...axis, ...marks);
    return element("figure", {}, element("figcaption", { title }, caption), picture);
  }

  function histogram([label, low, high, counts]) {
    const [tallest, step] = [Math.max(...counts), WIDTH / counts.length];
    const bars = counts.map((count, at) => {
      const height = count && Math.max(1, (HEIGHT - 4) * Math.sqrt(count / tallest));
      return shape("rect", { x: at * step, y: HEIGHT - height, width: step - 1, height }, shape("title", {}, count.toLocaleString("en")));
    });
    return chart(label.replace(/^.*\}\./, "…"), label, bars, [figure(low), figure(high)]);
  }

  function spread([stack, role, points], _, all) {
    const left = 38;
    const [first, last, top] = [points[0][0], points.at(-1)[0], Math.max(...points.map(([, std]) => std))];
    const places = points.map(([layer, std]) => [left + 2 + ((WIDTH - left - 4) * (layer - first)) / (last - first), HEIGHT - ((HEIGHT - 8) * std) / top]);
    const dots = places.map(([cx, cy], at) => shape("circle", { cx, cy, r: 1.8 }, shape("title", {}, `layer ${points[at][0]}: ${figure(points[at][1])}`)));
    const ticks = [[figure(top), 11], ["0", HEIGHT]].map(([text, y]) => shape("text", { x: left - 4, y, "text-anchor": "end" }, text));
    const name = `${stack}*.${role}`;
    const caption = all.every(([other]) => other === stack) ? role : name;
    return chart(caption, name, [shape("polyline", { points: places.join(" ") }), ...dots, ...ticks], [`layer ${first}`, String(last)], left);
  }

  byId("histograms")?.append(...data.histograms.map(histogram));
  byId("spreads")?.append(...data.spreads.map(spread));
  if (!data.spreads.length) byId("layers")?.remove();
}

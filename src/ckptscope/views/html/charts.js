// Draws small charts: a histogram for each group, and each role's spread by layer.
// The table calls `histogramLink` for a button that leads to a group's histogram.
const histogramLink = (() => {
  const WIDTH = 240;
  const HEIGHT = 64;
  const MARGIN = 3; // so that a dot at an edge is whole
  const PAGE_SIZE = 24;

  function svg(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
  }

  // The labels are outside the picture, so that long ones are not clipped.
  function chart({ caption, members, description, shapes, labels }) {
    const onclick = () => showInTable(members, caption);
    const link = element("button", { className: "link", onclick }, ...breakable(caption));
    const viewBox = `0 0 ${WIDTH} ${HEIGHT}`;
    const picture = svg("svg", { viewBox, role: "img", "aria-label": description }, ...shapes);
    const axis = element("div", { className: "axis faint" });
    axis.append(...labels.map((label) => element("span", {}, label)));
    return element("figure", {}, element("figcaption", {}, link), picture, axis);
  }

  // Square roots keep the tails visible beside the peak.
  function barHeight(count, peak) {
    if (count === 0) return 0;
    return Math.max(1, (HEIGHT - MARGIN) * Math.sqrt(count / peak));
  }

  function histogram([caption, first, low, high, counts]) {
    const peak = Math.max(...counts);
    const step = WIDTH / counts.length;
    const shapes = counts.map((count, index) => {
      const height = barHeight(count, peak);
      const box = { x: index * step, y: HEIGHT - height, width: step - 1, height };
      return svg("rect", box, svg("title", {}, countText(count)));
    });
    const labels = [figure(low), figure(high)];
    const description = `A histogram from ${labels.join(" to ")}`;
    return chart({ caption, members: tensors[first].group.members, description, shapes, labels });
  }

  function spread([caption, points]) {
    const [firstLayer, lastLayer] = [points[0][0], points.at(-1)[0]];
    const widest = points.reduce((most, [, std]) => Math.max(most, std), 0);
    const places = [];
    const dots = [];
    for (const [layer, std] of points) {
      const cx = MARGIN + ((WIDTH - 2 * MARGIN) * (layer - firstLayer)) / (lastLayer - firstLayer);
      const cy = HEIGHT - MARGIN - ((HEIGHT - 2 * MARGIN) * std) / widest;
      const tooltip = svg("title", {}, `layer ${layer}: ${figure(std)}`);
      places.push(`${cx},${cy}`);
      dots.push(svg("circle", { cx, cy, r: 1.8 }, tooltip));
    }
    return chart({
      caption,
      members: points.map(([, , number]) => tensors[number]),
      description: `The standard deviation by layer, which is at most ${figure(widest)}`,
      shapes: [svg("polyline", { points: places.join(" ") }), ...dots],
      labels: [`layer ${firstLayer}`, `std ≤ ${figure(widest)}`, `layer ${lastLayer}`],
    });
  }

  function pagerOf(id, items, draw) {
    const place = (charts) => byId(id).append(...charts);
    return new Pager({ items, draw, place, button: byId(`more-${id}`), pageSize: PAGE_SIZE });
  }

  if (data.spreads.length > 0) pagerOf("spreads", data.spreads, spread);
  const histograms = data.histograms.length > 0 && pagerOf("histograms", data.histograms, histogram);
  const positions = new Map(data.histograms.map(([, first], at) => [tensors[first].group, at]));

  return (group) => {
    if (!positions.has(group)) return "";
    const onclick = () => {
      histograms.showUpTo(positions.get(group) + 1);
      reveal(histograms.drawn[positions.get(group)]);
    };
    return element("button", { className: "link", onclick }, "chart");
  };
})();

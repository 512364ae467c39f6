// Draws small charts: a histogram for each large group, and each role's spread by layer.
{
  const WIDTH = 240;
  const HEIGHT = 64;
  const LABEL_HEIGHT = 14; // under the axis
  const TICK_WIDTH = 38; // to the left of a spread

  function svg(tag, attributes, ...children) {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.append(...children);
    return made;
  }

  function svgText(x, y, anchor, text) {
    return svg("text", { x, y, "text-anchor": anchor }, text);
  }

  function axis(left, firstLabel, lastLabel) {
    const baseline = HEIGHT + LABEL_HEIGHT - 2;
    return [
      svg("line", { x1: left, x2: WIDTH, y1: HEIGHT, y2: HEIGHT }),
      svgText(left, baseline, "start", firstLabel),
      svgText(WIDTH, baseline, "end", lastLabel),
    ];
  }

  function chart(caption, title, shapes) {
    const viewBox = `0 0 ${WIDTH} ${HEIGHT + LABEL_HEIGHT}`;
    const picture = svg("svg", { viewBox, role: "img", "aria-label": title }, ...shapes);
    return element("figure", {}, element("figcaption", { title }, caption), picture);
  }

  // Square roots keep the tails visible beside the peak.
  function barHeight(count, peak) {
    if (count === 0) return 0;
    return Math.max(1, (HEIGHT - 4) * Math.sqrt(count / peak));
  }

  function histogram([label, low, high, counts]) {
    const peak = Math.max(...counts);
    const step = WIDTH / counts.length;
    const bars = counts.map((count, index) => {
      const height = barHeight(count, peak);
      const box = { x: index * step, y: HEIGHT - height, width: step - 1, height };
      return svg("rect", box, svg("title", {}, count.toLocaleString("en")));
    });
    const withoutLayers = label.replace(/^.*\}\./, "…");
    return chart(withoutLayers, label, [...axis(0, figure(low), figure(high)), ...bars]);
  }

  function spread([stack, role, points]) {
    const firstLayer = points[0][0];
    const lastLayer = points.at(-1)[0];
    const widest = Math.max(...points.map(([, std]) => std));
    const places = [];
    const dots = [];
    for (const [layer, std] of points) {
      const across = ((WIDTH - TICK_WIDTH - 4) * (layer - firstLayer)) / (lastLayer - firstLayer);
      const cx = TICK_WIDTH + 2 + across;
      const cy = HEIGHT - ((HEIGHT - 8) * std) / widest;
      const tooltip = svg("title", {}, `layer ${layer}: ${figure(std)}`);
      places.push(`${cx},${cy}`);
      dots.push(svg("circle", { cx, cy, r: 1.8 }, tooltip));
    }
    const name = `${stack}*.${role}`;
    const isOnlyStack = data.spreads.every(([other]) => other === stack);
    return chart(isOnlyStack ? role : name, name, [
      ...axis(TICK_WIDTH, `layer ${firstLayer}`, String(lastLayer)),
      svg("polyline", { points: places.join(" ") }),
      ...dots,
      svgText(TICK_WIDTH - 4, 11, "end", figure(widest)),
      svgText(TICK_WIDTH - 4, HEIGHT, "end", "0"),
    ]);
  }

  byId("histograms")?.append(...data.histograms.map(histogram));
  byId("spreads")?.append(...data.spreads.map(spread));
  if (data.spreads.length === 0) byId("layers")?.remove();
}

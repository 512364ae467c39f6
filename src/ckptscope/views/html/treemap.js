// The treemap: one level of the names at a time, with hints of the next inside each tile.
{
  const MOST_TILES = 120;
  const HUES = [215, 160, 35, 280, 5, 190, 95, 325];
  const map = byId("treemap");
  let measure = "parameters";

  const levelsOf = (label) => label.match(/(?:\{[^}]*\}|[^./])+/g) ?? [label];
  const leaves = groups.map(({ label, members }) => ({
    levels: levelsOf(label), label, parameters: sum(members, "parameters"), bytes: sum(members, "bytes"),
  }));
  const trail = [{ name: "all", leaves, depth: 0 }];

  // A chain of only children is one node, such as `model.layers`.
  function childrenOf({ leaves, depth }) {
    const found = new Map();
    for (const leaf of leaves.filter((item) => item.levels.length > depth && item[measure])) {
      if (!found.has(leaf.levels[depth])) found.set(leaf.levels[depth], []);
      found.get(leaf.levels[depth]).push(leaf);
    }
    const nodes = [...found.values()].map((own) => {
      let end = depth + 1;
      while (own.every(({ levels }) => levels.length > end && levels[end] === own[0].levels[end])) end++;
      return { name: own[0].levels.slice(depth, end).join("."), leaves: own, depth: end, size: sum(own, measure) };
    });
    if (nodes.length === 1 && nodes[0].leaves.length > 1) {
      return childrenOf(nodes[0]).map((node) => ({ ...node, name: `${nodes[0].name}.${node.name}` }));
    }
    const rest = nodes.sort((a, b) => b.size - a.size).splice(MOST_TILES);
    return rest.length ? [...nodes, { name: `${rest.length} more`, leaves: rest.flatMap((node) => node.leaves), depth, size: sum(rest, "size") }] : nodes;
  }

  // Halves the list by size, and the rectangle along its longer side.
  function layOut(nodes, [left, top, width, height]) {
    if (nodes.length < 2) return nodes.map((node) => [node, [left, top, width, height]]);
    const total = sum(nodes, "size");
    let count = 1;
    let first = nodes[0].size;
    while (count < nodes.length - 1 && first + nodes[count].size / 2 < total / 2) first += nodes[count++].size;
    const [x, y] = width > height ? [(width * first) / total, 0] : [0, (height * first) / total];
    return [
      ...layOut(nodes.slice(0, count), [left, top, x || width, y || height]),
      ...layOut(nodes.slice(count), [left + x, top + y, width - x, height - y]),
    ];
  }

  function placed(made, box) {
    ["left", "top", "width", "height"].forEach((side, at) => (made.style[side] = `${box[at]}px`));
    return made;
  }

  function tile([node, box], at) {
    const [, , width, height] = box;
    const size = sizeText[measure](node.size);
    const made = element("button", { title: `${node.name}: ${size}`, onclick: () => choose(node) });
    made.setAttribute("aria-label", made.title);
    made.style.setProperty("--hue", HUES[at % HUES.length]);
    if (width > 44 && height > 22) made.append(element("span", {}, element("b", {}, node.name), element("small", {}, size)));
    made.append(...inside(node, width, height, 26, 2));
    return placed(made, box);
  }

  // The next levels, drawn below a tile's heading.
  function inside(node, width, height, heading, levels) {
    if (!levels || node.leaves.length < 2 || width < 70 || height < 64) return [];
    return layOut(childrenOf(node), [3, heading, width - 8, height - heading - 5]).map(([child, box]) => {
      const name = box[2] > 44 && box[3] > 18 ? child.name : "";
      return placed(element("i", {}, name, ...inside(child, box[2], box[3], 22, levels - 1)), box);
    });
  }

  function choose(node) {
    if (node.leaves.length === 1) return searchFor(node.leaves[0].label);
    trail.push(node);
    draw();
    map.firstChild?.focus({ preventScroll: true });
  }

  function backTo(length) {
    trail.length = Math.max(1, length);
    draw();
    map.firstChild?.focus({ preventScroll: true });
  }

  function draw() {
    map.replaceChildren(...layOut(childrenOf(trail.at(-1)), [0, 0, map.clientWidth, map.clientHeight]).map(tile));
    byId("trail").replaceChildren(...trail.map(({ name }, at) => element("button", { onclick: () => backTo(at + 1) }, name)));
  }

  const switches = document.querySelectorAll("[data-measure]");
  for (const button of switches) {
    button.onclick = () => {
      measure = button.dataset.measure;
      switches.forEach((other) => other.setAttribute("aria-pressed", other === button));
      draw();
    };
  }
  map.onkeydown = ({ key }) => key === "Escape" && backTo(trail.length - 1);
  addEventListener("resize", draw);
  draw();
}

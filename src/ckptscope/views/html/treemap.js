// Draws the treemap: one level of the names at a time, with hints of the next inside each tile.
{
  const MOST_TILES = 120;
  const HUES = [215, 160, 35, 280, 5, 190, 95, 325];
  const LEVEL = /(?:\{[^}]*\}|[^./])+/g; // of a name, in which braces may hold dots
  const map = byId("treemap");
  let measure = "parameters";

  const allLeaves = groups.map(({ label, members }) => ({
    label,
    levels: label.match(LEVEL) ?? [label],
    parameters: sum(members, "parameters"),
    bytes: sum(members, "bytes"),
  }));
  // The nodes that were zoomed into. A node's leaves share their first `depth` levels.
  const trail = [{ name: "all", leaves: allLeaves, depth: 0 }];

  // A chain of only children is one node, such as `model.layers`.
  function nodeOf(leaves, parentDepth) {
    const first = leaves[0].levels;
    let depth = parentDepth + 1;
    while (depth < first.length && leaves.every(({ levels }) => levels[depth] === first[depth])) {
      depth++;
    }
    const name = first.slice(parentDepth, depth).join(".");
    return { name, leaves, depth, size: sum(leaves, measure) };
  }

  function childrenOf({ leaves, depth }) {
    const leavesByLevel = new Map();
    for (const leaf of leaves) {
      if (leaf.levels.length <= depth || leaf[measure] === 0) continue;
      const level = leaf.levels[depth];
      if (!leavesByLevel.has(level)) leavesByLevel.set(level, []);
      leavesByLevel.get(level).push(leaf);
    }
    const nodes = [...leavesByLevel.values()].map((own) => nodeOf(own, depth));
    if (nodes.length === 1 && nodes[0].leaves.length > 1) {
      const [only] = nodes;
      return childrenOf(only).map((node) => ({ ...node, name: `${only.name}.${node.name}` }));
    }
    nodes.sort((a, b) => b.size - a.size);
    const rest = nodes.splice(MOST_TILES);
    if (rest.length > 0) {
      const restLeaves = rest.flatMap((node) => node.leaves);
      nodes.push({ name: `${rest.length} more`, leaves: restLeaves, depth, size: sum(rest, "size") });
    }
    return nodes;
  }

  // Cuts a box across its longer side, in the ratio of a part to a total.
  function split(box, part, total) {
    if (box.width > box.height) {
      const width = (box.width * part) / total;
      return [{ ...box, width }, { ...box, left: box.left + width, width: box.width - width }];
    }
    const height = (box.height * part) / total;
    return [{ ...box, height }, { ...box, top: box.top + height, height: box.height - height }];
  }

  // Gives each node a box, by halving the list by size, and the box with it.
  function layOut(nodes, box) {
    if (nodes.length < 2) return nodes.map((node) => ({ node, box }));
    const total = sum(nodes, "size");
    let count = 1;
    let half = nodes[0].size;
    while (count < nodes.length - 1 && half + nodes[count].size / 2 < total / 2) {
      half += nodes[count].size;
      count++;
    }
    const [first, second] = split(box, half, total);
    return [...layOut(nodes.slice(0, count), first), ...layOut(nodes.slice(count), second)];
  }

  function placed(made, box) {
    for (const [side, pixels] of Object.entries(box)) made.style[side] = `${pixels}px`;
    return made;
  }

  function tile({ node, box }, index) {
    const size = sizeText[measure](node.size);
    const button = element("button", { title: `${node.name}: ${size}`, onclick: () => choose(node) });
    button.setAttribute("aria-label", button.title);
    button.style.setProperty("--hue", HUES[index % HUES.length]);
    if (box.width > 44 && box.height > 22) {
      button.append(element("span", {}, element("b", {}, node.name), element("small", {}, size)));
    }
    button.append(...innerTiles(node, box, 26, 2));
    return placed(button, box);
  }

  // The next levels, drawn below a tile's heading.
  function innerTiles(parent, { width, height }, headingHeight, levels) {
    if (levels === 0 || parent.leaves.length < 2 || width < 70 || height < 64) return [];
    const room = { left: 3, top: headingHeight, width: width - 8, height: height - headingHeight - 5 };
    return layOut(childrenOf(parent), room).map(({ node, box }) => {
      const inner = element("i");
      if (box.width > 44 && box.height > 18) inner.append(node.name);
      inner.append(...innerTiles(node, box, 22, levels - 1));
      return placed(inner, box);
    });
  }

  function choose(node) {
    if (node.leaves.length === 1) {
      searchFor(node.leaves[0].label);
      return;
    }
    trail.push(node);
    drawAndFocus();
  }

  function backTo(length) {
    trail.length = Math.max(1, length);
    drawAndFocus();
  }

  function drawAndFocus() {
    draw();
    map.firstChild?.focus({ preventScroll: true });
  }

  function draw() {
    const box = { left: 0, top: 0, width: map.clientWidth, height: map.clientHeight };
    map.replaceChildren(...layOut(childrenOf(trail.at(-1)), box).map(tile));
    const steps = trail.map(({ name }, index) =>
      element("button", { onclick: () => backTo(index + 1) }, name),
    );
    byId("trail").replaceChildren(...steps);
  }

  const switches = document.querySelectorAll("[data-measure]");
  for (const button of switches) {
    button.onclick = () => {
      measure = button.dataset.measure;
      for (const other of switches) other.setAttribute("aria-pressed", other === button);
      draw();
    };
  }
  map.onkeydown = (event) => {
    if (event.key === "Escape") backTo(trail.length - 1);
  };
  addEventListener("resize", draw);
  draw();
}

// Draws the treemap: one level of the names at a time, with hints of the next inside each tile.
{
  const MOST_TILES = 120;
  const AREA_PER_TILE = 3000; // square pixels, which leaves a phone fewer tiles
  const LEAST_SIDE = 24; // pixels, so that the smallest tile can still be tapped
  const LEAST_LABELLED_WIDTH = 44; // pixels
  const HUES = [215, 160, 35, 280, 5, 190, 95, 325];
  const LEVEL = /(?:\{[^}]*\}|[^./])+/g; // of a name, in which braces may hold dots
  const map = byId("treemap");
  const switches = document.querySelectorAll("[data-measure]");
  let measure = "parameters";

  const allLeaves = groups.map(({ label, members }) => ({
    label,
    members,
    levels: label.match(LEVEL) ?? [label],
    parameters: sum(members, "parameters"),
    bytes: sum(members, "bytes"),
  }));
  // The nodes that were zoomed into. A node's leaves share their first `depth` levels.
  const trail = [rootOf(allLeaves)];

  // Returns how many levels some leaves share, of which `depth` are known to be shared.
  function sharedDepth(leaves, depth) {
    const first = leaves[0].levels;
    while (depth < first.length && leaves.every(({ levels }) => levels[depth] === first[depth])) {
      depth++;
    }
    return depth;
  }

  // What all the names start with is said once, above the tiles.
  function rootOf(leaves) {
    const depth = leaves.length > 1 ? sharedDepth(leaves, 0) : 0;
    const name = depth > 0 ? leaves[0].levels.slice(0, depth).join(".") : "all";
    return { name, leaves, depth };
  }

  // A chain of only children is one node, such as `model.layers`.
  function nodeOf(leaves, parentDepth) {
    const first = leaves[0].levels;
    const depth = sharedDepth(leaves, parentDepth + 1);
    // A name that ends at its parent's, as `fc` does beside `fc.scale`, goes by its last level.
    const name = first.slice(Math.min(parentDepth, first.length - 1), depth).join(".");
    return { name, leaves, depth, size: sum(leaves, measure) };
  }

  function childrenOf({ leaves, depth }) {
    const leavesByLevel = new Map();
    for (const leaf of leaves.filter((own) => own[measure] > 0)) {
      const level = leaf.levels[depth] ?? leaf; // one with no further level stands alone
      if (!leavesByLevel.has(level)) leavesByLevel.set(level, []);
      leavesByLevel.get(level).push(leaf);
    }
    const nodes = [...leavesByLevel.values()].map((own) => nodeOf(own, depth));
    if (nodes.length === 1 && nodes[0].leaves.length > 1) {
      const [only] = nodes;
      return childrenOf(only).map((node) => ({ ...node, name: `${only.name}.${node.name}` }));
    }
    nodes.sort((a, b) => b.size - a.size);
    const room = Math.ceil((map.clientWidth * map.clientHeight) / AREA_PER_TILE);
    const rest = nodes.splice(Math.max(1, Math.min(MOST_TILES, room)));
    if (rest.length > 0) {
      const restLeaves = rest.flatMap((node) => node.leaves);
      const name = `${countText(rest.length)} more`;
      nodes.push({ name, leaves: restLeaves, depth, size: sum(rest, "size") });
    }
    return nodes;
  }

  // Cuts a box across its longer side. The second part gets a share, or else room for its tiles.
  function split(box, share, tiles, leastSide) {
    const isWide = box.width > box.height;
    const [start, along, across] = isWide ? ["left", "width", "height"] : ["top", "height", "width"];
    const needed = leastSide * Math.ceil((tiles * leastSide) / box[across]);
    const second = Math.max(share * box[along], Math.min(needed, box[along] / 2));
    const first = box[along] - second;
    return [{ ...box, [along]: first }, { ...box, [start]: box[start] + first, [along]: second }];
  }

  // Gives each node a box, by halving the list by size, and the box with it.
  function layOut(nodes, box, leastSide) {
    if (nodes.length < 2) return nodes.map((node) => ({ node, box }));
    const total = sum(nodes, "size");
    let count = 1;
    let half = nodes[0].size;
    while (count < nodes.length - 1 && half + nodes[count].size / 2 < total / 2) {
      half += nodes[count].size;
      count++;
    }
    const [first, second] = split(box, 1 - half / total, nodes.length - count, leastSide);
    return [
      ...layOut(nodes.slice(0, count), first, leastSide),
      ...layOut(nodes.slice(count), second, leastSide),
    ];
  }

  function placed(made, box) {
    for (const [side, pixels] of Object.entries(box)) made.style[side] = `${pixels}px`;
    return made;
  }

  function tile({ node, box }, index) {
    const size = sizeText[measure](node.size);
    const button = element("button", { title: `${node.name}: ${size}`, onclick: () => choose(node) });
    button.style.setProperty("--hue", HUES[index % HUES.length]);
    if (box.width > LEAST_LABELLED_WIDTH && box.height > 22) {
      const name = element("b", {}, ...breakable(node.name));
      button.append(element("span", {}, name, " ", element("small", {}, size)));
    }
    const hints = element("div", {}, ...innerTiles(node, box, 26, 2));
    hints.setAttribute("aria-hidden", true);
    button.append(hints);
    return placed(button, box);
  }

  // The next levels, drawn below a tile's heading.
  function innerTiles(parent, { width, height }, headingHeight, levels) {
    if (levels === 0 || parent.leaves.length < 2 || width < 70 || height < 64) return [];
    const room = { left: 3, top: headingHeight, width: width - 8, height: height - headingHeight - 5 };
    return layOut(childrenOf(parent), room, 0).map(({ node, box }) => {
      const inner = element("i");
      if (box.width > LEAST_LABELLED_WIDTH && box.height > 18) inner.append(node.name);
      inner.append(...innerTiles(node, box, 22, levels - 1));
      return placed(inner, box);
    });
  }

  function choose(node) {
    if (node.leaves.length === 1) {
      const [{ members, label }] = node.leaves;
      showInTable(members, label);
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
    map.replaceChildren(...layOut(childrenOf(trail.at(-1)), box, LEAST_SIDE).map(tile));
    const steps = trail.map(({ name }, index) =>
      element("button", { onclick: () => backTo(index + 1) }, name),
    );
    byId("trail").replaceChildren(...steps);
  }

  // A part such as the optimizer has bytes and no parameters, so the map zooms out of it.
  function measureBy(chosen) {
    measure = chosen;
    for (const button of switches) {
      button.setAttribute("aria-pressed", button.dataset.measure === measure);
    }
    while (trail.length > 1 && sum(trail.at(-1).leaves, measure) === 0) trail.pop();
    draw();
  }

  for (const button of switches) {
    button.onclick = () => measureBy(button.dataset.measure);
    button.disabled = sum(allLeaves, button.dataset.measure) === 0;
  }
  byId("size").addEventListener("keydown", (event) => {
    if (event.key === "Escape") backTo(trail.length - 1);
  });
  // A phone changes its height as it scrolls, and drawing again would lose the focus.
  let width = map.clientWidth;
  addEventListener("resize", () => {
    if (map.clientWidth !== width) draw();
    width = map.clientWidth;
  });
  measureBy(sum(allLeaves, "parameters") > 0 ? "parameters" : "bytes");
}

// The table of tensors. A row is a group of repeated layers, and opens to show its members.
const searchFor = (() => {
  const PAGE = 100;
  const [search, more] = [byId("search"), byId("more")];
  const [head, body] = ["thead tr", "tbody"].map((part) => document.querySelector(`#tensors ${part}`));
  const total = groups.reduce((count, group) => count + sum(group.members, "parameters"), 0) || 1;
  const collator = new Intl.Collator("en", { numeric: true });

  const distinct = (key) => ({ members }) => {
    const values = new Set(members.map((member) => member[key]));
    return values.size > 1 ? `${values.size} ${key}s` : members[0][key];
  };
  const extreme = (pick, valueOf) => ({ members }) =>
    members.map(valueOf).reduce((a, b) => (a == null || b == null ? a ?? b : pick(a, b)), null);
  const statistic = (pick, at) => extreme(pick, ({ name }) => stats.get(name)?.[at]);
  const errorOf = ({ name }) => (errors.has(name) ? errors.get(name) ?? Infinity : null);

  const columns = [
    { title: "Tensor", value: (row) => row.label },
    { title: "Count", value: (row) => row.members.length, text: (count) => (count > 1 ? `×${count}` : "") },
    { title: "Shape", value: distinct("shape") },
    { title: "Dtype", value: distinct("dtype") },
    { title: "Params", value: (row) => sum(row.members, "parameters"), text: sizeText.parameters },
    { title: "Size", value: (row) => sum(row.members, "bytes"), text: sizeText.bytes },
    stats.size && { title: "Min", value: statistic(Math.min, 0), text: figure },
    stats.size && { title: "Max", value: statistic(Math.max, 1), text: figure },
    stats.size && { title: "Widest std", value: statistic(Math.max, 2), text: figure },
    errors.size && { title: "Rel. L2", value: extreme(Math.max, errorOf), text: (error) => (error === Infinity ? "differs" : figure(error)) },
  ].filter(Boolean);
  let [sorted, direction, shown] = [columns[4], -1, PAGE];
  const opened = new Set();

  function line(row, className) {
    const cells = columns.map(({ value, text }) => element("td", { className: text ? "number" : "" }, (text ?? String)(value(row))));
    if (row.members.length > 1) {
      const toggle = element("button", { onclick: () => flip(row.label) }, row.label);
      toggle.setAttribute("aria-expanded", opened.has(row.label));
      cells[0].replaceChildren(toggle);
    }
    const marked = row.members.find(({ name }) => marks.has(name));
    if (marked) cells[0].append(element("b", { className: "mark" }, `  ✗ ${marks.get(marked.name)}`));
    const share = element("div", { className: "share" });
    share.style.setProperty("--share", `${(100 * sum(row.members, "parameters")) / total}%`);
    return element("tr", { className }, ...cells, element("td", {}, share));
  }

  function flip(label) {
    opened.delete(label) || opened.add(label);
    draw();
    [...body.querySelectorAll("button")].find((button) => button.textContent === label)?.focus();
  }

  function inOrder(rows) {
    const compare = sorted.text ? (a, b) => (a ?? -Infinity) - (b ?? -Infinity) || 0 : collator.compare;
    return rows.map((row) => [sorted.value(row), row]).sort(([a], [b]) => direction * compare(a, b)).map(([, row]) => row);
  }

  function matching() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (name) => words.every((word) => name.toLowerCase().includes(word));
    return groups.flatMap((group) => {
      const members = matches(group.label) ? group.members : group.members.filter(({ name }) => matches(name));
      return members.length ? [{ label: members.length > 1 ? group.label : members[0].name, members }] : [];
    });
  }

  function draw() {
    const rows = inOrder(matching());
    const membersOf = (row) => inOrder(row.members.map((member) => ({ label: member.name, members: [member] })));
    const lines = rows.flatMap((row) => [[row, ""], ...(opened.has(row.label) ? membersOf(row).map((member) => [member, "member"]) : [])]);
    body.replaceChildren(...lines.slice(0, shown).map(([row, className]) => line(row, className)));
    more.hidden = lines.length <= shown;
    const count = rows.reduce((found, row) => found + row.members.length, 0);
    byId("tally").textContent = count ? `${count.toLocaleString("en")} tensor${count > 1 ? "s" : ""}` : "No tensor matches.";
    columns.forEach((column, at) => head.children[at].setAttribute("aria-sort", column !== sorted ? "none" : direction > 0 ? "ascending" : "descending"));
  }

  function sortBy(column) {
    direction = column === sorted ? -direction : column.text ? -1 : 1;
    sorted = column;
    draw();
  }

  head.append(
    ...columns.map((column) => element("th", { className: column.text ? "number" : "" }, element("button", { onclick: () => sortBy(column) }, column.title))),
    element("th", {}, "Share"),
  );
  search.oninput = () => ((shown = PAGE), draw());
  more.onclick = () => ((shown += 5 * PAGE), draw());
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === search) return;
    event.preventDefault();
    search.focus();
  });
  draw();

  return (label) => {
    search.value = label;
    opened.add(label);
    draw();
    search.focus();
  };
})();

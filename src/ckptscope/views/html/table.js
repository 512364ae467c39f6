// Draws the table of tensors. A row is a group of repeated layers, and opens to show its members.
// The treemap calls `searchFor` with a group's label.
const searchFor = (() => {
  const FIRST_PAGE = 100;
  const LATER_PAGE = 500;
  const search = byId("search");
  const more = byId("more");
  const head = document.querySelector("#tensors thead tr");
  const body = document.querySelector("#tensors tbody");
  const collator = new Intl.Collator("en", { numeric: true });
  const allParameters = sum(groups.flatMap((group) => group.members), "parameters") || 1;

  // The value that all of a row's members have, or else how many different ones they have.
  function shared(row, key) {
    const values = new Set(row.members.map((member) => member[key]));
    if (values.size > 1) return `${values.size} ${key}s`;
    return row.members[0][key];
  }

  // The least or the greatest of the values that are known.
  function extreme(pick, values) {
    const known = values.filter((value) => value != null);
    if (known.length === 0) return null;
    return known.reduce((a, b) => pick(a, b));
  }

  function statistic(row, pick, index) {
    return extreme(pick, row.members.map(({ name }) => stats.get(name)?.[index]));
  }

  function errorOf({ name }) {
    if (!errors.has(name)) return null;
    return errors.get(name) ?? Infinity;
  }

  const worstError = (row) => extreme(Math.max, row.members.map(errorOf));
  const errorText = (error) => (error === Infinity ? "differs" : figure(error));
  const countText = (count) => (count > 1 ? `×${count}` : "");

  // A column of numbers has a `format`.
  const columns = [
    { title: "Tensor", value: (row) => row.label },
    { title: "Count", value: (row) => row.members.length, format: countText },
    { title: "Shape", value: (row) => shared(row, "shape") },
    { title: "Dtype", value: (row) => shared(row, "dtype") },
    { title: "Params", value: (row) => sum(row.members, "parameters"), format: sizeText.parameters },
    { title: "Size", value: (row) => sum(row.members, "bytes"), format: sizeText.bytes },
  ];
  if (stats.size > 0) {
    columns.push(
      { title: "Min", value: (row) => statistic(row, Math.min, 0), format: figure },
      { title: "Max", value: (row) => statistic(row, Math.max, 1), format: figure },
      { title: "Widest std", value: (row) => statistic(row, Math.max, 2), format: figure },
    );
  }
  if (errors.size > 0) columns.push({ title: "Rel. L2", value: worstError, format: errorText });

  const opened = new Set();
  let sortColumn = columns.find((column) => column.title === "Params");
  let isDescending = true;
  let linesShown = FIRST_PAGE;

  function cell(tag, column, content) {
    return element(tag, { className: column.format ? "number" : "" }, content);
  }

  function line({ row, className }) {
    const cells = columns.map((column) => {
      const format = column.format ?? String;
      return cell("td", column, format(column.value(row)));
    });
    const nameCell = cells[0];
    if (row.members.length > 1) {
      const button = element("button", { onclick: () => toggle(row.label) }, row.label);
      button.setAttribute("aria-expanded", opened.has(row.label));
      nameCell.replaceChildren(button);
    }
    const marked = row.members.find(({ name }) => marks.has(name));
    if (marked) {
      nameCell.append(element("b", { className: "mark" }, `  ✗ ${marks.get(marked.name)}`));
    }
    const bar = element("div", { className: "share" });
    bar.style.setProperty("--share", `${(100 * sum(row.members, "parameters")) / allParameters}%`);
    return element("tr", { className }, ...cells, element("td", {}, bar));
  }

  function toggle(label) {
    if (opened.has(label)) opened.delete(label);
    else opened.add(label);
    draw();
    const buttons = [...body.querySelectorAll("button")];
    buttons.find((button) => button.textContent === label)?.focus();
  }

  // An unknown number is less than any other.
  function compareNumbers(a, b) {
    if (a === b) return 0;
    return (a ?? -Infinity) - (b ?? -Infinity);
  }

  function sorted(rows) {
    const compare = sortColumn.format ? compareNumbers : collator.compare;
    const sign = isDescending ? -1 : 1;
    const keyed = rows.map((row) => ({ key: sortColumn.value(row), row }));
    keyed.sort((a, b) => sign * compare(a.key, b.key));
    return keyed.map(({ row }) => row);
  }

  function rowOf(tensor) {
    return { label: tensor.name, members: [tensor] };
  }

  function matchingRows() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (name) => words.every((word) => name.toLowerCase().includes(word));
    const rows = [];
    for (const group of groups) {
      let members = group.members;
      if (!matches(group.label)) members = members.filter(({ name }) => matches(name));
      if (members.length === 1) rows.push(rowOf(members[0]));
      else if (members.length > 1) rows.push({ label: group.label, members });
    }
    return rows;
  }

  function tallyText(count) {
    if (count === 0) return "No tensor matches.";
    if (count === 1) return "1 tensor";
    return `${count.toLocaleString("en")} tensors`;
  }

  function orderOf(column) {
    if (column !== sortColumn) return "none";
    return isDescending ? "descending" : "ascending";
  }

  function draw() {
    const lines = [];
    let tensorCount = 0;
    for (const row of sorted(matchingRows())) {
      tensorCount += row.members.length;
      lines.push({ row, className: "" });
      if (!opened.has(row.label)) continue;
      for (const member of sorted(row.members.map(rowOf))) {
        lines.push({ row: member, className: "member" });
      }
    }
    body.replaceChildren(...lines.slice(0, linesShown).map(line));
    more.hidden = lines.length <= linesShown;
    byId("tally").textContent = tallyText(tensorCount);
    columns.forEach((column, index) => {
      head.children[index].setAttribute("aria-sort", orderOf(column));
    });
  }

  // Numbers start with the largest and names with the first. A second click turns the order round.
  function sortBy(column) {
    if (column === sortColumn) isDescending = !isDescending;
    else isDescending = Boolean(column.format);
    sortColumn = column;
    draw();
  }

  for (const column of columns) {
    const button = element("button", { onclick: () => sortBy(column) }, column.title);
    head.append(cell("th", column, button));
  }
  head.append(element("th", {}, "Share"));
  search.oninput = () => {
    linesShown = FIRST_PAGE;
    draw();
  };
  more.onclick = () => {
    linesShown += LATER_PAGE;
    draw();
  };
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

// Draws the table of tensors. A row is a group of repeated layers, and opens to show its members.
// The treemap, the findings and the charts call `showInTable` with some tensors and their title.
const showInTable = (() => {
  const PAGE_SIZE = 100;
  const search = byId("search");
  const showAll = byId("show-all");
  const head = document.querySelector("#tensors thead tr");
  const body = document.querySelector("#tensors tbody");
  const collator = new Intl.Collator("en", { numeric: true });
  const allParameters = sum(tensors, "parameters") || 1;

  let sortColumn = columns.find((column) => column.title === "Params");
  let isDescending = true;
  let chosen = null; // the tensors that another part of the page asked for, and their title

  function cellOf(column, row) {
    const value = column.value(row);
    const cell = element("td", {}, (column.format ?? String)(value));
    cell.dataset.title = column.title;
    cell.classList.toggle("number", Boolean(column.format));
    cell.classList.toggle("red", Boolean(column.isFault && value));
    return cell;
  }

  function nameCellOf(row) {
    const name = breakable(labelOf(row));
    if (row.length === 1) {
      const { storedName } = row[0];
      const stored = storedName ? [element("small", {}, "stored as ", ...breakable(storedName))] : [];
      return element("td", {}, ...name, ...stored);
    }
    const button = element("button", { onclick: () => toggle(button, row) }, ...name);
    button.setAttribute("aria-expanded", false);
    return element("td", {}, button);
  }

  function shareCellOf(row) {
    const percent = (100 * sum(row, "parameters")) / allParameters;
    const bar = element("div", { className: "share", title: `${percent.toFixed(1)}%` });
    bar.setAttribute("role", "img");
    bar.style.setProperty("--share", `${percent}%`);
    return element("td", {}, bar, histogramLink(row[0].group));
  }

  function lineOf(row, className = "") {
    const name = nameCellOf(row);
    if (row.some((tensor) => tensor.hasUncertainName)) {
      name.append(element("small", {}, "uncertain name, which the graph doesn't prove"));
    }
    name.append(...findingLinks(row));
    const figures = columns.slice(1).map((column) => cellOf(column, row));
    return element("tr", { className }, name, ...figures, shareCellOf(row));
  }

  // Opens or closes a group's row. Its members are the lines of class `member` that follow it.
  function toggle(button, row) {
    const line = button.closest("tr");
    const wasOpen = button.getAttribute("aria-expanded") === "true";
    button.setAttribute("aria-expanded", !wasOpen);
    while (line.nextElementSibling?.classList.contains("member")) line.nextElementSibling.remove();
    if (wasOpen) return;

    const more = element("button", { className: "link" });
    const lastCell = element("td", { colSpan: columns.length + 1 }, more);
    const lastLine = element("tr", { className: "member more" }, lastCell);
    line.after(lastLine);
    const pager = new Pager({
      items: sorted(row.map((tensor) => [tensor])),
      draw: (member) => lineOf(member, "member"),
      place: (lines) => lastLine.before(...lines),
      button: more,
      pageSize: PAGE_SIZE,
    });
    if (pager.button.hidden) lastLine.remove();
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

  // Only a word with a brace is sought in a group's label, or `29` would find all of `{0..29}`.
  function hasWord(tensor, word) {
    const names = [tensor.name, tensor.storedName ?? ""];
    if (/[{}]/.test(word)) names.push(tensor.group.label);
    return names.some((name) => name.toLowerCase().includes(word));
  }

  function matchingRows() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    let isWanted = (tensor) => words.every((word) => hasWord(tensor, word));
    if (chosen) isWanted = (tensor) => chosen.tensors.has(tensor);
    return groups.map((group) => group.members.filter(isWanted)).filter((row) => row.length > 0);
  }

  function tallyText(count) {
    if (count === 0) return "No tensor matches.";
    if (chosen) return `${tensorsText(count)}: ${chosen.title}`;
    return tensorsText(count);
  }

  function orderOf(column) {
    if (column !== sortColumn) return "none";
    return isDescending ? "descending" : "ascending";
  }

  function draw() {
    const rows = sorted(matchingRows());
    body.replaceChildren();
    new Pager({
      items: rows,
      draw: lineOf,
      place: (lines) => body.append(...lines),
      button: byId("more"),
      pageSize: PAGE_SIZE,
    });
    if (chosen && rows.length === 1) body.querySelector("[aria-expanded]")?.click();
    byId("tally").textContent = tallyText(sum(rows, "length"));
    showAll.hidden = !chosen;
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

  function searchAll() {
    chosen = null;
    draw();
  }

  for (const column of columns) {
    const button = element("button", { onclick: () => sortBy(column) }, column.title);
    head.append(element("th", { className: column.format ? "number" : "", scope: "col" }, button));
  }
  head.append(element("th", { scope: "col" }, "Share"));
  search.oninput = searchAll;
  showAll.onclick = () => {
    searchAll();
    reveal(byId("tensors"), "start");
  };
  addEventListener("keydown", (event) => {
    const hasModifier = event.ctrlKey || event.metaKey;
    if (event.key !== "/" || hasModifier || event.target === search) return;
    event.preventDefault();
    search.focus({ preventScroll: true });
    byId("tensors").scrollIntoView(); // or the matches could lie below the screen
    search.select();
  });
  draw();

  return (some, title) => {
    chosen = { tensors: new Set(some), title };
    search.value = "";
    draw();
    reveal(byId("tensors"), "start");
  };
})();

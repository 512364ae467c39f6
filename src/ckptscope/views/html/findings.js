// Links each finding to the rows of its tensors, and those rows back to it.

// Returns a link to each finding on a row's tensors.
function findingLinks(row) {
  const numbers = new Set(row.flatMap((tensor) => tensor.findings ?? []));
  const firstOfCode = new Map();
  for (const number of numbers) {
    const code = data.findings[number];
    if (!firstOfCode.has(code)) firstOfCode.set(code, number);
  }
  return [...firstOfCode].map(([code, number]) => {
    const isListed = byId(`finding-${number}`) !== null; // a flood of them is only counted
    const href = isListed ? `#finding-${number}` : "#check";
    return element("a", { className: "mark", href }, `✗ ${code}`);
  });
}

for (const line of document.querySelectorAll("[data-finding]")) {
  const number = Number(line.dataset.finding);
  const affected = tensors.filter((tensor) => tensor.findings?.includes(number));
  const onclick = () => showInTable(affected, data.findings[number]);
  const label = `Show ${tensorsText(affected.length)}`;
  line.append(" ", element("button", { className: "link", onclick }, label));
}

// Declares the table's columns. A row is a list of tensors, and a column of numbers has a `format`.
const columns = (() => {
  const [MIN, MAX, STD, NAN_COUNT, INF_COUNT] = [0, 1, 2, 3, 4]; // positions in a tensor's `stats`

  // The value that all of a row's tensors have, or else how many different ones they have.
  function shared(row, key) {
    const values = new Set(row.map((tensor) => tensor[key]));
    return values.size > 1 ? `${values.size} ${key}s` : row[0][key];
  }

  // Combines the values that are known, or returns null if none is.
  function combined(row, valueOf, combine) {
    const known = row.map(valueOf).filter((value) => value != null);
    return known.length === 0 ? null : known.reduce((a, b) => combine(a, b));
  }

  function statistic(title, index, combine, format) {
    const value = (row) => combined(row, (tensor) => tensor.stats?.[index], combine);
    return { title, value, format };
  }

  // An error of null can't be measured, and so counts as the worst.
  const errorOf = (tensor) => (tensor.error === null ? Infinity : tensor.error);
  const errorText = (error) => (error === Infinity ? "differs" : figure(error));
  const add = (a, b) => a + b;
  const faultText = (count) => (count == null ? "" : countText(count));
  const timesText = (count) => (count > 1 ? `×${countText(count)}` : "");

  const declared = [
    { title: "Tensor", value: labelOf },
    { title: "Count", value: (row) => row.length, format: timesText },
    { title: "Shape", value: (row) => shared(row, "shape") },
    { title: "Dtype", value: (row) => shared(row, "dtype") },
    { title: "Params", value: (row) => sum(row, "parameters"), format: sizeText.parameters },
    { title: "Size", value: (row) => sum(row, "bytes"), format: sizeText.bytes },
  ];
  if (tensors.some((tensor) => tensor.stats)) {
    declared.push(
      statistic("Min", MIN, Math.min, figure),
      statistic("Max", MAX, Math.max, figure),
      statistic("Widest std", STD, Math.max, figure),
      { ...statistic("NaN", NAN_COUNT, add, faultText), isFault: true },
    );
  }
  if (tensors.some((tensor) => tensor.stats?.[INF_COUNT])) {
    declared.push(statistic("Inf", INF_COUNT, add, faultText));
  }
  if (tensors.some((tensor) => "error" in tensor)) {
    const value = (row) => combined(row, errorOf, Math.max);
    declared.push({ title: "Worst rel. L2", value, format: errorText });
  }
  return declared;
})();

// Unpacks the page's data into tensors, and their groups of repeated layers. data.py has the layout.

const data = JSON.parse(byId("data").textContent);
const groups = data.groups.map(unpackGroup);
const tensors = groups.flatMap((group) => group.members); // in the order that numbers them

for (const [key, valuesByNumber] of Object.entries(data.byTensor)) {
  for (const [number, value] of Object.entries(valuesByNumber)) tensors[number][key] = value;
}
for (const group of groups) group.members.sort(byLayer);

function unpackGroup(entry) {
  const group = { label: entry[0] };
  if (entry.length === 2) {
    group.members = [tensorOf(group, group.label, entry[1], [])];
    return group;
  }
  const [, pieces, packedMembers] = entry;
  group.pieces = pieces;
  group.members = packedMembers.map(([variant, ...digits]) =>
    tensorOf(group, filledIn(pieces, digits), variant, digits),
  );
  return group;
}

function tensorOf(group, name, variant, digits) {
  const [dtype, shape, parameters, bytes] = data.variants[variant];
  return { group, name, digits, dtype, shape, parameters, bytes };
}

function filledIn(pieces, gaps) {
  return pieces.map((piece, index) => piece + (gaps[index] ?? "")).join("");
}

function byLayer(a, b) {
  const gap = a.digits.findIndex((digits, index) => digits !== b.digits[index]);
  return gap < 0 ? 0 : a.digits[gap] - b.digits[gap];
}

// Returns the name that some of a group's members go by, such as `layers.{2,20..29}.weight`.
function labelOf(members) {
  const { group, name, digits } = members[0];
  if (members.length === 1) return name;
  if (members.length === group.members.length) return group.label;
  const gaps = digits.map((_, gap) => new Set(members.map((member) => member.digits[gap])));
  const label = filledIn(group.pieces, gaps.map((own) => rangesText([...own])));
  const isNamed = (member) => member.digits.every((own, gap) => gaps[gap].has(own));
  return group.members.filter(isNamed).length > members.length ? `some of ${label}` : label;
}

function rangesText(allDigits) {
  const MOST_RUNS = 6;
  const numbers = allDigits.map(Number).sort((a, b) => a - b);
  if (numbers.length === 1) return allDigits[0];
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.last === number - 1) runs.at(-1).last = number;
    else runs.push({ first: number, last: number });
  }
  const width = allDigits.find((digits) => digits.startsWith("0"))?.length ?? 1;
  const padded = (number) => String(number).padStart(width, "0");
  const texts = runs.map(({ first, last }) =>
    first === last ? padded(first) : `${padded(first)}..${padded(last)}`,
  );
  if (texts.length > MOST_RUNS) texts.splice(MOST_RUNS - 2, texts.length - MOST_RUNS + 1, "…");
  return `{${texts.join(",")}}`;
}

"use strict";
// Text from a checkpoint only ever becomes a text node or an attribute's value.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const [stats, errors, marks] = [data.stats, data.errors, data.marks].map((table) => new Map(Object.entries(table)));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function tensorOf(name, variant) {
  const [dtype, shape, parameters, bytes] = data.variants[variant];
  return { name, dtype, shape, parameters, bytes };
}

// data.py describes this layout.
const groups = data.groups.map(([pieces, label, members]) => {
  if (!members) return { label: pieces, members: [tensorOf(pieces, label)] };
  const nameOf = (digits) => pieces.map((piece, at) => piece + (digits[at] ?? "")).join("");
  return { label, members: members.map(([variant, ...digits]) => tensorOf(nameOf(digits), variant)) };
});

const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const figure = (value) => (value == null ? "" : String(Number(value.toPrecision(3))));

function scaled(value, base, units) {
  const power = Math.min(units.length - 1, Math.floor(Math.log(value || 1) / Math.log(base)));
  return (value / base ** power).toFixed(power ? 1 : 0) + units[power];
}

const sizeText = {
  parameters: (count) => scaled(count, 1000, ["", "K", "M", "B", "T"]),
  bytes: (count) => scaled(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]),
};

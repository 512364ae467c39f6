"use strict";
// Unpacks the page's data, and has the helpers that the other scripts share.
// Text from a checkpoint only ever becomes a text node or an attribute's value.

const byId = (id) => document.getElementById(id);

// data.py describes this layout. Maps are used since a tensor may be named `__proto__`.
const data = JSON.parse(byId("data").textContent);
const stats = new Map(Object.entries(data.stats));
const errors = new Map(Object.entries(data.errors));
const marks = new Map(Object.entries(data.marks));
const groups = data.groups.map(unpackGroup);

function unpackGroup(entry) {
  if (entry.length === 2) {
    const [name, variant] = entry;
    return { label: name, members: [tensorOf(name, variant)] };
  }
  const [pieces, label, packedMembers] = entry;
  const members = packedMembers.map(([variant, ...digits]) => {
    const name = pieces.map((piece, index) => piece + (digits[index] ?? "")).join("");
    return tensorOf(name, variant);
  });
  return { label, members };
}

function tensorOf(name, variant) {
  const [dtype, shape, parameters, bytes] = data.variants[variant];
  return { name, dtype, shape, parameters, bytes };
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function sum(items, key) {
  return items.reduce((total, item) => total + item[key], 0);
}

function figure(value) {
  if (value == null) return "";
  return String(Number(value.toPrecision(3)));
}

function withUnit(value, base, units) {
  const magnitude = Math.floor(Math.log(value || 1) / Math.log(base));
  const power = Math.min(magnitude, units.length - 1);
  if (power === 0) return value + units[0];
  return (value / base ** power).toFixed(1) + units[power];
}

const sizeText = {
  parameters: (count) => withUnit(count, 1000, ["", "K", "M", "B", "T"]),
  bytes: (count) => withUnit(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]),
};

"use strict";
// Makes elements and formats figures, for the other scripts.
// Text from a checkpoint only ever becomes a text node or an attribute's value.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Returns a name as nodes that may break after a dot or a slash, but not inside a range.
function breakable(name) {
  return name.split(/(?<=[^.]\.(?!\.)|\/)/).flatMap((level) => [level, element("wbr")]);
}

// Brings an element into view, and lets the keyboard go on from there.
function reveal(target, block = "center") {
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block });
}

// Shows a long list a page at a time. What is shown already is never drawn again.
class Pager {
  // `place` puts new elements on the page. `button` asks for more, and is hidden at the end.
  constructor({ items, draw, place, button, pageSize }) {
    Object.assign(this, { items, draw, place, button, pageSize, drawn: [] });
    button.onclick = () => {
      const next = this.drawn.length;
      this.showUpTo(next + pageSize);
      reveal(this.drawn[next], "nearest");
    };
    this.showUpTo(pageSize);
  }

  showUpTo(count) {
    const added = this.items.slice(this.drawn.length, count).map((item) => this.draw(item));
    this.drawn = this.drawn.concat(added);
    this.place(added);
    const [shown, all] = [this.drawn.length, this.items.length];
    this.button.textContent = `Show more (${countText(shown)} of ${countText(all)} are shown)`;
    this.button.hidden = shown === all;
  }
}

function sum(items, key) {
  return items.reduce((total, item) => total + item[key], 0);
}

function countText(count) {
  return count.toLocaleString("en");
}

function tensorsText(count) {
  return count === 1 ? "1 tensor" : `${countText(count)} tensors`;
}

// data.py has rounded each figure, so this only spells it.
function figure(value) {
  if (value == null) return "";
  const magnitude = Math.abs(value);
  const isExtreme = magnitude >= 1e9 || (magnitude > 0 && magnitude < 1e-4);
  return isExtreme ? value.toExponential() : String(value);
}

function withUnit(value, base, units) {
  if (value < base) return value + units[0];
  let power = 1;
  // Any more would be rounded up to the base, as in 1000.0K.
  while (power < units.length - 1 && value / base ** power >= base - 0.05) power++;
  return (value / base ** power).toFixed(1) + units[power];
}

const sizeText = {
  parameters: (count) => withUnit(count, 1000, ["", "K", "M", "B", "T"]),
  bytes: (count) => withUnit(count, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]),
};

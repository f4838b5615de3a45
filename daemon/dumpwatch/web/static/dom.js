"use strict";
// Users' names reach the page as text nodes, or as HTML that the server has escaped. Nothing here builds markup.

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Control characters spelt out, as the server does. */
function plain(text) {
  const named = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };
  return text.replace(/[\x00-\x1f\x7f-\x9f]/g, (c) => named[c] ?? `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

function parsed(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content;
}

/** Make a node like `wanted` by changing only what differs, so that focus, selection and scrolling are kept. */
function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === "open") continue; // the reader's to decide
    const value = wanted.getAttribute(name);
    if (value === null) node.removeAttribute(name);
    else if (value !== node.getAttribute(name)) node.setAttribute(name, value);
  }
  updateChildren(node, wanted);
}

/** Children are paired by id, or else in order among those of one tag. */
function updateChildren(parent, wanted) {
  const keyOf = (node) => (node.id ? `#${node.id}` : node.nodeName);
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const children = [...wanted.childNodes].map((child) => {
    const old = spare.get(keyOf(child))?.shift();
    if (old) update(old, child);
    return old ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  const focused = document.activeElement;
  // Moving an element resets its scrolling, so the white space between elements makes way for them.
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else if (child.parentNode === parent && child.nodeType === Node.ELEMENT_NODE && onlyTextBetween(next, child)) {
      next = child.nextSibling;
    } else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

function onlyTextBetween(from, to) {
  while (from && from.nodeType === Node.TEXT_NODE) from = from.nextSibling;
  return from === to;
}

/** Advice marks commands with backticks, as on the server. */
function prose(text) {
  return text.split("`").map((part, number) => (number % 2 ? element("code", {}, part) : part));
}

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

/** Makes a link that is being clicked download this text. */
function save(link, text) {
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
}

/** Browsers may deny storage, as to a file. */
function stored(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

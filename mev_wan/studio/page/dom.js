// Building the page. Text only ever enters it as text nodes and properties.
export const $ = (selector, root = document) => root.querySelector(selector);

export function element(tag, { style = {}, dataset = {}, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  Object.assign(made.dataset, dataset);
  made.append(...children);
  return made;
}

// Gives `parent` this many children. Those that it has stay, and so keep the focus and any drag.
export function resize(parent, count, make) {
  while (parent.children.length > count) parent.lastChild.remove();
  while (parent.children.length < count) parent.append(make(parent.children.length));
  return [...parent.children];
}

// Leaves a half-typed number, such as "1.", as it is.
export function showValue(field, value) {
  const typing = field.type === "number" && field === document.activeElement;
  if (typing && (field.value === "" || field.valueAsNumber === value)) return;
  if (field.value !== String(value)) field.value = value;
}

// Wraps `draw`, so that it runs only when its arguments have changed.
export function whenChanged(draw) {
  let last;
  return (...values) => {
    if (last !== (last = JSON.stringify(values))) draw(...values);
  };
}

export const fileName = (path) => path.split(/[\\/]/).pop();
export const seconds = (time) => String(Number(time.toFixed(2)));
export const span = (start, end) => `${seconds(start)}–${seconds(end)} s`;
export const percent = (share) => `${100 * share}%`;

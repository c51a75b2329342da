// Builds elements. Strings become text nodes, so a title or an error is never read as HTML.

/** `attributes` may hold listeners, such as `onclick`. Attributes and children that are null are left out. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made[name] = value;
    else if (value != null) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

export const section = (title, ...children) =>
  element("section", { "aria-label": title }, element("h3", {}, title), ...children);

export const button = (label, onclick) => element("button", { type: "button", class: "winnow-button", onclick }, label);

export const hint = (text) => element("p", { class: "winnow-hint" }, text);

export const warning = (text) => element("p", { class: "winnow-warning" }, text);

export const list = (lines) => element("ul", {}, lines.map((line) => element("li", {}, line)));

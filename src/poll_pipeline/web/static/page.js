// Keeps the page fresh, and says so when it can't. Everything but copying works without a script.
// Idiomorph patches the page in place and matches elements by id, so whatever can move or hold state needs one.
"use strict";

const PAUSE_MS = 5000;
const TIMEOUT_MS = 20000;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// The attributes that the reader has set, and the server knows nothing of.
const READERS_OWN = { DETAILS: "open", OPTION: "selected", INPUT: "value" };

const PATCHING = {
  morphStyle: "innerHTML",
  callbacks: {
    // A change to its options would close a menu that is open.
    beforeNodeMorphed: (node, fresh) =>
      !node.isEqualNode(fresh) && !(node.tagName === "SELECT" && node === document.activeElement),
    beforeAttributeUpdated: (name, element) => READERS_OWN[element.tagName] !== name,
  },
};

// Returns a function that finds the same end of a selection again, once the text around it has changed.
function bookmark(node, offset, selected, isStart) {
  const old = node.data;
  return () => {
    if (node.data === old) return [node, Math.min(offset, node.length ?? node.childNodes.length)];
    const words = isStart ? old.slice(offset, offset + selected) : old.slice(Math.max(0, offset - selected), offset);
    const found = words ? node.data.indexOf(words) : -1;
    if (found >= 0) return [node, isStart ? found : found + words.length];
    return [node, offset === old.length ? node.length : Math.min(offset, node.length)];
  };
}

// A browser drops the selection and the focus of whatever is moved or rewritten.
function keepingPlace(change) {
  const focused = document.activeElement;
  const range = getSelection().isCollapsed ? null : getSelection().getRangeAt(0);
  const length = range?.toString().length;
  const bookmarks = range && [
    bookmark(range.startContainer, range.startOffset, length, true),
    bookmark(range.endContainer, range.endOffset, length, false),
  ];
  const before = range?.toString();
  change();
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (focused.matches(".grid a") && focused.isConnected) makeTabStop(focused);
  if (range && range.toString() !== before) {
    const [start, end] = bookmarks.map((find) => find());
    if (start[0].isConnected && end[0].isConnected) getSelection().setBaseAndExtent(...start, ...end);
  }
}

async function refresh() {
  const address = location.href;
  try {
    const answer = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (!fresh.querySelector("main")) throw new Error(answer.statusText);
    if (address !== location.href) return;
    document.title = fresh.title;
    document.getElementById("updated").textContent = fresh.getElementById("updated").textContent;
    keepingPlace(() => Idiomorph.morph(document.querySelector("main"), [...fresh.querySelector("main").childNodes], PATCHING));
    document.getElementById("stale").hidden = true;
  } catch {
    document.getElementById("stale").hidden = false;
  }
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, PAUSE_MS);
}

// The page is patched and not loaded again, so the keyboard stays in the menu.
function applyFilters(form) {
  const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", `${form.getAttribute("action")}${chosen.size ? "?" : ""}${chosen}`);
  refresh();
}

// navigator.clipboard is missing on plain HTTP, except on localhost.
function copyCommand(button) {
  getSelection().selectAllChildren(button.parentElement.querySelector("code"));
  if (document.execCommand("copy")) button.textContent = "Copied";
}

// However many pods the grid has, it is one tab stop, and the arrow keys move in it.
function makeTabStop(pod) {
  for (const other of pod.parentElement.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  pod.tabIndex = 0;
}

function neighbour(pod, key) {
  const pods = [...pod.parentElement.children];
  if (key === "Home" || key === "End") return pods.at(key === "Home" ? 0 : -1);
  const [across, down] = ARROWS[key] ?? [];
  if (!down) return across && pods[pods.indexOf(pod) + across];
  const beyond = pods.filter((other) => Math.sign(other.offsetTop - pod.offsetTop) === down);
  const row = beyond.filter((other) => other.offsetTop === beyond.at(down > 0 ? 0 : -1).offsetTop);
  const distance = (other) => Math.abs(other.offsetLeft - pod.offsetLeft);
  return row.sort((one, other) => distance(one) - distance(other))[0];
}

document.addEventListener("keydown", (event) => {
  const plain = !(event.altKey || event.ctrlKey || event.metaKey);
  const next = plain && event.target.matches(".grid a") && neighbour(event.target, event.key);
  if (!next) return;
  event.preventDefault();
  makeTabStop(next);
  next.focus();
});
document.addEventListener("click", ({ target }) => target.matches(".command button") && copyCommand(target));
document.addEventListener("change", ({ target }) => target.matches("select") && applyFilters(target.form));
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setTimeout(keepFresh, PAUSE_MS);

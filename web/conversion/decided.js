// The workflows whose conversion the user has accepted or declined. It outlasts a reload, and is never in their files.

const KEY = "Winnow.DecidedWorkflows";
const MOST = 200;

function read() {
  try {
    return [...JSON.parse(localStorage.getItem(KEY))];
  } catch {
    return []; // nothing is stored yet, or storage is switched off
  }
}

export const isDecided = (id) => read().includes(id);

export function markDecided(id) {
  try {
    localStorage.setItem(KEY, JSON.stringify([id, ...read().filter((other) => other !== id)].slice(0, MOST)));
  } catch {
    // Storage is full or switched off, which only costs a repeated question.
  }
}

// Winnow's routes. Each returns the server's answer, or throws an Error whose message is fit to show.

import { api } from "./comfyui.js";

/** The server understood the request, and said what is wrong with it. */
export class Refusal extends Error {}

const PATIENCE_SECONDS = 60;

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** The whole of the server's response, which may hang or break off at any point. */
async function exchange(route, options) {
  const silence = new AbortController();
  const timer = setTimeout(() => silence.abort(), PATIENCE_SECONDS * 1000);
  try {
    const response = await api.fetchApi(`/winnow/${route}`, { ...options, signal: silence.signal });
    return [response, await response.text()];
  } catch (error) {
    const hangs = silence.signal.aborted || error.name === "TimeoutError";
    const cause = hangs ? `did not answer within ${PATIENCE_SECONDS} seconds` : "cannot be reached";
    throw new Error(`ComfyUI's server ${cause}. See that it is running, and try again.`);
  } finally {
    clearTimeout(timer);
  }
}

async function request(method, route, body) {
  const headers = { "Content-Type": "application/json" };
  const [response, text] = await exchange(route, { method, headers, body: JSON.stringify(body) });
  const answer = parsed(text);
  if (response.ok && answer) return answer;
  if (answer?.error) throw new Refusal(answer.error);
  throw new Error(`The server answered ${response.status} ${response.statusText}. ComfyUI's log may say why.`);
}

export const migrate = (body) => request("POST", "migrate", body);
export const checkAliases = (aliases) => request("POST", "aliases", { aliases });
export const doctor = () => request("POST", "doctor");
export const latestReport = (workflow) => request("GET", `report?${new URLSearchParams({ workflow })}`);

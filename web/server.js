// Winnow's routes. Each returns the server's answer, or throws an Error whose message is fit to show.

import { api } from "./comfyui.js";

/** The server understood the request, and said what is wrong with it. */
export class Refusal extends Error {}

async function request(method, route, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await api.fetchApi(`/winnow/${route}`, { method, headers, body: JSON.stringify(body) });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  if (answer?.error) throw new Refusal(answer.error);
  throw new Error(`The server answered ${response.status} ${response.statusText}. ComfyUI's log may say why.`);
}

export const migrate = (body) => request("POST", "migrate", body);
export const checkAliases = (aliases) => request("POST", "aliases", { aliases });
export const doctor = () => request("POST", "doctor");
export const latestReport = (workflow) => request("GET", `report?${new URLSearchParams({ workflow })}`);

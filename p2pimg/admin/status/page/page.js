// Polls the daemon and fills in the page. Names come from images and peers, so they only ever become text nodes.

import { SOURCES, drawMap, drawThroughput, size } from "./charts.js";

const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (part, whole) => `${whole ? Math.floor((100 * part) / whole) : 0}%`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

let view = null;
let chosen = "";
let turn = 0;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function duration(seconds) {
  if (seconds < 600) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function meter(part, whole, text, low = false) {
  const fill = make("span", "");
  fill.style.width = percent(Math.min(part, whole), whole);
  return make("span", "", make("span", low ? "bar low" : "bar", fill), text);
}

function fillTable(id, header, rows, otherwise) {
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  const lines = rows.length
    ? [row("th", header), ...rows.map((cells) => row("td", cells))]
    : [row("td", [make("span", "soft", otherwise)])];
  $(id).replaceChildren(...lines);
}

function showTiles(status) {
  const silent = status.unreachable.length;
  const tiles = [
    ["Nodes", number(status.node_count), silent ? make("span", "bad", `${number(silent)} not answering`) : "all answering"],
    ["From registries", size(status.received.upstream), counted(sum(status.registries.map((r) => r.requests)), "request")],
    ["Bytes saved", size(status.bytes_saved), `${percent(status.bytes_saved, status.bytes_wanted)} of ${size(status.bytes_wanted)}`],
    ["Requests saved", number(status.requests_saved), `${percent(status.requests_saved, status.requests)} of ${number(status.requests)}`],
    ["Cache", size(status.cache_bytes), `of ${size(status.cache_limit)}`],
  ].slice(status.cluster ? 0 : 1);
  $("tiles").replaceChildren(
    ...tiles.map(([name, value, note]) =>
      make("div", "card", make("div", "soft", name), make("strong", "", value), make("div", "soft", note)),
    ),
  );
}

function showRollout({ status, map }) {
  const rollout = status.rollouts.find((each) => each.repository === map?.repository);
  $("rollout").hidden = !rollout;
  $("laggards").hidden = !status.cluster;
  $("flow").classList.toggle("wide", !status.cluster);
  const paces = (rollout?.slowest ?? []).map((pace) => [
    pace.name,
    meter(pace.held, pace.size, percent(pace.held, pace.size)),
    duration(pace.seconds),
    `${size(pace.held / Math.max(pace.seconds, 0.01))}/s`,
  ]);
  fillTable("slowest", ["Node", "Held", "Time", "Average"], paces, "No node has pulled in the last half hour.");
  if (!rollout) return;

  const names = status.rollouts.map((each) => each.repository).sort();
  const menu = $("repository");
  if (names.join() !== [...menu.options].map((option) => option.value).join()) {
    menu.replaceChildren(...names.map((name) => new Option(name, name))); // only on a change, or it would close
  }
  menu.value = rollout.repository;
  const done = `${number(rollout.finished_nodes)} of ${counted(rollout.nodes, "node")} done`;
  $("progress").textContent =
    rollout.ended_ago === null
      ? `${percent(rollout.held, rollout.size)} after ${duration(rollout.seconds)}, ${done}`
      : `${done} in ${duration(rollout.seconds)}, ${duration(rollout.ended_ago)} ago`;
  const banded = map.rows.some((row) => row.nodes > 1);
  $("map-legend").firstElementChild.hidden = banded;
  $("map-note").textContent = banded
    ? "Each row is a sample of a band of nodes, from the fastest down to the slowest; the stronger a cell, the more of them hold it."
    : "A row for each node, a block for each blob, a cell for each chunk.";
  drawMap($("map"), map);
}

function showThroughput(history) {
  const rate = (source) => `${source} ${size(sum(history[source].slice(-3)) / 3)}/s`;
  $("rates").replaceChildren(...SOURCES.map((source) => make("span", "", make("i", source), rate(source))));
  drawThroughput($("throughput"), history);
}

function registryRow(registry) {
  const { connections, connections_limit: most, quota_remaining: left, quota_limit: quota } = registry;
  const unbounded = left === null ? make("span", "soft", "not given") : number(left);
  const calm = registry.throttled ? `ok, throttled ${counted(registry.throttled, "time")}` : "ok";
  return [
    registry.name,
    number(registry.requests),
    most ? meter(connections, most, `${connections} of ${most}`) : "",
    number(registry.waiting),
    quota && left !== null ? meter(left, quota, `${number(left)} of ${number(quota)}`, left <= quota / 4) : unbounded,
    registry.paused_for ? make("span", "bad", `paused for ${duration(registry.paused_for)}`) : calm,
  ];
}

function nodeRow(node) {
  return [
    node.name,
    node.address,
    node.zone,
    node.release,
    meter(node.cache_bytes, node.cache_limit, `${size(node.cache_bytes)} of ${size(node.cache_limit)}`),
    size(node.received.upstream),
    size(node.received.swarm + node.received.peer),
    `${size(node.rate)}/s`,
  ];
}

function show() {
  if (!view) return;
  const { status } = view;
  $("scope").textContent = status.cluster ? `the cluster, seen from ${status.node}` : `${status.node} only`;
  $("locked").hidden = status.cluster;
  showTiles(status);
  showRollout(view);
  showThroughput(view.history);
  const budget = ["Registry", "Requests", "Connections", "Waiting", "Quota left", "State"];
  fillTable("registries", budget, status.registries.map(registryRow), "No registry has been asked yet.");
  const silent = status.unreachable
    .slice(0, 100)
    .map((node) => [node.name, node.address, "", "", make("span", "bad", node.reason), "", "", ""]);
  const header = ["Node", "Address", "Zone", "Release", "Cache", "From upstream", "From nodes", "Rate"];
  fillTable("nodes", header, [...silent, ...status.nodes.map(nodeRow)], "");
  $("nodes-note").textContent =
    status.nodes.length < status.node_count ? `the first ${status.nodes.length}; p2pimg status --all lists every one` : "";
}

// The token is in the fragment, which a browser sends to no server and puts into no Referer.
async function load() {
  const token = location.hash.slice(1);
  const signal = AbortSignal.timeout(120_000);
  let response = null;
  if (/^[\w.]+$/.test(token)) {
    const headers = { Authorization: `Bearer ${token}` };
    const body = JSON.stringify({ repository: chosen });
    response = await fetch("admin/v1/GetView", { method: "POST", headers, body, signal });
  }
  $("why").textContent = token ? "This address's token has expired, or is another cluster's." : "These are one node's figures.";
  if (!response || response.status === 401) response = await fetch("page/node.json", { signal });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

async function poll() {
  const mine = ++turn;
  let loaded = null;
  if (!document.hidden) {
    loaded = await load().catch(() => null);
    if (mine !== turn) return;
    $("link").textContent = loaded ? "live" : "the daemon is not answering";
    $("link").className = loaded ? "" : "bad";
  }
  setTimeout(() => mine === turn && poll(), 1000 * (loaded?.interval ?? 2));
  view = loaded ?? view;
  show();
}

$("repository").onchange = ({ target }) => {
  chosen = target.value;
  poll();
};
addEventListener("hashchange", poll);
addEventListener("visibilitychange", poll);
addEventListener("resize", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
poll();

// The page of `hhrrs app`. Users' text reaches the DOM only through `textContent` and `value`.

const ENTITY_TYPES = ["customer", "product"];
const DEBOUNCE_MILLISECONDS = 400;
const CAPTION_LENGTH = 50;
const NON_BREAKING_HYPHEN = "\u2011";
const GRAPH_HEADINGS = {
  customer: "The customer's graph",
  product: "The product's graph",
  mixed: "One graph of both histories",
};
// In pixels from the top of a graph, as in page.css.
const NODE_TOP = 44;
const NODE_CENTER = 68;

const loadedIds = {}; // by entity type, the id whose history the table shows
const editedIdInputs = new Set();
const sourceReviews = new WeakMap(); // by row element; holds the ids, which have no input
let hasSettings = false;
let abortController = new AbortController();
let debounceTimer;

const getElement = (id) => document.getElementById(id);
const getRowList = (entityType) => document.querySelector(`#${entityType}-history ol`);
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

function createElement(tagName, className, text = "") {
  return Object.assign(document.createElement(tagName), { className, textContent: text });
}

function truncateText(text) {
  const characters = [...(text ?? "")];
  return characters.length > CAPTION_LENGTH ? `${characters.slice(0, CAPTION_LENGTH - 1).join("")}…` : text;
}

async function fetchJson(path, signal, body) {
  const init = body === undefined ? { signal } : { signal, method: "POST", body: JSON.stringify(body) };
  let response, content;
  try {
    // Resolved against the origin, since `fetch` rejects a base URL that holds credentials.
    response = await fetch(new URL(path, location.origin + location.pathname), init);
    content = await response.json();
  } catch {
    throw new Error("The server did not answer. Your edits are kept: press Summarise to retry.");
  }
  signal.throwIfAborted();
  if (!response.ok) throw new Error(content.error);
  return content;
}

// Inputs

async function loadSettings(signal) {
  const settings = await fetchJson("page/settings", signal);
  for (const entityType of ENTITY_TYPES) {
    const ids = settings.ids[entityType];
    const input = getElement(`${entityType}-id`);
    getElement(`${entityType}-ids`).replaceChildren(...ids.map((id) => new Option(id, id)));
    if (!input.value && !editedIdInputs.has(input)) input.value = ids[0] ?? "";
  }
  for (let rating = 1; rating <= settings.rating_scale; rating++) {
    getElement("rating").add(new Option(`${rating} ★`, rating));
  }
  getElement("max-history-length").textContent = settings.max_history_length;
  hasSettings = true;
}

async function loadHistory(entityType, signal) {
  const id = getElement(`${entityType}-id`).value;
  if (id === loadedIds[entityType]) return;
  const reviews = await fetchJson("page/history", signal, { entity_type: entityType, entity_id: id });
  const rowList = getRowList(entityType);
  if (entityType in loadedIds) rowList.replaceChildren(); // rows that were added during page load are kept
  rowList.append(...reviews.reverse().map(createRow));
  loadedIds[entityType] = id;
}

function createRow(review) {
  const row = getElement("row-template").content.firstElementChild.cloneNode(true);
  for (const input of row.querySelectorAll("input")) input.value = review[input.name] ?? "";
  row.querySelector(".remove").addEventListener("click", () => {
    row.remove();
    scheduleRefresh();
  });
  sourceReviews.set(row, review);
  return row;
}

function readRow(row) {
  const cells = [...row.querySelectorAll("input")].map((input) => [input.name, input.value]);
  return { ...sourceReviews.get(row), ...Object.fromEntries(cells) };
}

// Oldest first, as the server expects.
const listRows = (entityType) => [...getRowList(entityType).children].reverse();

function readInputs() {
  return {
    review: {
      text: getElement("text").value,
      rating: getElement("rating").value,
      customer_id: getElement("customer-id").value,
      product_id: getElement("product-id").value,
    },
    histories: Object.fromEntries(ENTITY_TYPES.map((entityType) => [entityType, listRows(entityType).map(readRow)])),
  };
}

// Outputs

function setStatus(message, { isStale, isError = false }) {
  getElement("status").textContent = message;
  getElement("status").classList.toggle("error", isError);
  document.body.classList.toggle("stale", isStale);
}

function describeTitle(prediction) {
  const sentences = [];
  if (prediction.needs_review) sentences.push("Needs review: no candidate passed the check, so do not publish it unread.");
  if (prediction.confidence !== null) sentences.push(`Confidence ${formatPercent(prediction.confidence)}.`);
  if (prediction.rating_used) sentences.push("Chosen to agree with the customer's stars.");
  else if (getElement("rating").value) sentences.push("This model does not use the customer's stars.");
  return sentences.join(" ");
}

function renderPrediction({ prediction, summary_without_history }) {
  getElement("title").textContent = prediction.summary;
  getElement("title-note").textContent = describeTitle(prediction);
  getElement("title-without-history").textContent = summary_without_history;
  const alternatives = prediction.alternatives ?? [];
  getElement("alternatives").replaceChildren(...alternatives.map((title) => createElement("li", "", title)));
  getElement("rating-section").hidden = !prediction.rating_scores;
  const cells = (prediction.rating_scores ?? []).map((score, index) => {
    const bar = createElement("div", "bar");
    bar.style.width = formatPercent(score);
    return [createElement("span", "", `${index + 1} ★`), bar, createElement("span", "", formatPercent(score))];
  });
  getElement("rating-scores").replaceChildren(...cells.reverse().flat());
}

function createEdges({ nodes, edges }) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  // One unit per node horizontally, and pixels vertically.
  svg.setAttribute("viewBox", `-0.5 0 ${nodes.length} ${NODE_CENTER}`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [relation, source, target] of edges) {
    const path = svg.appendChild(document.createElementNS(namespace, "path"));
    const controlY = NODE_TOP - Math.min(40 * (target - source), 84);
    const line = `M ${source} ${NODE_CENTER} H ${target}`;
    const arc = `M ${source} ${NODE_TOP} Q ${(source + target) / 2} ${controlY} ${target} ${NODE_TOP}`;
    path.setAttribute("d", relation === "time" ? line : arc);
    path.setAttribute("class", relation);
  }
  return svg;
}

function createNode(review) {
  const circle = createElement("div", "circle", `${review.rating ?? "?"}★`);
  circle.style.setProperty("--attention", formatPercent(review.attention));
  const date = review.time?.slice(0, 10).replaceAll("-", NON_BREAKING_HYPHEN);
  const details = [formatPercent(review.attention), date].filter(Boolean).join(" · ");
  const node = createElement("div", "node");
  node.append(
    circle,
    createElement("div", "hint", details),
    createElement("div", "summary", truncateText(review.summary)),
    createElement("div", "", truncateText(review.text)),
  );
  return node;
}

function createGraph(graph) {
  const section = createElement("section", "graph");
  section.id = `${graph.name}-graph`;
  section.append(createElement("h2", "", GRAPH_HEADINGS[graph.name]));
  if (graph.nodes.length) {
    section.appendChild(createElement("div", "nodes")).append(createEdges(graph), ...graph.nodes.map(createNode));
  } else {
    section.append(createElement("p", "hint", "No earlier reviews."));
  }
  return section;
}

function renderPreview(preview) {
  const hasTitle = preview.prediction.summary !== null;
  getElement("result").hidden = !hasTitle;
  getElement("truncation-note").textContent = preview.truncation_note;
  getElement("graphs").replaceChildren(...preview.graphs.map(createGraph));
  renderPrediction(preview);
  for (const entityType of ENTITY_TYPES) {
    listRows(entityType).forEach((row, index) => {
      const status = preview.row_statuses[entityType][index];
      row.classList.toggle("is-unused", !status.is_used);
      row.classList.toggle("is-node", status.is_node);
      row.querySelector(".warning").textContent = status.note;
    });
  }
  setStatus(hasTitle ? "Up to date." : "Type a review first.", { isStale: false });
}

// Each change aborts the request in progress, so a response that is rendered always matches the inputs.

function invalidateResult() {
  clearTimeout(debounceTimer);
  abortController.abort();
  abortController = new AbortController();
  setStatus("Updating…", { isStale: true });
}

function scheduleRefresh() {
  invalidateResult();
  debounceTimer = setTimeout(refreshResult, DEBOUNCE_MILLISECONDS);
}

async function refreshResult() {
  invalidateResult();
  const { signal } = abortController;
  try {
    if (!hasSettings) await loadSettings(signal);
    await Promise.all(ENTITY_TYPES.map((entityType) => loadHistory(entityType, signal)));
    renderPreview(await fetchJson("page/preview", signal, readInputs()));
  } catch (error) {
    if (!signal.aborted) setStatus(error.message, { isStale: true, isError: true });
  }
}

document.addEventListener("input", scheduleRefresh);
getElement("summarize").addEventListener("click", refreshResult);
for (const entityType of ENTITY_TYPES) {
  const idInput = getElement(`${entityType}-id`);
  idInput.addEventListener("input", () => editedIdInputs.add(idInput));
  document.querySelector(`#${entityType}-history .add`).addEventListener("click", () => {
    const row = createRow({});
    getRowList(entityType).prepend(row);
    row.querySelector("[name=summary]").focus();
    scheduleRefresh();
  });
}
// This also covers a click on Summarise before the script ran.
refreshResult();

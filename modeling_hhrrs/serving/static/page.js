// The page of `hhrrs app`. Users' text reaches the DOM only through `textContent` and `value`.

const ENTITY_TYPES = ["customer", "product"];
const DEBOUNCE_MILLISECONDS = 400;
const SLOW_RESPONSE_MILLISECONDS = 8000;
const STORAGE_KEY = "hhrrs-edits";
const FIELD_IDS = ["text", "customer-id", "product-id", "rating"];
// By HTTP status, in place of the API's messages, which are for programmers.
const ERROR_MESSAGES = {
  413: "The review and the histories are too long together. Shorten them to under a million characters.",
  503: "The server is busy. Your edits are kept: press Summarise to retry.",
};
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
const editedFieldIds = new Set();
// By row element: `review` also holds the ids, which have no input, and `key` identifies a row from the server.
const rowStates = new WeakMap();
let hasSettings = false;
let abortController = new AbortController();
let debounceTimer, slowResponseTimer;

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
  if (!response.ok) throw new Error(ERROR_MESSAGES[response.status] ?? content.error);
  return content;
}

// Inputs

async function loadSettings(signal) {
  const settings = await fetchJson("page/settings", signal);
  for (const entityType of ENTITY_TYPES) {
    const ids = settings.ids[entityType];
    const input = getElement(`${entityType}-id`);
    getElement(`${entityType}-ids`).replaceChildren(...ids.map((id) => new Option(id, id)));
    if (!input.value && !editedFieldIds.has(input.id)) input.value = ids[0] ?? "";
  }
  const ratingInput = getElement("rating");
  const { value } = ratingInput;
  ratingInput.length = 1;
  for (let rating = 1; rating <= settings.rating_scale; rating++) {
    ratingInput.add(new Option(`${rating} ★`, rating, false, `${rating}` === value));
  }
  getElement("max-history-length").textContent = settings.max_history_length;
  hasSettings = true;
}

// Only the rows that the user has not changed are replaced.
async function loadHistory(entityType, signal) {
  const id = getElement(`${entityType}-id`).value;
  if (id === loadedIds[entityType]) return;
  const reviews = await fetchJson("page/history", signal, { entity_type: entityType, entity_id: id });
  const changedRows = listChangedRows(entityType);
  const loadedRows = reviews.reverse().map((review) => {
    const key = JSON.stringify([review.customer_id, review.product_id, review.time, review.text]);
    return changedRows.find((row) => rowStates.get(row).key === key) ?? createRow({ review, key });
  });
  const typedRows = changedRows.filter((row) => !loadedRows.includes(row) && !rowStates.get(row).isRemoved);
  const { activeElement } = document;
  getRowList(entityType).replaceChildren(...typedRows, ...loadedRows);
  activeElement.focus({ preventScroll: true });
  loadedIds[entityType] = id;
}

function createRow(state) {
  const row = getElement("row-template").content.firstElementChild.cloneNode(true);
  for (const input of row.querySelectorAll("input")) {
    input.value = state.review[input.name] ?? "";
    input.addEventListener("input", () => {
      state.review[input.name] = input.value;
      state.isEdited = true;
    });
  }
  row.querySelector("button").addEventListener("click", (event) => {
    if (event.detail > 1) return; // the second click of a double-click would undo the first
    state.isRemoved = !state.isRemoved;
    renderRemoval(row);
    handleEdit();
  });
  rowStates.set(row, state);
  renderRemoval(row);
  return row;
}

// A removed row keeps its position, so that it can be restored.
function renderRemoval(row) {
  const { isRemoved = false } = rowStates.get(row);
  row.className = isRemoved ? "is-removed" : "";
  row.querySelector(".warning").textContent = "";
  for (const input of row.querySelectorAll("input")) input.disabled = isRemoved;
  const label = isRemoved ? "Restore this review" : "Remove this review";
  Object.assign(row.querySelector("button"), { textContent: isRemoved ? "↺" : "×", ariaLabel: label, title: label });
}

function listChangedRows(entityType) {
  return [...getRowList(entityType).children].filter((row) => {
    const { isEdited, isRemoved } = rowStates.get(row);
    return isEdited || isRemoved;
  });
}

// Oldest first, as the server expects.
function listRows(entityType) {
  return [...getRowList(entityType).children].filter((row) => !rowStates.get(row).isRemoved).reverse();
}

const readRow = (row) => rowStates.get(row).review;

// The tab's session storage keeps the edits across a reload or a navigation.

function saveEdits() {
  const fields = Object.fromEntries(FIELD_IDS.map((id) => [id, getElement(id).value]));
  const rows = ENTITY_TYPES.map((entityType) => listChangedRows(entityType).map((row) => rowStates.get(row)));
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ fields, rows }));
  } catch {
    // The storage is full or disabled, and the page works without it.
  }
}

function restoreEdits() {
  let edits;
  try {
    edits = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return;
  }
  if (!edits) return;
  if (edits.fields.rating) getElement("rating").add(new Option("", edits.fields.rating)); // until the scale is known
  for (const id of FIELD_IDS) {
    const input = getElement(id);
    if (input.value === (input.defaultValue ?? "")) input.value = edits.fields[id]; // or it was typed during the load
    editedFieldIds.add(id);
  }
  ENTITY_TYPES.forEach((entityType, index) => getRowList(entityType).append(...edits.rows[index].map(createRow)));
}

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

function describeStars({ prediction, summary_without_rating }) {
  if (!getElement("rating").value) return "";
  if (!prediction.rating_used) return "This model does not use the customer's stars.";
  if (prediction.summary === summary_without_rating) return "The title is the same without the customer's stars.";
  return `Without the customer's stars, it would be “${summary_without_rating}”.`;
}

function describeCheck({ confidence, needs_review }) {
  if (confidence === null) return "Not checked against the review, because the scorer is off.";
  const sentence = `${formatPercent(confidence)} confident that it is true to the review.`;
  return needs_review ? `Needs review, so do not publish it unread: only ${sentence}` : sentence;
}

function renderPrediction(preview) {
  const { prediction } = preview;
  getElement("title-section").hidden = prediction.summary === null;
  getElement("title").textContent = prediction.summary;
  getElement("title-note").textContent = `${describeCheck(prediction)} ${describeStars(preview)}`.trim();
  getElement("title-note").classList.toggle("warning", Boolean(prediction.needs_review));
  getElement("title-without-history").textContent = preview.summary_without_history;
  const alternatives = prediction.alternatives ?? [];
  getElement("alternatives").replaceChildren(...alternatives.map((title) => createElement("li", "", title)));
  getElement("no-alternatives").hidden = alternatives.length > 0;
  getElement("predicted-rating").textContent = `${prediction.rating} of ${prediction.rating_scores?.length} stars`;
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
  const hasResult = preview.prediction.summary !== null || preview.prediction.rating !== null;
  getElement("result").hidden = !hasResult;
  getElement("text-note").textContent = preview.text_note;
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
  setStatus(hasResult ? "Up to date." : "Type a review first.", { isStale: false });
}

// Each change aborts the request in progress, so a response that is rendered always matches the inputs.

function invalidateResult() {
  clearTimeout(debounceTimer);
  clearTimeout(slowResponseTimer);
  abortController.abort();
  abortController = new AbortController();
  setStatus("Updating…", { isStale: true });
}

function handleEdit() {
  saveEdits();
  invalidateResult();
  debounceTimer = setTimeout(refreshResult, DEBOUNCE_MILLISECONDS);
}

async function refreshResult() {
  invalidateResult();
  const { signal } = abortController;
  slowResponseTimer = setTimeout(() => {
    setStatus("The server has not answered yet. Wait, or press Summarise to retry.", { isStale: true, isError: true });
  }, SLOW_RESPONSE_MILLISECONDS);
  try {
    if (!hasSettings) await loadSettings(signal);
    await Promise.all(ENTITY_TYPES.map((entityType) => loadHistory(entityType, signal)));
    renderPreview(await fetchJson("page/preview", signal, readInputs()));
  } catch (error) {
    if (!signal.aborted) setStatus(error.message, { isStale: true, isError: true });
  }
  if (!signal.aborted) clearTimeout(slowResponseTimer);
}

document.addEventListener("input", (event) => {
  editedFieldIds.add(event.target.id);
  handleEdit();
});
getElement("summarize").addEventListener("click", refreshResult);
for (const entityType of ENTITY_TYPES) {
  document.querySelector(`#${entityType}-history .add`).addEventListener("click", () => {
    const row = createRow({ review: {}, isEdited: true });
    getRowList(entityType).prepend(row);
    row.querySelector("[name=summary]").focus();
    handleEdit();
  });
}
restoreEdits();
// This also covers a click on Summarise before the script ran.
refreshResult();

"use strict";

function sortable(table) {
  const headers = [...table.tHead.rows[0].cells];
  const valueOf = (cell) => {
    if (cell.classList.contains("none")) return null;
    return "value" in cell.dataset ? Number(cell.dataset.value) : cell.textContent;
  };
  headers.forEach((header, column) => {
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const rows = [...table.tBodies[0].rows].map((row) => [valueOf(row.cells[column]), row]);
      // Empty cells come last in both directions.
      rows.sort(([a], [b]) => (a === null) - (b === null) || sign * (a < b ? -1 : a > b ? 1 : 0));
      table.tBodies[0].replaceChildren(...rows.map(([, row]) => row));
    });
  });
}

function draw(card, figure) {
  const plot = card.querySelector(".plot");
  if (figure.layout.height) {
    plot.style.height = `${figure.layout.height}px`;
    delete figure.layout.height;
  }
  // On a touch screen a drag must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) figure.layout.dragmode = false;
  card.querySelector("select")?.addEventListener("change", (event) => {
    const visible = plot.data.map((trace) => trace.meta === event.target.value);
    Plotly.update(plot, { visible }, { "xaxis.autorange": true });
  });
  return Plotly.newPlot(plot, figure.data, figure.layout, { responsive: true, displayModeBar: false });
}

document.querySelectorAll(".trials table").forEach(sortable);
const figures = Object.entries(JSON.parse(document.getElementById("figures").textContent));
Promise.all(figures.map(([key, figure]) => draw(document.getElementById(key), figure))).then(() => {
  document.body.dataset.drawn = figures.length;
});

// A chart takes its size from the page, so the chapters are open while it is drawn.
const chapters = document.querySelectorAll("details.chapter");
chapters.forEach(chapter => chapter.open = true);
for (const [id, figure] of Object.entries(JSON.parse(document.getElementById("figures").textContent))) {
  Plotly.newPlot(id, figure.data, figure.layout, {displayModeBar: false, responsive: true, showTips: false});
}
chapters.forEach(chapter => chapter.open = false);

// Links open the chapter that they lead to, and printing opens all.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  const chapter = target?.closest("details");
  if (chapter) chapter.open = true;
  target?.scrollIntoView();
}
addEventListener("click", event => event.target.hash && reveal(event.target.hash));
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);

// A page is narrower on paper, and a hidden chart does not follow the window's size.
function fitCharts(within, width) {
  for (const chart of within.querySelectorAll(".js-plotly-plot")) {
    const share = chart.closest(".spreads") ? 0.5 : 1;
    Plotly.relayout(chart, width ? {width: width * share} : {width: null, autosize: true});
  }
}
for (const chapter of document.querySelectorAll("details.chapter")) {
  chapter.addEventListener("toggle", () => chapter.open && !folded.length && fitCharts(chapter));
}
let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details.chapter:not([open])")];
  folded.forEach(chapter => chapter.open = true);
  fitCharts(document, 680);
});
addEventListener("afterprint", () => {
  fitCharts(document);
  folded.forEach(chapter => chapter.open = false);
  folded = [];
});

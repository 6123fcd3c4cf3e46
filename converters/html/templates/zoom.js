// A click stretches a box of a flame graph to the full width. The style sheet does the rest.
for (const graph of document.querySelectorAll(".flames")) {
  graph.addEventListener("click", ({ target }) => {
    graph.style.setProperty("--from", target.style.getPropertyValue("--x") || 0);
    graph.style.setProperty("--span", target.style.getPropertyValue("--w") || 1);
  });
}

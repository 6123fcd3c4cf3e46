// Zooming into a flame graph, and searching it. The style sheet places the boxes.
const figure = (box, name) => Number(box.style.getPropertyValue(name));

for (const graph of document.querySelectorAll(".flames")) {
  const section = graph.closest("section");
  const [search, matched, chosen] = ["[type=search]", "output", ".chosen"].map((selector) =>
    section.querySelector(selector),
  );
  const boxes = [...graph.querySelectorAll("i")].sort((a, b) => figure(a, "--x") - figure(b, "--x"));

  graph.addEventListener("click", ({ target }) => {
    graph.style.setProperty("--from", figure(target, "--x"));
    graph.style.setProperty("--span", figure(target, "--w") || 1);
    graph.classList.toggle("zoomed", target.tagName === "I");
    // A finger cannot hover over a box for its title.
    chosen.textContent = target.title;
  });

  search.hidden = false;
  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    let share = 0;
    let covered = 0;
    for (const box of boxes) {
      if (box.classList.toggle("found", wanted !== "" && box.textContent.toLowerCase().includes(wanted))) {
        // A match under another counts once.
        const end = Math.max(covered, figure(box, "--x") + figure(box, "--w"));
        share += end - Math.max(covered, figure(box, "--x"));
        covered = end;
      }
    }
    graph.classList.toggle("searched", wanted !== "");
    matched.textContent = wanted && (share ? `${(100 * share).toFixed(1)}% matches` : "No box matches");
  });
}

// A click stretches a box of the flame graph to the full width. The style sheet does the rest.
document.querySelector(".flames").addEventListener("click", ({ target, currentTarget }) => {
  const box = target.style;
  currentTarget.style.setProperty("--from", box.getPropertyValue("--x") || 0);
  currentTarget.style.setProperty("--span", box.getPropertyValue("--w") || 1);
});

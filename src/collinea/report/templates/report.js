const specs = new Map();
for (const element of document.querySelectorAll(".plot")) {
  const spec = JSON.parse(element.nextElementSibling.textContent);
  spec.layout.showlegend = false; // the key stands above the figure, as text
  specs.set(element, spec);
}

// Hovering over a shortened label gives the name in full.
function explainLabels(element) {
  const [names, short] = [JSON.parse(element.dataset.names), element.layout?.yaxis.ticktext ?? []];
  for (const tick of element.querySelectorAll(".xtick text, .ytick text")) {
    const name = names[short.indexOf(tick.dataset.unformatted)];
    tick.parentElement.querySelector("title")?.remove();
    if (!name) continue;
    tick.style.pointerEvents = "all";
    tick.parentElement.appendChild(document.createElementNS(tick.namespaceURI, "title")).textContent = name;
  }
}

const drawAll = () => Promise.all([...specs].map(([element, spec]) => draw(element, spec)));

drawAll()
  .then(() => Promise.all([...specs].map(([element, spec]) => {
    explainLabels(element);
    element.on?.("plotly_afterplot", () => explainLabels(element));
    return photograph(element, spec);
  })))
  .then(() => (document.body.dataset.drawn = "true"));

for (const button of document.querySelectorAll(".switch button")) {
  button.addEventListener("click", () => {
    const element = button.closest(".panel").querySelector(".plot");
    const spec = specs.get(element);
    press(button);
    button.closest("figure").querySelector("output").textContent = button.dataset.caption;
    JSON.parse(button.dataset.visible).forEach((isVisible, i) => (spec.data[i].visible = isVisible));
    draw(element, spec).then(() => photograph(element, spec));
  });
}

darkScreen.addEventListener("change", drawAll);
addEventListener("paper", drawAll);

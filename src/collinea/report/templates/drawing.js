const CONFIG = { displayModeBar: false, responsive: true, scrollZoom: false };
const darkScreen = matchMedia("(prefers-color-scheme: dark)");
const isOnPaper = () => document.documentElement.classList.contains("paper");

// A copy, since plotly writes into what it is given.
function coloured(spec, isDark) {
  const recolour = (_, value) => (isDark && typeof value === "string" && Object.hasOwn(IN_THE_DARK, value) ? IN_THE_DARK[value] : value);
  return JSON.parse(JSON.stringify(spec), recolour);
}

// A 3D scene needs WebGL, and on a narrow screen it needs the camera further back.
function draw(element, spec) {
  const { data, layout } = coloured(spec, darkScreen.matches && !isOnPaper());
  if (layout.scene) {
    if (!element.data && !document.createElement("canvas").getContext("webgl")) {
      element.textContent = "This 3D scene needs WebGL, which is off in this browser.";
      return Promise.resolve();
    }
    if (element.clientWidth < 480) {
      for (const axis of "xyz") layout.scene.camera.eye[axis] *= 1.25;
      layout.height = element.clientWidth + (layout.showlegend === false ? 0 : 90);
    }
    layout.scene.camera = element.layout?.scene.camera ?? layout.scene.camera; // as the reader has turned it
  } else if (isOnPaper()) {
    layout.width = element.clientWidth;
  }
  return Plotly.react(element, data, layout, CONFIG);
}

// Browsers print a 3D scene blank, so paper gets a picture of it.
async function photograph(element, spec) {
  if (!element.layout?.scene) return;
  const picture = element.parentElement.querySelector("img") ?? element.insertAdjacentElement("afterend", new Image());
  element.classList.add("photographed");
  picture.alt = element.ariaLabel;
  picture.src = await Plotly.toImage(coloured(spec, false), { width: 690, height: 440 });
}

function press(button) {
  for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
}

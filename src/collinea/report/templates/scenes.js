const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const state = { world: 2, remedy: "ols", weight: Number(byId("weight").value), draw: 0 };
const steps = (low, high, count) => Array.from({ length: count }, (_, i) => low + ((high - low) * i) / (count - 1));
const dots = (name, x, y, z, marker) => ({ type: "scatter3d", mode: "markers", name, x, y, z, marker, hoverinfo: "x+y+z+name" });

function objectiveScene(world, fit, shade) {
  const [c1, c2] = world.xy[state.draw];
  const [absolute, squared] = (DATA.penalties[state.remedy] ?? [0, 0]).map((share) => share * DATA.weights[state.weight]);
  const height = (a, b) =>
    world.yy[state.draw] - 2 * (a * c1 + b * c2) + (1 + squared) * (a * a + b * b) + 2 * world.correlation * a * b +
    absolute * (Math.abs(a) + Math.abs(b));
  const [first, second] = DATA.truth.map((centre) => steps(centre - world.reach, centre + world.reach, 61));
  const onSurface = (name, a, b, marker) => dots(name, a, b, a.map((value, i) => height(value, b[i])), marker);
  const curve = (name, a, b, line, showlegend = true) => ({ ...onSurface(name, a, b, {}), mode: "lines", line, showlegend, hoverinfo: "name" });
  const thisDraw = (answers) => answers.coef.map((values) => [values[state.draw]]);
  const zero = first.map(() => 0);
  const component = steps(-3, 3, 241)
    .map((length) => world.component.map((multiple) => length * world.reach * multiple))
    .filter(([a, b]) => a >= first[0] && a <= first.at(-1) && b >= second[0] && b <= second.at(-1));
  const zeroLine = { color: DATA.colours.lasso, width: 3 };
  return [
    { ...DATA.surface, x: first, y: second, z: second.map((b) => first.map((a) => height(a, b))) },
    curve("lasso's zero lines", first, zero, zeroLine),
    curve("lasso's zero lines", zero, second, zeroLine, false),
    curve("one component", component.map(([a]) => a), component.map(([, b]) => b), { color: DATA.colours.pcr, width: 3 }),
    onSurface("all draws", ...fit.coef, { size: 2, color: shade, opacity: 0.7 }),
    onSurface("truth", [DATA.truth[0]], [DATA.truth[1]], { size: 5, color: "#b2182b", symbol: "x" }),
    onSurface("this sample, least squares", ...thisDraw(world.fits.ols[0]), { size: 7, color: "#ffffff", line: { color: DATA.colours.ols, width: 3 } }),
    onSurface("this sample, remedy", ...thisDraw(fit), { size: 7, color: shade, symbol: "diamond", line: { color: "#22262b", width: 1 } }),
  ];
}

function planesScene(world, fit, shade) {
  const [b1, b2] = fit.coef;
  const corners = { x: [-2.5, 2.5, 2.5, -2.5], y: [-2.5, -2.5, 2.5, 2.5] };
  const planes = steps(0, 11, 12).map((offset) => {
    const i = (state.draw + offset) % b1.length;
    const z = corners.x.map((x, k) => b1[i] * x + b2[i] * corners.y[k]);
    return { type: "mesh3d", ...corners, z, i: [0, 0], j: [1, 2], k: [2, 3], color: shade, opacity: offset ? 0.05 : 0.2, hoverinfo: "skip" };
  });
  const predictions = (name, y, color) => dots(name, b1.map(() => 1.5), b1.map(() => y), b1.map((b, i) => 1.5 * b + y * b2[i]), { size: 3, color });
  return [
    ...planes,
    dots("this sample's rows", ...world.x, world.y[state.draw], { size: 2.5, color: "#22262b" }),
    predictions("where columns agree", 1.5, "#332288"),
    predictions("where they disagree", -1.5, "#cc6677"),
  ];
}

function update() {
  const world = DATA.worlds[state.world];
  const fits = world.fits[state.remedy];
  const fit = fits[Math.min(state.weight, fits.length - 1)];
  const shade = state.remedy === "ols" ? "#737c88" : DATA.colours[state.remedy]; // light enough to see the truth against
  byId("weight").disabled = fits.length === 1;
  byId("weight-shown").textContent = fits.length === 1 ? "none" : DATA.weights[state.weight];
  byId("draw-shown").textContent = `${state.draw + 1} of ${world.y.length}`;
  byId("formula").textContent = DATA.formulas[state.remedy];
  byId("arbitrary").hidden = !(state.remedy === "pcr" && world.correlation === 0);
  for (const [id, text] of Object.entries(fit.figures)) byId(id).textContent = text;

  const scenes = [[byId("objective"), objectiveScene], [byId("planes"), planesScene]];
  const specs = scenes.map(([element, traces], i) => {
    const layout = DATA.layouts[i];
    // Fixed for each correlation, so that remedies are compared on one scale.
    if (i === 1) layout.scene.zaxis.range = [-1, 1].map((side) => side * (2 + 3 * world.reach));
    return [element, { data: traces(world, fit, shade), layout }];
  });
  delete document.body.dataset.drawn;
  clearTimeout(state.photographing);
  for (const scene of specs) draw(...scene);
  // A picture takes longer than a drawing, so it waits until the controls are still.
  const turn = (state.photographing = setTimeout(async () => {
    for (const scene of specs) await photograph(...scene);
    if (turn === state.photographing) document.body.dataset.drawn = "true";
  }, 600));
}

for (const control of ["world", "remedy"]) {
  for (const button of byId(control).children) {
    button.addEventListener("click", () => {
      state[control] = button.value;
      press(button);
      update();
    });
  }
}
byId("weight").addEventListener("input", (event) => {
  state.weight = Number(event.target.value);
  update();
});
byId("noise").addEventListener("click", () => {
  state.draw = (state.draw + 1) % DATA.worlds[0].y.length;
  update();
});
darkScreen.addEventListener("change", update);
update();

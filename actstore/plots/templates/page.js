// Brings a saved page to life: its maps, and the menus that choose a vector's layer.
for (const root of document.querySelectorAll(".saved-map")) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const [layer, color] = root.querySelectorAll("select");
  let members; // of the map that is shown, by their numbers in `data`
  const map = root.map = new PointMap({
    describe: async (indices) => indices.map((i) => ({ origin: data.origins[members[i]], before: data.texts[members[i]] })),
  });
  const draw = (isNewLayer) => {
    const points = data.maps[layer.selectedIndex], coloring = data.colorings[color.selectedIndex];
    const pin = map.state.pin == null ? null : points.members.indexOf(members[map.state.pin]);
    const picked = (all) => all && points.members.map((member) => all[member]);
    members = points.members;
    map.draw(points, { ...coloring, codes: picked(coloring.codes), values: picked(coloring.values) }, isNewLayer ? { pin } : map.state);
  };
  layer.onchange = () => draw(true);
  color.onchange = () => draw(false);
  root.append(map.element);
  draw(true);
}

for (const root of document.querySelectorAll(".vector")) {
  const layer = root.querySelector("select");
  layer.onchange = () => root.querySelectorAll(".tokens").forEach((list, i) => (list.hidden = i !== layer.selectedIndex));
  layer.onchange();
}

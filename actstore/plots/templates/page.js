// Brings a saved page to life: its maps, and the menus that choose a vector's layer.

// Whether the words are in a passage and, if it has a token, overlap that.
function holds({ before, token, after }, words) {
  const reach = words.length - 1;
  const near = token ? before.slice(Math.max(before.length - reach, 0)) + token + after.slice(0, reach) : after;
  return near.toLowerCase().includes(words.toLowerCase());
}

for (const root of document.querySelectorAll(".saved-map")) {
  const data = JSON.parse(root.querySelector("script").textContent);
  const [layer, color] = root.querySelectorAll("select");
  let members; // of the map that is shown, by their numbers in `data`
  const map = (root.map = new PointMap({
    describe: async (indices) => indices.map((i) => data.passages[members[i]]),
    search: async (words) => [...members.keys()].filter((i) => holds(data.passages[members[i]], words)),
  }));
  const draw = (state) => {
    const points = data.maps[layer.selectedIndex];
    const coloring = data.colorings[color.selectedIndex];
    const pin = state.pin == null ? null : points.members.indexOf(members[state.pin]);
    const picked = (all) => all && points.members.map((member) => all[member]);
    members = points.members;
    map.draw(points, { ...coloring, codes: picked(coloring.codes), values: picked(coloring.values) }, { ...state, pin });
  };
  layer.onchange = () => draw({ ...map.state, view: null, region: null });
  color.onchange = () => draw({ ...map.state, only: null });
  root.append(map.element);
  draw({});
}

for (const root of document.querySelectorAll(".vector")) {
  const layer = root.querySelector("select");
  layer.onchange = () => root.querySelectorAll(".tokens").forEach((list, i) => (list.hidden = i !== layer.selectedIndex));
  layer.onchange();
}

// Turns a mouse, a pen or fingers on an element into what they mean. Places are [left, top], in the element's pixels.
const TAP_PIXELS = 6;

// `on` has hover(place), tap(place), move(from, to, factor), trace(places), lasso(places) and isLasso().
function followGestures(element, on) {
  const pointers = new Map(); // where each pointer that is down now lies
  let path = []; // of a single pointer. It is emptied once there is a second
  let isLasso = false;

  const placeOf = ({ clientX, clientY }) => {
    const { left, top } = element.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  const apart = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
  const grip = () => {
    const [a, b = a] = pointers.values();
    return { middle: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], spread: apart(a, b) || 1 };
  };

  element.onpointerdown = (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, placeOf(event));
    path = pointers.size === 1 ? [placeOf(event)] : [];
    isLasso = pointers.size === 1 && (event.shiftKey || on.isLasso());
    on.trace([]);
  };

  element.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return on.hover(placeOf(event));
    const before = grip();
    pointers.set(event.pointerId, placeOf(event));
    if (path.length) path.push(placeOf(event));
    if (isLasso) return on.trace(path);
    const after = grip();
    on.move(before.middle, after.middle, before.spread / after.spread);
  };

  element.onpointerup = element.onpointercancel = (event) => {
    if (!pointers.delete(event.pointerId)) return;
    on.trace([]);
    if (!path.length || event.type === "pointercancel") return;
    if (path.every((place) => apart(place, path[0]) < TAP_PIXELS)) on.tap(path[0]);
    else if (isLasso && path.length > 2) on.lasso(path);
  };

  const onwheel = (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1); // Ctrl: a touchpad's pinch
    on.move(placeOf(event), placeOf(event), Math.exp(Math.min(Math.max(pixels, -400), 400) / 500));
  };
  element.addEventListener("wheel", onwheel, { passive: false });
}

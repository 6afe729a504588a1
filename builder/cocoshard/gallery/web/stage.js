// The viewer's picture: zooming, moving it, and finding the object under a finger.

const MOST_ZOOM = 12;
const ZOOM_STEP = 1.6;
// In the screen's pixels: how far a tap may slip, how far it may miss, and how long a swipe is.
const [SLIP, REACH, SWIPE] = [8, 14, 60];
const DOUBLE_TAP_MS = 400;

// How far an arrow key moves a zoomed picture, as a share of what is in sight.
const KEY_STEP = 0.2;

// `zoom` is 1 where the picture fits, and `centre` is the point of the picture in the middle.
// A changed picture has two `scenes`, which move together. `scene` is the last.
const stage = { scenes: [], scene: null, view: null, zoom: 1, centre: null, lit: null };

function setStage(picture) {
  const scenes = scenesOf(picture);
  Object.assign(stage, { scenes, scene: scenes.at(-1), zoom: 1, lit: null });
  stage.centre = picture.size.map((side) => side / 2);
  show("stage", scenes.map((scene) => html("div", { class: "pane" }, scene.parts)));
}

function drawStage() {
  const { scenes, scene, lit } = stage;
  const { clientWidth: across, clientHeight: down } = byId("stage");
  if (!scene || !across || !down) return;
  // Two versions lie side by side, unless one above the other makes them much larger.
  const [beside, above] = [fitted(scene.picture, across / 2, down), fitted(scene.picture, across, down / 2)];
  byId("stage").classList.toggle("stacked", above.scale > 1.25 * beside.scale);
  const { clientWidth: width, clientHeight: height } = scene.element.parentElement;
  const scale = fitted(scene.picture, width, height).scale * stage.zoom;
  // The picture is centred while it is smaller than the frame, and then leaves no gap.
  stage.centre = [width, height].map((room, axis) => {
    const side = scene.picture.size[axis];
    const margin = Math.min(room / scale, side) / 2;
    return clamp(stage.centre[axis], margin, side - margin);
  });
  const [left, top] = [width / 2 - stage.centre[0] * scale, height / 2 - stage.centre[1] * scale];
  stage.view = { width, height, scale, left, top };
  for (const own of scenes) {
    const isWanted = own.marks.includes(lit) ? (mark) => mark === lit : standsOut;
    place(own, stage.view);
    dim(own, isWanted);
    own.marks.forEach((mark, n) => own.groups[n].classList.toggle("lit", mark === lit));
    label(own, own.marks.filter(isWanted), stage.view, { size: width < 500 ? 11 : 12 });
  }
  byId("screen").classList.toggle("zoomed", stage.zoom > 1);
}

function pan(across, down) {
  const { width, height, scale } = stage.view;
  stage.centre = [across * width, down * height].map((by, axis) => stage.centre[axis] + (KEY_STEP * by) / scale);
  drawStage();
}

const paneOf = (scene) => scene.element.parentElement.getBoundingClientRect();
const sceneAt = ({ clientX, clientY }) =>
  stage.scenes.findLast((scene) => paneOf(scene).x <= clientX && paneOf(scene).y <= clientY) ?? stage.scenes[0];

// From a place in the window to one in the picture.
function pointAt({ clientX, clientY }, scene = sceneAt({ clientX, clientY })) {
  const { x, y } = paneOf(scene);
  const { left, top, scale } = stage.view;
  return [(clientX - x - left) / scale, (clientY - y - top) / scale];
}

// `fixed` is the point of the picture that stays where it is.
function zoomBy(factor, fixed = stage.centre) {
  const zoom = clamp(stage.zoom * factor, 1, MOST_ZOOM);
  stage.centre = stage.centre.map((at, axis) => fixed[axis] + ((at - fixed[axis]) * stage.zoom) / zoom);
  stage.zoom = zoom;
  drawStage();
}

function middleOf(mark) {
  if (!mark?.box) return mark?.anchor;
  return [0, 1].map((axis) => (mark.box[axis] + mark.box[axis + 2]) / 2);
}

function bringIntoView(mark) {
  if (!mark?.anchor) return;
  const [left, top, right, bottom] = inView(mark, stage.view);
  if (right > 0 && bottom > 0 && left < stage.view.width && top < stage.view.height) return;
  stage.centre = middleOf(mark);
  drawStage();
}

const isInBox = ({ box }, [x, y], margin) =>
  box && x >= box[0] - margin && x <= box[2] + margin && y >= box[1] - margin && y <= box[3] + margin;

function isInMask(shape, [x, y]) {
  if (shape.tagName === "polygon") return shape.isPointInFill(new DOMPoint(x, y));
  const [left, top] = [shape.x.baseVal.value, shape.y.baseVal.value];
  pen.clearRect(0, 0, 1, 1);
  pen.drawImage(shape, Math.floor(x - left), Math.floor(y - top), 1, 1, 0, 0, 1, 1);
  return pen.getImageData(0, 0, 1, 1).data[3] > 0;
}

// The smallest mark under a pointer, by its mask if it shows one; or else one nearby.
function markAt(event) {
  const [{ marks, groups }, point] = [sceneAt(event), pointAt(event)];
  const reach = REACH / stage.view.scale;
  const isOn = (mark, n) => {
    const masks = isHidden("masks") ? [] : all(".masks", groups[n]);
    const isTiny = mark.box && Math.max(mark.box[2] - mark.box[0], mark.box[3] - mark.box[1]) < 2 * reach;
    if (!masks.length || isTiny) return isInBox(mark, point, 0);
    return (!mark.box || isInBox(mark, point, reach)) && masks.some((shape) => isInMask(shape, point));
  };
  return marks.findLast(isOn) ?? marks.findLast((mark) => isInBox(mark, point, reach));
}

// `onTap` and `onHover` get a mark, if there is one. `onSwipe` gets 1 for the next picture, or -1.
function wireStage({ onTap, onHover, onSwipe }) {
  const element = byId("stage");
  const fingers = new Map();
  let first, isTap, isPinch, lastTap;
  const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

  element.onpointerdown = (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    fingers.set(event.pointerId, event);
    [first, isTap, isPinch] = [event, fingers.size === 1, fingers.size > 1];
  };
  element.onpointermove = (event) => {
    const before = fingers.get(event.pointerId);
    if (!before) return onHover(markAt(event));
    fingers.set(event.pointerId, event);
    isTap &&= distance(first, event) < SLIP;
    const other = [...fingers.values()].find((finger) => finger !== event);
    if (other) {
      // Seen from the finger that rests, the other turns the zoom.
      zoomBy(distance(event, other) / Math.max(1, distance(before, other)), pointAt(other));
    } else if (!isTap) {
      const [from, to] = [pointAt(before, stage.scene), pointAt(event, stage.scene)];
      stage.centre = stage.centre.map((at, axis) => at + from[axis] - to[axis]);
      drawStage();
    }
  };
  element.onpointerup = (event) => {
    if (!fingers.delete(event.pointerId)) return;
    const [across, down] = [event.clientX - first.clientX, event.clientY - first.clientY];
    if (isTap && lastTap && event.timeStamp - lastTap.timeStamp < DOUBLE_TAP_MS && distance(lastTap, event) < 2 * REACH) {
      lastTap = null;
      zoomBy(stage.zoom > 1 ? 0 : 3, pointAt(event));
    } else if (isTap) {
      lastTap = event;
      onTap(markAt(event));
    } else if (!isPinch && stage.zoom === 1 && Math.abs(across) > Math.max(SWIPE, 2 * Math.abs(down))) {
      onSwipe(-Math.sign(across));
    }
  };
  element.onpointercancel = (event) => fingers.delete(event.pointerId);
  element.onpointerleave = () => onHover();
  const onWheel = (event) => {
    event.preventDefault();
    // A touchpad's pinch comes as small turns of the wheel, with Ctrl.
    zoomBy(Math.exp(-clamp(event.deltaY * (event.ctrlKey ? 5 : 1), -150, 150) / 400), pointAt(event));
  };
  element.addEventListener("wheel", onWheel, { passive: false });
  byId("zoom-in").onclick = () => {
    stage.centre = middleOf(stage.lit) ?? stage.centre;
    zoomBy(ZOOM_STEP);
  };
  byId("zoom-out").onclick = () => zoomBy(1 / ZOOM_STEP);
  byId("zoom-fit").onclick = () => zoomBy(0);
  new ResizeObserver(drawStage).observe(element);
}

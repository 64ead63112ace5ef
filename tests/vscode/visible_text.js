// An element's text without the characters that are clipped, which the DOM still holds.
(element) => {
  const range = document.createRange();
  const fits = (box, clip) =>
    box.left >= clip.left - 1 && box.right <= clip.right + 1 &&
    box.top >= clip.top - 1 && box.bottom <= clip.bottom + 1;

  let text = "";
  const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  for (let node; (node = nodes.nextNode()); ) {
    if (!node.parentElement.checkVisibility({ visibilityProperty: true })) continue;
    const clips = [new DOMRect(0, 0, innerWidth, innerHeight)];
    for (let parent = node.parentElement; parent; parent = parent.parentElement) {
      const style = getComputedStyle(parent);
      if (style.overflow !== "visible" && style.display !== "inline") {
        clips.push(parent.getBoundingClientRect());
      }
      // Its ancestors do not clip a fixed box, such as a hover.
      if (style.position === "fixed") break;
    }
    for (let i = 0; i < node.length; i++) {
      range.setStart(node, i);
      range.setEnd(node, i + 1);
      const box = range.getBoundingClientRect();
      if (clips.every((clip) => fits(box, clip))) text += node.data[i];
    }
  }
  return text.replaceAll("\u00a0", " ");
}

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const dialog = find("dialog");
let opener = null;

function enlarge(button) {
  opener = button;
  const [left, right] = [...button.querySelectorAll(".frame")].map((frame) => frame.cloneNode(true));
  const [a, b, c, d, x, y] = button.dataset.alignment.split(" ").map(Number);
  const aligned = right.querySelector("img").cloneNode();
  aligned.style.transform = `translate(${50 * x}%, ${50 * y}%) matrix(${a}, ${b}, ${c}, ${d}, 0, 0)`;
  const overlay = Object.assign(document.createElement("span"), { id: "overlay" });
  overlay.append(aligned);
  // The veil over what was not copied lies on top of both images.
  left.querySelector("img").after(overlay);
  find("#left").replaceChildren(...left.children);
  find("#right").replaceChildren(...right.children);
  find("#about").textContent = button.parentElement.querySelector("figcaption").innerText.replaceAll("\n", " · ");
  showTrainingImage(false);
  if (!dialog.open) dialog.showModal();
}

function showTrainingImage(isShown) {
  find("#overlay").hidden = !isShown;
  find("#showing").textContent = isShown ? "The training image, aligned" : "The image that was checked";
}

function step(direction) {
  const buttons = findAll(".card:not([hidden]) .enlarge");
  enlarge(buttons.at((buttons.indexOf(opener) + direction) % buttons.length));
}

function filter() {
  const [kind, group] = ["#kind", "#group"].map((selector) => find(selector)?.value ?? "");
  for (const element of findAll("#copies [data-kind]")) {
    element.hidden = Boolean((kind && element.dataset.kind !== kind) || (group && element.dataset.group !== group));
  }
  find("#matching").textContent = `${findAll("#copies tr[data-kind]:not([hidden])").length} listed`;
}

for (const button of findAll(".enlarge")) button.addEventListener("click", () => enlarge(button));
for (const select of findAll(".filters select")) select.addEventListener("change", filter);
for (const selector of ["#flip", "#left"]) {
  find(selector).addEventListener("click", () => showTrainingImage(find("#overlay").hidden));
}
find("#previous").addEventListener("click", () => step(-1));
find("#next").addEventListener("click", () => step(1));
find("#close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => opener.focus());
dialog.addEventListener("keydown", (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (direction) step(direction);
});

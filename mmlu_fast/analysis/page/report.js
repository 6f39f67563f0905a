// Searches and pages through the mistakes. Without scripts, the page simply lists them all.
const PAGE_SIZE = 10;
const fold = (text) => text.toLowerCase().replaceAll("_", " ");

for (const section of document.querySelectorAll(".mistakes")) {
  const input = section.querySelector("input");
  const status = section.querySelector("[role=status]");
  const more = section.querySelector("button");
  const mistakes = [...section.querySelectorAll("article")].map((element) => ({
    element,
    text: fold([...element.querySelectorAll("[data-search]")].map((part) => part.textContent).join("\n")),
  }));
  let shown = PAGE_SIZE;

  const update = () => {
    const words = fold(input.value).split(/\s+/);
    let found = 0;
    for (const { element, text } of mistakes) {
      const matches = words.every((word) => text.includes(word));
      if (matches) found += 1;
      element.hidden = !matches || found > shown;
    }
    status.textContent = found ? `Showing ${Math.min(shown, found)} of ${found}.` : "Nothing matches.";
    more.hidden = found <= shown;
  };

  input.addEventListener("input", () => {
    shown = PAGE_SIZE;
    update();
  });
  more.addEventListener("click", () => {
    shown += 5 * PAGE_SIZE;
    update();
  });
  input.hidden = false;
  update();
}

// A search result's excerpt is fetched from its page, which a browser forbids for a site that is opened as files.
DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = location.protocol !== "file:";

// An excerpt must not quote a hidden answer.
addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return;
  const textOf = Search.htmlToText;
  Search.htmlToText = (html, anchor) => {
    const page = new DOMParser().parseFromString(html, "text/html");
    page.querySelectorAll("details").forEach((answer) => answer.remove());
    return textOf(page.body.innerHTML, anchor);
  };
});

// The menu is longer than the screen, so move it to the page that is open.
addEventListener("DOMContentLoaded", () => {
  const [menu, entry] = [document.querySelector(".sidebar-scroll"), document.querySelector(".current-page")];
  const bottom = entry?.getBoundingClientRect().bottom;
  if (bottom > innerHeight) menu.scrollTo({ top: bottom - innerHeight / 2, behavior: "instant" });
});

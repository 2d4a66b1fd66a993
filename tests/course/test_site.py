"""The website, built once and read in a real browser: from a host, under a sub-path, and as files."""

import functools
import html
import http.server
import json
import re
import shutil
import sys
import threading
import zipfile
from urllib.parse import unquote, urldefrag

import pytest

from lessons import grading
from nanorl import UserError
from tests.pages import MANUAL, blocks, prose, text_of
from tests.support import ROOT, run

pytest.importorskip("myst_parser", reason="needs the extra `site`")
from website import pages
from website.__main__ import HERE, main, write_pages

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")]
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 360, "height": 740}

READ_PAGE = """async () => {
  document.querySelectorAll("details").forEach((answer) => (answer.open = true));
  document.body.offsetWidth; // lays the page out, which starts to load its fonts
  await document.fonts.ready;
  const all = (selector) => [...document.querySelectorAll(selector)];
  const prose = document.querySelector("article")?.cloneNode(true);
  prose?.querySelectorAll("pre, code, script, style").forEach((code) => code.remove());
  return {
    ids: all("[id]").map((element) => element.id),
    links: all("a[href]").map((link) => link.href),
    prose: prose?.textContent ?? "",
    formulas: all("math").filter((formula) => formula.getBoundingClientRect().width > 0).length,
    has_font: [...document.fonts].some((font) => font.status === "loaded"),
    broken: all("img").filter((picture) => !picture.naturalWidth).map((picture) => picture.src),
  };
}"""
# The theme hides what overflows the page, so also look for content that reaches past the edge.
OVERFLOW = """() => Math.max(
  document.documentElement.scrollWidth,
  ...[...document.querySelectorAll("article")].map((text) => text.getBoundingClientRect().left + text.scrollWidth),
) - innerWidth"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / "my class" / "rl"
    assert main([str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def hosted(site):
    """The site's address on a loopback server."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=site.parent.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/my%20class/rl/"
        server.shutdown()


@pytest.fixture(params=["hosted", "as files"])
def base(request, site, hosted):
    return hosted if request.param == "hosted" else f"{site.as_uri()}/"


@pytest.fixture
def tab(browser, site, hosted):
    """An error in the console, such as that of a missing file, or a request outside the site, fails the test."""
    tab, faults, inside = browser.new_page(viewport=LAPTOP), [], (hosted, site.as_uri(), "data:")
    tab.set_default_timeout(120_000)
    tab.on("console", lambda message: message.type == "log" or faults.append((tab.url, message.text)))
    tab.on("pageerror", lambda error: faults.append((tab.url, error)))
    tab.on("request", lambda request: request.url.startswith(inside) or faults.append((tab.url, request.url)))
    yield tab
    tab.close()
    assert faults == []


def formulas_in(page):
    inline = re.sub(r"`[^`]+`", "", prose(page)).count("$") // 2
    return inline + sum(language == "math" for language, _ in blocks(page))


def test_every_page_is_whole_on_a_laptop_and_a_phone(site, hosted, tab):
    read, faults = {}, []
    for name in sorted(path.relative_to(site).as_posix() for path in site.rglob("*.html")):
        tab.goto(hosted + name)
        read[name] = page = tab.evaluate(READ_PAGE)
        faults += [(name, "no picture", picture) for picture in page["broken"]]
        faults += [(name, "raw", raw) for raw in re.findall(r"\$|\\[a-z]{2,}|\*\*|\]\(|\{[.w]\w+", page["prose"])]
        faults += [(name, "no font for its formulas")] * (page["formulas"] > 0 and not page["has_font"])
        for screen in (LAPTOP, PHONE) if tab.viewport_size == LAPTOP else (PHONE, LAPTOP):
            tab.set_viewport_size(screen)
            faults += [(name, "scrolls sideways", screen["width"])] * (tab.evaluate(OVERFLOW) > 0)

    host = hosted.removesuffix("my%20class/rl/")  # a link to the host's root is dead too
    for name, page in read.items():
        for address, anchor in {urldefrag(link) for link in page["links"] if link.startswith(host)}:
            target = unquote(address.removeprefix(hosted))
            is_state = target == "viewer.html"  # its address holds the step
            if not (site / target).is_file() or (anchor and not is_state and anchor not in read[target]["ids"]):
                faults.append((name, "dead link", target, anchor))
    assert faults == []

    written = [*MANUAL, ROOT / "CHANGELOG.md", *grading.COURSE.rglob("*.md")]
    names = {pages.page_of(page, ROOT).with_suffix(".html").relative_to(ROOT).as_posix(): page for page in written}
    assert {name: read[name]["formulas"] for name in names} == {name: formulas_in(page) for name, page in names.items()}
    assert sum(page["formulas"] for page in read.values()) > 400


def search(tab, base, words):
    tab.goto(base + "lessons/04_baselines/index.html")
    tab.fill(".sidebar-search", words)
    tab.press(".sidebar-search", "Enter")
    tab.wait_for_selector(".search-summary:has-text('earch')")
    return [link.removeprefix(base) for link in tab.eval_on_selector_all(".search a", "all => all.map(a => a.href)")]


def test_search_finds_clip_higher_and_only_the_pages_that_name_it(site, base, tab):
    found = {urldefrag(link).url for link in search(tab, base, "clip-higher")}
    assert "lessons/11_dapo/index.html" in found
    assert all("clip-high" in text_of(site / name).lower() for name in found)  # its stem, which is also a flag
    assert any(link.startswith("docs/training.html") for link in search(tab, base, "--lora-rank"))
    assert [link for link in search(tab, base, "torch") if link.startswith("source/")] == []


def test_a_search_excerpt_gives_no_hidden_answer_away(hosted, tab):
    hidden = "starts at"
    assert hidden in text_of(grading.COURSE / "11_dapo/README.md")
    search(tab, hosted, "nats")
    assert hidden not in tab.text_content(".search li:has(a[href*='11_dapo/index.html']) .context")


def test_next_and_previous_follow_the_table_of_lessons(site):
    order = re.findall(r"^\| \[.*?\]\((\d\d_\w+)/README", text_of(grading.COURSE / "README.md"), re.MULTILINE)
    assert sorted(order) == [lesson.name for lesson in grading.pages()] != order
    for first, second in zip(order, order[1:], strict=False):
        assert f'class="next-page" href="../{second}/index.html"' in text_of(site / "lessons" / first / "index.html")
        assert "Next lesson" not in text_of(site / "lessons" / first / "index.html")
        assert f'class="prev-page" href="../{first}/index.html"' in text_of(site / "lessons" / second / "index.html")


def test_an_answer_is_hidden_until_it_is_opened_and_a_test_is_linked_by_its_line(base, tab):
    tab.goto(base + "lessons/04_baselines/index.html")
    answer = tab.locator("details:has(summary:text-is('Answer'))").last
    assert not answer.locator("math").first.is_visible()
    answer.locator("summary").click()
    assert answer.locator("math").first.is_visible()
    tab.click("a:has-text('test_rloo_is_unbiased')")
    assert "def test_rloo_is_unbiased(" in tab.text_content(".source :target")


def test_the_playground_works_and_follows_the_switch_between_light_and_dark(base, tab):
    def colours():
        return [tab.eval_on_selector(each, "each => getComputedStyle(each).color") for each in ("body", "#objective")]

    tab.goto(base + "lessons/playground.html")
    tab.fill("#ratio", "1.9")
    assert tab.text_content("#objective") == "1.2"
    light = colours()
    tab.locator(".theme-toggle:visible").click()
    tab.reload()
    assert tab.input_value("#ratio") == "1.9"
    assert all(before != after for before, after in zip(light, colours(), strict=True))


def test_the_thinking_run_opens_in_the_viewer(base, tab):
    tab.goto(base + "run.html")
    tab.click("a.button")
    assert "7 * 18 + 20 - 6" in tab.text_content("#groups:has(*)") and not tab.is_visible("#unfinished")
    tab.click("text=Back to the course")
    assert "100%" in tab.text_content("article table")


def test_no_file_holds_a_solution_or_a_path_of_this_machine(site):
    def lines(files):
        return {line.strip() for file in files for line in text_of(file).splitlines()}

    solutions = set(grading.COURSE.glob("solutions/*.py"))
    code = [file for name in ("lessons", "nanorl", "tests", "examples", "docs") for file in (ROOT / name).rglob("*.*")]
    others = {file for file in code if file.suffix in (".py", ".md")} - solutions
    public = "\n".join(lines(others))
    secrets = [line for line in lines(solutions) if len(line) > 50 and line not in public]
    assert len(secrets) > 100

    shown = [html.unescape(re.sub(r"<[^>]+>", "", text_of(page))) for page in site.rglob("*.html")]
    cells = [cell["source"] for book in site.rglob("*.ipynb") for cell in json.loads(text_of(book))["cells"]]
    with zipfile.ZipFile(site / pages.ARCHIVE) as archive:
        packed = [archive.read(name).decode(errors="replace") for name in archive.namelist()]
    everything = "\n".join([*shown, *cells, *packed])
    assert [line for line in secrets if line in everything] == []
    assert str(site.parent.parent) not in everything and f'"{ROOT}' not in everything


def first_cell(notebook, folder, status=0):
    """Runs it in `folder`, with nothing installed, and returns what it says."""
    cell = json.loads(text_of(notebook))["cells"][0]["source"]
    code = f"import subprocess; subprocess.run = lambda *_, **__: None\n{cell}\nprint(COURSE)"
    done = run(sys.executable, "-c", code, cwd=folder, status=status, env={"no_proxy": "127.0.0.1"})
    return done.stdout + done.stderr


def test_each_lesson_offers_its_notebook_which_finds_the_course_beside_it(site, tmp_path):
    for lesson in grading.pages():
        assert f'notebooks/{lesson.name}.ipynb" download' in text_of(site / "lessons" / lesson.name / "index.html")
    notebook = site / "notebooks" / "04_baselines.ipynb"
    assert "There is no course at nanorl-course.zip" in first_cell(notebook, tmp_path, status=1)
    shutil.copy(site / pages.ARCHIVE, tmp_path)
    assert first_cell(notebook, tmp_path).strip() == str(tmp_path / "nanorl-course")
    assert (tmp_path / "nanorl-course" / "lessons" / "04_baselines" / "find.py").is_file()
    assert re.search(r"torch==\S+", text_of(ROOT / "Makefile"))[0] in text_of(HERE / "templates" / "home.md.jinja")


def test_with_the_sites_address_a_notebook_fetches_the_course(hosted, tmp_path, monkeypatch):
    monkeypatch.setattr("website.__main__.write_pages", lambda *_: None)
    assert main([str(tmp_path / "site"), "--url", hosted]) == 0
    assert first_cell(tmp_path / "site/notebooks/04_baselines.ipynb", tmp_path).strip().endswith("nanorl-course")


def test_a_folder_with_files_and_an_address_with_no_scheme_are_refused(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main([str(tmp_path)]) == 2 and "not empty" in capsys.readouterr().err
    assert main([str(tmp_path / "new"), "--url", "example.org/rl"]) == 2 and "https://" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_bad_formula_or_a_link_to_a_file_that_a_handout_lacks_fails_the_build(tmp_path, capsys):
    page = tmp_path / "index.md"
    page.write_text("# Title\n\n$\\nonsense$\n\n[Ours](solutions/build.py), and `calls[0](index.md)`\n")
    page.write_text(pages.with_site_links(page, tmp_path, set()))
    assert "`calls[0](index.md)`" in text_of(page)
    with pytest.raises(UserError, match="No site was written"):
        write_pages(tmp_path, tmp_path / "out")
    said = capsys.readouterr().err
    assert "cannot render this formula" in said and "solutions/build.py" in said

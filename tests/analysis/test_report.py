import base64
import hashlib
import shutil
import subprocess
from dataclasses import replace

import pytest

from mmlu_fast.analysis.published import published_table
from tests.analysis.synthetic import HOSTILE, hostile, outcomes, question, result_of, varied, without

html = pytest.importorskip("lxml.html")


def page_of(result, folder, **options):
    return html.parse(result.report(folder / "report.html", **options)).getroot()


def test_the_page_is_self_contained_and_users_text_stays_text(tmp_path):
    page = page_of(hostile(), tmp_path)
    (script,) = page.xpath("//script")
    digest = base64.b64encode(hashlib.sha256(script.text.encode()).digest()).decode()
    assert f"script-src 'sha256-{digest}'" in page.xpath("//meta[@http-equiv]/@content")[0]
    assert [link[:19] for *_, link, _ in page.iterlinks()] == ["data:image/svg+xml;"] * 3
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for place in ("h1", "p[@class='question']", "p[@class='warning']", "li/span", "td"):
        assert shown in page.xpath(f"//{place}/text()")


def test_the_most_confident_mistakes_come_first(tmp_path):
    questions = [
        question(i, text=f"{p}", probs=(p, 1 - p), answer=int(p < 1)) for i, p in enumerate([0.6, 0.9, 1, 0.8])
    ]
    page = page_of(result_of(questions), tmp_path, mistakes=2)
    assert page.xpath("//p[@class='question']/text()") == ["0.9", "0.8"]
    assert page.xpath("//article[1]//li/@class") == ["picked", "right"]
    assert "2 of the 3 wrong answers" in page.text_content()
    assert "25.0%" in page.find_class("tile")[0].text_content()
    assert "published" not in page.text_content()


def test_a_report_without_probabilities_or_question_text(tmp_path):
    page = page_of(without(varied(whole=True), "probs", "logprobs"), tmp_path, mistakes=0)
    assert len(page.xpath("//img")) == 1
    assert "Made-up question" not in page.text_content() and "Chinchilla" in page.text_content()


def test_published_rows_stand_beside_the_whole_test_grouped_as_the_paper_does():
    questions = outcomes("11", "anatomy") + outcomes("00", "astronomy")
    result = result_of(questions, categories={"anatomy": "stem", "astronomy": "stem"}, whole=True)
    table = published_table(result)
    own = dict(zip(table.header, table.rows[table.marked], strict=True))
    assert (own[""], own["All"], own["STEM"], own["Other"]) == ("tiny", "50.0", "0.0", "100.0")
    assert [row[0] for row in table.rows[2:5]] == ["Gopher 280B", "tiny", "UnifiedQA 11B"]
    assert published_table(replace(result, data=replace(result.data, is_whole_test=False))) is None


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_search_works_in_a_browser(tmp_path):
    questions = [question(i, subject="big_birds", answer=1, text=f"Emu {i % 5}x?") for i in range(30)]
    report = result_of(questions).report(tmp_path / "report.html")
    # The page's policy allows no script but its own, so the typing is done from a page around it.
    (tmp_path / "user.html").write_text(
        f"""<iframe src="{report.name}"></iframe><script>
        onload = () => {{
          const page = frames[0].document, input = page.querySelector("input"), seen = [];
          const articles = [...page.querySelectorAll("article")];
          const look = () => seen.push(articles.filter(article => article.offsetHeight).length);
          look();
          page.querySelector("button").click();
          look();
          for (input.value of ["3X big birds", "ostrich", ""]) {{
            input.dispatchEvent(new Event("input"));
            look();
          }}
          document.title = seen.join(" ");
        }};</script>"""
    )
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "user.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>10 30 6 0 10</title>" in shown

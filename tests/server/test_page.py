"""The page at `/`. The browser's test needs Chromium and the package playwright."""

import re
import shutil

import pytest

from orlop.server.settings import Access
from server.scripted import hosted, wait_until

LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<b>bold</b> & <img src=x>"


def test_the_page_is_one_document_that_may_load_nothing(site):
    answer = site.send("/")
    assert answer.headers["content-security-policy"].startswith("default-src 'none'")
    assert not re.search(r"https?://|innerHTML|\bsrc=", answer.text())


def test_the_page_in_a_browser(loaded):
    driver = pytest.importorskip("playwright.sync_api", reason="needs the package playwright")
    program = shutil.which("chromium") or pytest.skip("needs chromium")
    access = Access(keys=("key",), prefix="/llm")
    with hosted(loaded, access=access) as site, driver.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=LOOPBACK_ONLY).new_page()
        faults, fetched = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        driver.expect.set_options(timeout=60_000)
        page.goto(f"{site.url}/llm")
        page.fill("#key", "key")
        page.press("#key", "Enter")
        driver.expect(page.locator("#slots tr")).to_have_count(1)
        driver.expect(page.locator("#memory")).to_contain_text("KV")

        site.engine.says(f"<think>Hm</think>{MARKUP}")
        page.fill("#text", "Hello")
        page.press("#text", "Enter")
        driver.expect(page.locator("#log .note")).to_contain_text("reused")
        assert page.text_content(".content") == MARKUP
        assert page.text_content("details div") == "Hm"
        assert page.locator("#log b, #log img").count() == 0

        site.engine.says(None)
        driver.expect(page.locator("#send")).to_have_text("Send")
        page.fill("#text", "More")
        page.click("#send")
        wait_until(lambda: len(site.engine.requests) == 2)
        assert MARKUP in site.engine.prompt
        page.click("#send")
        wait_until(lambda: site.engine.requests[1] in site.engine.cancelled)
    assert not faults
    assert all(url.startswith(f"{site.url}/llm") for url in fetched)

import pytest
from playwright.sync_api import sync_playwright

from tests.support.outside import need_program


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need_program("chromium"))


@pytest.fixture
def page(browser):
    """Its test fails on a console error, and on a request for anything but the page or to its own viewer."""
    page, problems, requests = browser.new_page(), [], set()
    page.set_default_timeout(60_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: requests.add(request.url))
    yield page
    own = page.url.rpartition("/")[0] if page.url.startswith("http") else "no viewer"
    page.close()
    assert [problem for problem in problems if "status of 400" not in problem] == []
    assert [url for url in requests if not (url.startswith(own) or url.endswith(".html"))] == []

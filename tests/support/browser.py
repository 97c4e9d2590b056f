"""Reading the report page."""

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def rows(page):
    return page.locator("#grid tbody th")


def section(page, name):
    return page.get_by_role("region", name=name, exact=True)

"""Chromium, driven by Playwright, for the viewer's tests."""

import shutil
from contextlib import contextmanager

# Playwright already turns off Chromium's background networking, updates and sync.
FLAGS = ["--disable-gpu", "--disable-quic"]


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()

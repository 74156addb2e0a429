"""A real, headless Chromium."""

import contextlib
import shutil

from playwright.async_api import async_playwright


@contextlib.asynccontextmanager
async def launch_chromium(*flags):
    """Launch the system's Chromium if there is one, else the one from `playwright install`."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"),
            args=["--disable-gpu", "--disable-quic", "--autoplay-policy=no-user-gesture-required", *flags],
        )
        try:
            yield browser
        finally:
            await browser.close()

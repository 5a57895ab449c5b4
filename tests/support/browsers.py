"""Launch headless browsers through locally installed drivers, without downloads."""

import os
import shutil
from pathlib import Path
from typing import Any

_PROGRAMS = {
    "chromium": (("chromium", "chromium-browser", "google-chrome"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}


def launch_browser(name: str, downloads: Path) -> Any:
    """Return a Selenium driver, or None if the browser or its driver is not on the PATH."""
    from selenium import webdriver

    programs, driver = _PROGRAMS[name]
    program = next(filter(None, map(shutil.which, programs)), None)
    driver_path = shutil.which(driver)
    if not program or not driver_path:
        return None
    if name == "firefox":
        firefox = webdriver.FirefoxOptions()
        firefox.binary_location = program
        for argument in ("--headless", "--width=1280", "--height=900"):
            firefox.add_argument(argument)
        firefox.set_preference("browser.download.folderList", 2)
        firefox.set_preference("browser.download.dir", str(downloads))
        firefox.set_preference("browser.download.alwaysOpenPanel", False)
        return webdriver.Firefox(firefox, webdriver.FirefoxService(driver_path))
    chromium = webdriver.ChromeOptions()
    chromium.binary_location = program
    # Chromium's sandbox refuses to start as root, which is the default user in containers.
    root_flags = ["--no-sandbox"] * (os.name == "posix" and os.getuid() == 0)
    flags = "--disable-gpu", "--disable-dev-shm-usage", "--disable-background-networking"
    for argument in ("--headless", "--window-size=1280,900", *flags, *root_flags):
        chromium.add_argument(argument)
    preferences = {
        "download.default_directory": str(downloads),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    chromium.add_experimental_option("prefs", preferences)
    return webdriver.Chrome(chromium, webdriver.ChromeService(driver_path))

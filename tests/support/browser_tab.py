"""Drive the review page in Chromium and Firefox, with Selenium."""

import base64
import io
import time
from contextlib import ExitStack
from threading import Thread

import numpy as np
import pytest
from block_scenes import create_catalog
from browsers import launch_browser
from PIL import Image
from werkzeug.serving import make_server

from hvx.review.app import create_app

pytest.importorskip("selenium")
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

LEFT_BUTTON, RIGHT_BUTTON = 0, 2


def wait_until(predicate, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the predicate is false after {timeout_seconds} s"
        time.sleep(0.03)
    return value


class BrowserTab:
    def __init__(self, driver, download_directory):
        self.driver, self.download_directory = driver, download_directory

    def evaluate_js(self, expression):
        prelude = "const $ = (id) => document.getElementById(id), stage = $('stage')"
        return self.driver.execute_script(f"{prelude}; return {expression}")

    def load_page(self, url=None):
        """Open `url`, or reload the current page if it is None."""
        self.driver.get(url) if url else self.driver.refresh()
        self.wait_for_js("document.querySelector('#stage[data-frame]')")
        self.video_size = tuple(map(int, self.evaluate_js("stage.dataset.size").split(",")))
        for event_type in ("error", "unhandledrejection"):
            handler = "(e) => document.body.dataset.failure = e.message ?? e.reason"
            self.evaluate_js(f"addEventListener('{event_type}', {handler})")

    def wait_for_js(self, condition):
        try:
            wait_until(lambda: self.evaluate_js(f"Boolean({condition})"))
        except AssertionError:
            pytest.fail(f"timeout on {condition}; notices: {self.get_texts('#notice, #progress')}")

    def wait_until_idle(self):
        """Wait until the page has no pending request and the server has no background job."""
        self.wait_for_js("document.body.dataset.busy === 'false'")

    def wait_for_frame(self, frame):
        self.wait_for_js(f"stage.dataset.frame == {frame}")

    def get_texts(self, selector):
        elements = f"[...document.querySelectorAll(`{selector}`)]"
        return self.evaluate_js(f"{elements}.map((e) => e.textContent)")

    def find_element(self, selector):
        return wait_until(lambda: self.driver.find_elements("css selector", selector))[0]

    def click_element(self, selector):
        self.find_element(selector).click()

    def double_click_element(self, selector):
        ActionChains(self.driver, 0).double_click(self.find_element(selector)).perform()

    def select_person(self, person_id):
        self.click_element(f'[data-id="{person_id}"] .select')

    def get_person_ids(self):
        self.wait_until_idle()
        return list(map(int, self.get_texts("#rows b")))

    def press_keys(self, *keys):
        """Press the last of `keys`, with the others as modifiers."""
        *modifiers, key = (getattr(Keys, key.upper()) if len(key) > 1 else key for key in keys)
        actions = ActionChains(self.driver, 0)
        for modifier in modifiers:
            actions.key_down(modifier)
        actions.send_keys(key)
        for modifier in modifiers:
            actions.key_up(modifier)
        actions.perform()

    def seek_frame(self, frame):
        self.evaluate_js("$('frame').focus(), $('frame').select()")
        ActionChains(self.driver, 0).send_keys(str(frame), Keys.ENTER).perform()
        self.evaluate_js("$('frame').blur()")
        self.wait_for_frame(frame)

    def drag_pointer(self, *pixels, button=LEFT_BUTTON):
        """Press `button` on the first of the video's `pixels`, and release it on the last."""
        box = self.evaluate_js("stage.getBoundingClientRect().toJSON()")
        scale, actions = box["width"] / self.video_size[0], ActionChains(self.driver, 0).w3c_actions
        for index, (x, y) in enumerate(pixels):
            position = box["x"] + (x + 0.5) * scale, box["y"] + (y + 0.5) * scale
            actions.pointer_action.move_to_location(*map(round, position))
            if index == 0:
                actions.pointer_action.pointer_down(button)
        actions.pointer_action.pointer_up(button)
        actions.perform()

    def zoom_stage(self, notch_count):
        center = ScrollOrigin.from_element(self.find_element("#stage"))
        for _ in range(notch_count):
            ActionChains(self.driver, 0).scroll_from_origin(center, 0, -120).perform()

    def read_stage_image(self, data_url=None):
        data_url = data_url or self.evaluate_js("stage.toDataURL()")
        image = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGB")
        return np.asarray(image.resize(self.video_size, Image.Resampling.NEAREST)).astype(int)

    def read_overlay_mask(self):
        """Return the pixels that change when the masks are toggled."""
        images = []
        for _ in range(2):
            images.append(self.read_stage_image())
            self.press_keys("m")
        return abs(images[0] - images[1]).max(2) > 15

    def save_corrections(self):
        """Press Ctrl-S, and return the path of the file that the displayed command names."""
        old_command = self.get_texts("#command")
        self.press_keys("control", "s")
        wait_until(lambda: self.get_texts("#command") != old_command)
        name = self.get_texts("#command")[0].partition("$HOME/Downloads/")[2].partition('"')[0]
        path = self.download_directory / name
        wait_until(lambda: path.exists() and path.read_text().endswith("]\n"))
        return path


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    download_directory = tmp_path_factory.mktemp("downloads")
    if not (driver := launch_browser(request.param, download_directory)):
        pytest.skip(f"{request.param} or its driver is not installed")
    with driver:
        yield BrowserTab(driver, download_directory)


@pytest.fixture
def tab(browser):
    yield browser
    failure = browser.evaluate_js("document.body?.dataset.failure")
    browser.press_keys("escape")
    browser.driver.get("about:blank")
    assert not failure


@pytest.fixture
def start_server(worker):
    """A function that serves the results in `root` on a free loopback port, and returns the URL."""
    with ExitStack() as servers:

        def start_server(root):
            app, base_path = create_app(create_catalog(root, worker))
            server = make_server("127.0.0.1", 0, app, threaded=True)
            Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            servers.callback(server.shutdown)
            return f"http://127.0.0.1:{server.port}{base_path}"

        yield start_server

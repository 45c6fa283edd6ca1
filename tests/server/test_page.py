"""The chat page, in headless Chromium."""

import json
import os
import shutil

import pytest

from tests.support.scripted import ANSWER, THOUGHT
from tests.support.servers import serving
from tests.support.waiting import wait_for

_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
_FLAGS += " disable-sync disable-dev-shm-usage"


class Page:
    def __init__(self, driver, server):
        self.driver = driver
        driver.get_log("browser")
        driver.get(server.url)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return [each.get_property("textContent") for each in self.all(selector)]

    def set(self, **fields):
        if not self.one("#settings").is_displayed():
            self.one("#toggle").click()
        for name, value in fields.items():
            self.one(f"[name={name}]").clear()
            self.one(f"[name={name}]").send_keys(f"{value}\t")

    def say(self, text, wait=True):
        self.one("#message").send_keys(f"{text}\n")
        if wait:
            wait_for(self.one("#send").is_displayed)


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    programs = [shutil.which(name) or pytest.skip(f"{name} was not found") for name in ("chromium", "chromedriver")]
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    for flag in [*_FLAGS.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # It refuses to start otherwise.
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def test_a_conversation_follows_its_settings_and_is_coloured(browser, server, model):
    page, messages = Page(browser, server), [{"role": "system", "content": "Be"}]
    page.set(system="Be", temperature=0, max_tokens=12)
    for question in ("Hello", "More"):
        page.say(question)
        messages.append({"role": "user", "content": question})
        expected = model.chat(messages, temperature=0, max_tokens=12, logprobs=0)
        messages.append(expected.message)
    assert page.texts(".user, .answer") == [message["content"] for message in messages[1:]]
    assert page.texts(".figures")[-1].startswith("12 tokens, ")
    assert page.texts(".figures")[-1].endswith(" tokens/s, cut off at the limit")
    tokens = page.all(".assistant:last-child .token")
    by_chance = sorted(tokens, key=lambda token: float(token.get_property("title").partition("%")[0]))
    strengths = [float(each.value_of_css_property("background-color")[:-1].split()[-1]) for each in by_chance]
    assert strengths[0] == max(strengths) > strengths[-1]
    page.one("#clear").click()
    assert not page.all("#log *")

    logged = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {each["params"]["request"]["url"] for each in logged if each["method"] == "Network.requestWillBeSent"}
    assert f"{server.url}/v1/chat/completions" in urls
    assert all(url.startswith(server.url) for url in urls if url.startswith("http"))
    assert not browser.get_log("browser")


def test_markup_stays_text_and_a_key_is_asked_for(browser, folder):
    flags = ["--api-key", "secret", "--alias", "<b>model</b>", "--template-arg", "enable_thinking=true"]
    with serving(folder / "scripted.gguf", *flags) as server:
        page = Page(browser, server)
        page.say("<script>alert(1)</script>")
        assert "API key" in page.one("#problem").text
        assert page.one("#message").get_property("value") == "<script>alert(1)</script>"
        page.set(key="secret")
        wait_for(lambda: page.texts("option") == ["<b>model</b>"])
        page.say("")
        assert page.texts(".user, .reasoning, .answer") == ["<script>alert(1)</script>", THOUGHT, ANSWER]
        assert not page.all("body img, body script, body b")
        assert not page.one("#problem").is_displayed()


def test_stop_ends_the_work_and_keeps_the_text(browser, folder):
    with serving(folder / "long.gguf", "--ignore-eos") as server:
        page = Page(browser, server)
        page.say("Hello", wait=False)
        wait_for(lambda: page.all(".token:nth-child(3)"))
        assert server.metrics()["requests_running"] == 1
        page.one("#stop").click()
        wait_for(lambda: server.metrics()["requests_running"] == 0)
        wait_for(page.one("#send").is_displayed)
        assert page.texts(".figures")[0].endswith("tokens/s, stopped")

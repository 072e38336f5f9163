"""The dashboard in a real Chromium: every state, by keyboard, on a phone, and at 1,000 nodes.

    pip install playwright
    python -m scripts.check.dashboard FOLDER

It needs `chromium` on PATH, and leaves its screenshots in FOLDER. A real gateway and volunteers
run a tiny model on loopback. One cheats, one cannot load the model, one is killed, and two more
nodes are held up by their own limits. Only the 1,000 nodes are made-up rows.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

import httpx
import transformers
import trio
from playwright.sync_api import Browser, Page, expect, sync_playwright

from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.observe.dashboard import serving_dashboard
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.invites import read_invite
from tests import processes
from tests.commands import cli
from tests.model.models import Training, byte_tokenizer, tiny
from tests.observe.reports import running
from tests.processes import COMMAND, LOOPBACK, NodeProcess, eventually

DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 375, "height": 740}
OFFLINE = "--disable-quic", "--disable-background-networking", "--disable-component-update"
MARKUP = "<img src=x onerror=alert(1)>\u202e" + "W" * 30
NEARLY_SPENT = state.Usage(4 * 10**7, 54 * 10**6, time.strftime("%Y-%m", time.gmtime()), 96 * 10**6)
STEADY, KILLED = "lab-workstation-east-1", "lab-workstation-east-2"
OUT_OF_MEMORY = """
import runpy, transformers
def fail(*_, **__): raise MemoryError("the model does not fit")
transformers.PreTrainedModel.post_init = fail
runpy.run_module("pulse_p2p", run_name="__main__")
"""
VOLUNTEERS = {
    STEADY: COMMAND,
    KILLED: COMMAND,
    "mallory": [sys.executable, "-m", "pulse_p2p.tools.demo.cheat"],
    "old-laptop": [sys.executable, "-c", OUT_OF_MEMORY],
}
TIME_SEARCH_AND_SORT = """() => {
  const search = document.querySelector('#fleet input'), times = [];
  const headers = document.querySelectorAll('#fleet th button');
  const timed = (act) => {
    const start = performance.now();
    act();
    document.body.getBoundingClientRect();  // so that layout is counted
    times.push(performance.now() - start);
  };
  for (const text of ['n', 'no', 'node-1', 'node-12', 'cap', ''])
    timed(() => { search.value = text; search.dispatchEvent(new Event('input')); });
  headers.forEach((header) => timed(() => header.click()));
  return times;
}"""


class Viewer:
    """One tab. Any error in it, a breach of the page's policy included, fails the check."""

    def __init__(self, browser: Browser, folder: Path) -> None:
        self.page, self.errors, self._folder = browser.new_page(viewport=DESKTOP), [], folder
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))

    @contextmanager
    def at(self, home: Path) -> Iterator[Page]:
        with serving_dashboard(home, "127.0.0.1", 0) as url:
            self.page.goto(url)
            yield self.page
            self.page.goto("about:blank")

    def sees(self, selector: str, *texts: str) -> None:
        for text in texts:
            expect(self.page.locator(selector)).to_contain_text(text)

    def shoot(self, name: str, size: dict = DESKTOP, scheme: str = "light", **options) -> None:
        self.page.set_viewport_size(size)
        self.page.emulate_media(color_scheme=scheme)
        self.page.screenshot(path=self._folder / f"{name}.png", full_page=True, **options)
        assert self.page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        assert not self.errors, self.errors
        print(f"ok: {name}", flush=True)


class Swarm:
    """A run of a tiny model, with a gateway on the publisher's home."""

    def __init__(self, training: Training, stack: ExitStack) -> None:
        self.training, self.root, self.home, self._stack = (
            training,
            training.root,
            training.home,
            stack,
        )
        self.version = training.publish(step=0).version
        flags = "--port", 0, "--check", 0.5, "--device", "cpu"
        gateway = stack.enter_context(closing(NodeProcess(self.home, *flags, command="gateway")))
        self.invite = gateway.invite
        self.volunteers = {name: self._volunteer(name) for name in VOLUNTEERS}
        client = httpx.Client(base_url=gateway.url, timeout=120, trust_env=False)
        self._client = stack.enter_context(client)
        for name in (STEADY, KILLED, "mallory"):
            self.volunteers[name].wait_for("serving", 300)

    def _volunteer(self, name: str) -> NodeProcess:
        flags = "--join", self.invite, "--name", name, "--work", "--port", 0, "--max-batch", 2
        with mock.patch.object(processes, "COMMAND", VOLUNTEERS[name]):
            process = NodeProcess(self.root / name, *flags, command="serve")
        return self._stack.enter_context(closing(process))

    def node(self, name: str, **limits: object) -> BackgroundNode:
        settings = Settings(listen=(LOOPBACK,), name=name, **limits)
        node = BackgroundNode(self.root / name, settings, read_invite(self.invite))
        return self._stack.enter_context(closing(node))

    def train(self, steps: int) -> None:
        body = {"prompt": "Once", "max_tokens": 24, "n": 2, "ignore_eos": True}
        for _ in range(steps):
            self.version = self.training.publish(step=10 * (self.version + 1), share=0.05).version
            with ThreadPoolExecutor(4) as pool:
                for reply in pool.map(
                    lambda _: self._client.post("/completions", json=body), "1234"
                ):
                    reply.raise_for_status()
            time.sleep(1)


def row(name: str, table: str = "#fleet") -> str:
    return f"{table} tr:has-text('{name}')"


def troubled_fleet(viewer: Viewer, swarm: Swarm) -> None:
    with closing(swarm.node("dsl")):
        eventually(lambda: Home(swarm.root / "dsl").newest_held())
    swarm.node("dsl", max_down_bytes_per_s=12_500, every=1)
    swarm.node("metered", monthly_bytes=10**8, remember=[state.USAGE(NEARLY_SPENT)])
    with viewer.at(swarm.home) as page:
        swarm.train(8)
        viewer.sees(row(KILLED), "up to date", cli("--version").split()[-1])
        swarm.volunteers[KILLED].kill()
        killed_at = time.monotonic()
        viewer.sees(row(KILLED), "disconnected")
        print(f"a killed volunteer showed as disconnected in {time.monotonic() - killed_at:.1f} s")
        swarm.train(4)
        cli("rollback", 2, "--home", swarm.home)
        swarm.version += 1
        swarm.train(5)

        viewer.sees(row(STEADY), "up to date")
        viewer.sees(row(KILLED), "disconnected", "ago")
        expect(page.locator(f"{row(KILLED)} td[data-title=Behind]")).to_have_text("10")
        viewer.sees(row("old-laptop"), "failing", "cannot load")
        viewer.sees(row("dsl"), "behind", "--max-down")
        viewer.sees(row("metered"), "--monthly-data")
        for table in ("#fleet", "#volunteers"):
            viewer.sees(row("mallory", table), "dropped")
        viewer.sees("#notices", "1 of 6 nodes keeping up", "1 disconnected")
        viewer.sees("#tiles", "3 of 6 lack it")
        viewer.sees("#spread", "lacking it: 3", "not reached")
        viewer.sees("#size", "Version 13 is a rollback to version 2")
        viewer.sees("#checks", "Reachable")
        print(listed := cli("peers", "--home", swarm.home))
        assert all(word in listed for word in ("disconnected", "dropped", "failing", "--max-down"))
        viewer.shoot("owner")
        top = page.locator("#volunteers").bounding_box()["y"]
        viewer.shoot("for-the-docs", clip=DESKTOP | {"x": 0, "y": 0, "height": top - 2})
        viewer.shoot("owner-phone-dark", PHONE, "dark")
        is_cut = "cells => cells.some((cell) => cell.scrollWidth > cell.clientWidth)"
        assert not page.locator("td.name bdi").evaluate_all(is_cut)
        page.locator("#size .plot").focus()
        page.keyboard.press("ArrowLeft")
        viewer.sees("#size", f"Version {swarm.version - 1}, step {10 * (swarm.version - 1)}")


def own_pages(viewer: Viewer, swarm: Swarm) -> None:
    for name, size, texts in [
        (STEADY, DESKTOP, ("Up to date", "You have given", "tokens", "% sparse")),
        ("mallory", PHONE, ("Dropped by the gateway",)),
        ("old-laptop", PHONE, ("Not serving", "cannot serve version")),
        ("dsl", DESKTOP, ("Its cap holds this node",)),
        ("metered", PHONE, ("Not keeping up", "raise --monthly-data", "of 100 MB")),
    ]:
        with viewer.at(swarm.root / name) as page:
            viewer.sees("main", *texts)
            if name != STEADY:
                expect(page.locator(".notice.ok")).to_have_count(0)
            viewer.shoot(name, size)


def the_end(viewer: Viewer, swarm: Swarm) -> None:
    cli("end", "--home", swarm.home)
    with viewer.at(swarm.root / "dsl") as page:
        viewer.sees("#notices", "The run has ended. Fetching version", "to go")
        expect(page.locator("main")).not_to_contain_text("forget")
        viewer.shoot("ended-arriving", PHONE)
    with viewer.at(home := swarm.root / STEADY) as page:
        viewer.sees("#notices", "The run is over", "pulse-p2p forget")
        cli("forget", "--home", home, "--yes")
        viewer.sees("#offline", "holds no run")
        expect(page.locator("main")).to_be_hidden()
        other = Home.create(swarm.root / "other", [])
        Home.join(home, other.invite([]))
        viewer.sees("#who", other.run.hex()[:12])
        viewer.sees("#size", "No patch yet")
        expect(page.locator("#notices")).not_to_contain_text("forget")
        viewer.errors[:] = [error for error in viewer.errors if "503" not in error]
        viewer.shoot("another-run")


def thousand_nodes(viewer: Viewer, home: Path, head: int) -> None:
    rng, now = random.Random(0), time.time()
    fleet = [
        status.FleetEntry(f"12D3KooW{rng.randbytes(22).hex()}", f"node-{n}", head, head, now)
        for n in range(1000)
    ]
    for entry in fleet[::50]:
        entry.held, entry.reason = rng.randrange(head), "rate_cap"
    fleet[1].name = fleet[1].reason = fleet[1].software = MARKUP
    volunteers = [
        status.VolunteerEntry(e.peer_id, "away", n, 99 * n, n // 9) for n, e in enumerate(fleet)
    ]
    with running(home, is_publisher=True, neighbours=[]), viewer.at(home) as page:
        status.STALE_S = 600  # the stand-in for a node reports only once
        trio.run(status.save, home / status.FLEET, fleet)
        trio.run(status.save, home / status.VOLUNTEERS, volunteers)
        viewer.sees("#fleet", "1 to 15 of 1,000")
        page.locator("#fleet input").fill("onerror")
        viewer.sees("#fleet tbody", "<img src=x onerror=alert(1)>\\u202e")
        assert not page.locator("main img").count()
        viewer.shoot("markup-phone", PHONE)
        page.locator("#fleet input").clear()
        expect(page.locator("#fleet th:has-text('Invite')")).to_be_hidden()
        viewer.shoot("thousand")
        viewer.shoot("thousand-phone", PHONE)

        page.locator("#changed .plot").focus()
        page.keyboard.press("Tab")
        page.keyboard.type("NODE-99")
        viewer.sees("#fleet", "1 to 11 of 11")
        for key in ("Tab", "Tab", "Tab", "Enter", "Enter"):  # the menu, the table, its first column
            page.keyboard.press(key)
        viewer.sees("#fleet tbody tr:first-child", "node-999")
        expect(page.locator("#fleet th").first).to_have_attribute("aria-sort", "descending")
        page.locator("#fleet input").clear()
        page.locator("#fleet").get_by_role("button", name="Next").press("Enter")
        viewer.sees("#fleet", "16 to 30 of 1,000")
        page.locator("#fleet select").select_option(label="up to date: 979")
        viewer.sees("#fleet", "1 to 15 of 979")
        page.locator("#fleet select").select_option(index=0)

        times_ms = page.evaluate(TIME_SEARCH_AND_SORT)
        print(
            f"search or sort: median {statistics.median(times_ms):.0f} ms, most {max(times_ms):.0f}"
        )


def stopped(viewer: Viewer, home: Path) -> None:
    """Through the command, which is then stopped under the open page."""
    command = [*COMMAND, "dashboard", "--home", str(home), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            viewer.page.goto(json.loads(process.stdout.readline())["url"])
            viewer.sees("main", "Stopped", "pulse-p2p node --home", "You have given")
            viewer.shoot("stopped")
        finally:
            process.terminate()
    assert process.returncode == 0
    viewer.sees("#offline", "does not answer", "What follows is from")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        viewer = Viewer(browser, arguments.folder)
        model = tiny(hidden_size=128, intermediate_size=384, num_hidden_layers=4)
        training = Training(Path(root), model, byte_tokenizer())
        with viewer.at(training.home):
            viewer.sees("#notices .note", "The run is new", "pulse-p2p publish")
            viewer.shoot("new")
        with ExitStack() as stack:
            swarm = Swarm(training, stack)
            for scene in (troubled_fleet, own_pages, the_end):
                scene(viewer, swarm)
        thousand_nodes(viewer, swarm.home, swarm.version)
        stopped(viewer, swarm.root / "dsl")


if __name__ == "__main__":
    main()

"""The dashboard in a real Chromium: every state, by keyboard, on a phone, and at 1,000 nodes.

    pip install playwright
    python -m scripts.check.dashboard FOLDER

It needs `chromium` on PATH, and leaves its screenshots in FOLDER. A real swarm runs on loopback,
with three volunteers that are held up by their own limits. The workers count upwards in place of
running a model, and the check fails the one that skips numbers. The 1,000 nodes are made-up rows.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import msgspec
from playwright.sync_api import Browser, Page, expect, sync_playwright

from pulse_p2p.api.backend import Start
from pulse_p2p.node import status
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.observe.dashboard import serving_dashboard
from pulse_p2p.owner import guests
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.rollouts.gateway.service import Gateway
from pulse_p2p.rollouts.gateway.settings import GatewaySettings
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests.commands import cli
from tests.observe.reports import running
from tests.processes import COMMAND, LOOPBACK, eventually
from tests.rollouts.swarms import Counter
from tests.runs import Run

DESKTOP, PHONE = {"width": 1200, "height": 900}, {"width": 375, "height": 740}
OFFLINE = "--disable-quic", "--disable-background-networking", "--disable-component-update"
MARKUP = "<img src=x onerror=alert(1)>\u202e" + "W" * 30
NEARLY_SPENT = state.Usage(
    40_000_000, 54_000_000, time.strftime("%Y-%m", time.gmtime()), 94_000_000
)
HELD_UP = {
    "dsl": ({"max_down_bytes_per_s": 12_500}, "--max-down"),
    "laptop": ({"remember": [state.MAX_DISK(10**6)]}, "--max-disk"),
    "metered": (
        {"monthly_bytes": 10**8, "remember": [state.USAGE(NEARLY_SPENT)]},
        "--monthly-data",
    ),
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

    def shoot(self, name: str, size: dict = DESKTOP, scheme: str = "light") -> None:
        self.page.set_viewport_size(size)
        self.page.emulate_media(color_scheme=scheme)
        self.page.screenshot(path=self._folder / f"{name}.png", full_page=True)
        assert self.page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        assert not self.errors, self.errors
        print(f"ok: {name}", flush=True)


def counts_up(worker, job, events, manifests, is_seeded) -> Verdict:
    ids = [t.id for e in events if not isinstance(e, Start) for piece in e for t in piece.tokens]
    is_true = ids == list(range(ids[0], ids[0] + len(ids)))
    return Verdict(fault=None if is_true else "its tokens are not the model's", has_record=True)


def skipping(event):
    if isinstance(event, Start):
        return event
    doubled = [[msgspec.structs.replace(t, id=2 * t.id) for t in p.tokens] for p in event]
    return [msgspec.structs.replace(p, tokens=t) for p, t in zip(event, doubled, strict=True)]


def real_swarm(viewer: Viewer, run: Run, versions: int) -> None:
    with ExitStack() as stack:

        def start(path: Path, invite=None, **settings) -> None:
            settings = Settings(listen=(LOOPBACK,), name=path.name, **settings)
            stack.enter_context(closing(BackgroundNode(path, settings, invite)))

        gateway = Gateway(GatewaySettings(port=0, check=0.3), counts_up)
        start(run.path, role=gateway)
        page = stack.enter_context(viewer.at(run.path))
        viewer.sees("#notices", "The run is empty", "pulse-p2p publish")
        viewer.shoot("empty")

        home, first = Home(run.path), run.publish(step=0)
        invite = home.invite(home.index.get(state.ADDRESSES))
        backends = {name: Counter(first) for name in ("attic", "garage", "mallory")}
        backends["mallory"].edit = skipping
        for name, backend in backends.items():
            own = guests.invite(home, "friend-3") if name == "mallory" else invite
            start(run.root / name, own, role=Volunteer(lambda b=backend: b, 8))
        for name, (limit, _) in HELD_UP.items():
            start(run.root / name, invite, **limit)
        eventually(lambda: sum(peer.held == 0 for peer in status.known_peers(run.path)) >= 3)
        with httpx.Client(base_url=gateway.url, timeout=90, trust_env=False) as client:
            for step in range(1, versions + 1):
                manifest = run.publish(step=10 * step)
                for backend in backends.values():
                    backend.manifest = manifest
                for _ in range(4):
                    body = {"prompt": [1], "max_tokens": 24}
                    client.post("/completions", json=body).raise_for_status()
                time.sleep(1)

        for name, (_, flag) in HELD_UP.items():
            viewer.sees(f"#fleet tr:has-text('{name}')", flag)
        print(listed := cli("peers", "--home", run.path))
        assert all(flag in listed for _, flag in HELD_UP.values())
        viewer.sees("#volunteers tr:has-text('mallory')", "dropped", "not the model's")
        for table in ("#fleet", "#volunteers"):
            viewer.sees(f"{table} tr:has-text('mallory')", "friend-3")
        viewer.sees("#tiles", f"Version {versions}", "3 of 6")
        viewer.sees("#spread", "nodes timed")
        viewer.sees("#changed", f"Version {versions}", "% sparse")
        viewer.shoot("owner")
        viewer.shoot("owner-phone-dark", PHONE, "dark")
        page.locator("#size .plot").focus()
        page.keyboard.press("ArrowLeft")
        viewer.sees("#size", f"Version {versions - 1}, step {10 * (versions - 1)}")

        with viewer.at(run.root / "attic"):
            viewer.sees("main", "Up to date", "You have given", "tokens", "% sparse")
            viewer.shoot("volunteer-dark", DESKTOP, "dark")
        with viewer.at(run.root / "metered"):
            viewer.sees("main", "Not keeping up", "raise --monthly-data", "of 100 MB")
            viewer.shoot("volunteer-paused-phone", PHONE)


def thousand_nodes(viewer: Viewer, run: Run) -> None:
    rng, head, now = random.Random(0), max(run.folders), time.time()
    fleet = [
        status.FleetEntry(f"12D3KooW{rng.randbytes(22).hex()}", f"node-{n}", head, head, now)
        for n in range(1000)
    ]
    for entry in fleet[::50]:
        entry.held, entry.reason = rng.randrange(head), "rate_cap"
    fleet[1].name = fleet[1].reason = MARKUP
    workers = [
        status.VolunteerEntry(e.peer_id, "away", n, 99 * n, n // 9) for n, e in enumerate(fleet)
    ]
    with running(run.path, is_publisher=True, neighbours=[]), viewer.at(run.path) as page:
        status.STALE_S = 600  # the stand-in for a node reports only once
        status.write(run.path / status.FLEET, fleet)
        status.write(run.path / status.VOLUNTEERS, workers)
        viewer.sees("#fleet", "1 to 15 of 1,000", "<img src=x onerror=alert(1)>\\u202e")
        assert not page.locator("main img").count()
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
        page.locator("#fleet select").select_option(index=1)
        viewer.sees("#fleet", "1 to 1 of 1")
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
    parser.add_argument("--versions", type=int, default=24)
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with tempfile.TemporaryDirectory() as root, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        viewer, run = Viewer(browser, arguments.folder), Run(Path(root), weights=3_000_000)
        real_swarm(viewer, run, arguments.versions)
        thousand_nodes(viewer, run)
        stopped(viewer, run.root / "attic")


if __name__ == "__main__":
    main()

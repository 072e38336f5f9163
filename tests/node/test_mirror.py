import errno
import gzip
import os
import shutil
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pulse_p2p.common.disk import Handle
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.store.home import Home
from pulse_p2p.store.mirror import HEAD, MAX_BUNDLE_BYTES, MirrorHead, MirrorWriter
from tests.checkpoints import contents, flip_bit
from tests.node.swarms import publish, until
from tests.observe.reports import LARGEST_PARCEL
from tests.protocols.signers import RUN, Publisher
from tests.runs import Run


class Handler(SimpleHTTPRequestHandler):
    """The standard library's static server. Each of `faults` answers one request for an item.

    `answer(handler, path)` may answer any request, and returns whether it did.
    """

    def do_GET(self):
        if self.server.faults and "items" in self.path:
            self.server.faults.pop()(self)
        elif not self.server.answer(self, self.path[1:].partition("?")[0]):
            super().do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, faults=(), answer=lambda *_: False):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.faults, server.url = list(faults), f"http://127.0.0.1:{server.server_port}/"
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reply(status, body=b"", **headers):
    def send(handler):
        handler.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)
        return True

    return send


def raw(data):
    return lambda handler: handler.wfile.write(data)


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=3_000_000)
    run.publish(3)
    run.mirror = tmp_path / "mirror"
    run.writer = MirrorWriter(Home(run.path), run.mirror)
    run.writer.update()
    run.invite = Home(run.path).invite([])
    return run


async def test_a_node_follows_a_mirror_with_no_peers_at_all(run, start):
    with serving(run.mirror) as server:
        node = await start("node", run.invite, mirrors=(server.url,))
        await node.holds(2)
        await publish(run, 2, base_every=3)
        run.writer.update()
        await node.holds(4)
    run.assert_exact(node.path, 0)
    run.assert_exact(node.path)


async def test_a_healthy_swarm_leaves_the_mirror_nearly_idle(run, start):
    publisher = await start("publisher")
    with serving(run.mirror) as server:
        node = await start("node", publisher.invite, mirrors=(server.url,))
        await node.holds(2)
    assert node.node.reporter.live().mirror_bytes < 0.1 * node.taken_bytes


async def test_errors_cut_bodies_and_odd_replies_are_retried(run, start, monkeypatch):
    monkeypatch.setattr("pulse_p2p.protocols.policy.mirrors._MAX_REST_S", 0.01)
    monkeypatch.setattr("pulse_p2p.protocols.policy.mirrors._MAX_RETRY_AFTER_S", 0.01)
    faults = [
        reply(404),
        reply(429, Retry_After=1),
        reply(503),
        reply(302, Location="/elsewhere"),
        reply(200, b"PULSEBUN\x01", Content_Length=5000),
        reply(200, b"<html>a captive portal</html>"),
        reply(200, b"PULSEBUN\x01\x90"),
        reply(200, bytes(6 << 20)),
        *(reply(302, Location=to) for to in ("mailto:x", "http://[", "//:99999999", "\xff", "")),
        *(reply(429, Retry_After=s) for s in ("-1", "nan", "9" * 5000, "\xb2", "Fri, 99 Foo 0")),
        *(reply(status) for status in (100, 101, 204, 206, 304, 401, 999)),
        *(reply(200, b"x", Content_Encoding=name) for name in ("gzip", "br", "\xff" * 999)),
        reply(200, gzip.compress(bytes(10 * MAX_BUNDLE_BYTES)), Content_Encoding="gzip"),
        reply(200, b"x", Content_Length=-1),
        reply(200, b"x", Content_Length="9" * 5000),
        reply(200, b"x", Age="1e999", Content_Type="a/b; charset=\xff"),
        reply(200, b"x", Set_Cookie=f"\xff=; Max-Age={'9' * 400}; Domain=[; Port=x"),
        reply(200, b"zz\r\n", Transfer_Encoding="chunked"),
        reply(200, b"x", Padding="x" * 200_000),
        raw(b""),
        raw(b"SSH-2.0-OpenSSH\r\n\r\n"),
        raw(b"HTTP/1.1 200 \x1b[2J\xff\r\nno colon\r\n\r\n"),
    ]
    with serving(run.mirror, faults) as server:
        node = await start("node", run.invite, mirrors=(server.url,))
        await node.holds(2)
    assert not server.faults
    run.assert_exact(node.path)


async def test_a_head_with_the_largest_values_does_not_end_a_node(tmp_path, start):
    publisher, counts = Publisher(), ["version", "step", "model_bytes", "base_bytes", "chain_bytes"]
    most = {"time_ms": 10**14 - 1, "patch": LARGEST_PARCEL, **dict.fromkeys(counts, 2**62)}
    head = publisher.sign_after(*publisher.extend(1), **most)
    (tmp_path / "head").write_bytes(HEAD.dump(MirrorHead([publisher.epoch.raw, head.raw])))
    with serving(tmp_path) as server:
        node = await start("node", Invite(RUN, 0, (), None), mirrors=(server.url,))
        await until(lambda: "HTTP 404" in str(node.summary().node))
        assert node.summary().newest == 2**62


async def test_objects_that_are_stored_gzipped_are_read(run, start):
    def gzipped(handler, path):
        if (file := run.mirror / path).exists():
            return reply(200, gzip.compress(file.read_bytes(), 1), Content_Encoding="gzip")(handler)
        return None

    with serving(run.mirror, answer=gzipped) as server:
        await (await start("node", run.invite, mirrors=(server.url,))).holds(2)


async def test_a_mirror_that_allows_two_requests_a_second_still_delivers(tmp_path, start):
    run, allowed_at = Run(tmp_path, weights=2000), [0.0]

    def limited(handler, _):
        if time.monotonic() < allowed_at[0]:
            return reply(429)(handler)
        allowed_at[0] = time.monotonic() + 0.5
        return None

    await publish(run, 2)
    MirrorWriter(Home(run.path), tmp_path / "mirror").update()
    with serving(tmp_path / "mirror", answer=limited) as server:
        await (await start("node", Home(run.path).invite([]), mirrors=(server.url,))).holds(1)


async def test_versions_pass_a_frozen_head_which_shows_until_it_thaws(run, start, monkeypatch):
    monkeypatch.setattr("pulse_p2p.protocols.policy.mirrors._POLL_S", 0.1)
    monkeypatch.setattr("pulse_p2p.protocols.policy.mirrors._MAX_AGE_S", 0.1)
    cache = {"head": (run.mirror / "head").read_bytes()}

    def cached(handler, path):
        return path in cache and reply(200, cache[path])(handler)

    with serving(run.mirror, answer=cached) as server:
        node = await start("node", run.invite, mirrors=(server.url,))
        await node.holds(2)
        await publish(run, 2)
        run.writer.update()
        await node.holds(4)
        await node.says("a cache keeps an old `head`")
        assert [trouble.kind for trouble in node.summary().troubles] == ["frozen_mirror"]
        cache.clear()
        await node.says("Up to date at version 4, as far as the mirror knows")


async def test_a_damaged_file_is_never_stored_and_is_named(run, start):
    patch = Home(run.path).ledger.head.patch_items[0].hex()
    flip_bit(bundle := run.mirror / "items" / patch / "0", 100)
    with serving(run.mirror) as server:
        node = await start("node", run.invite, mirrors=(server.url,))
        await node.says(f"the mirror fails: {server.url}items/{patch}/0")
        assert 2 not in node.held
        flip_bit(bundle, 100)
        await node.holds(2)


async def test_a_head_that_is_stale_or_copied_too_early_does_no_harm(run, start, tmp_path):
    copy, stale = shutil.copytree(run.mirror, tmp_path / "copy"), (run.mirror / "head").read_bytes()
    await publish(run, 2)
    run.writer.update()
    shutil.copy(run.mirror / "head", copy)
    with serving(copy) as server:
        node = await start("node", run.invite, mirrors=(server.url,))
        await until(lambda: node.summary().newest == 4)
        shutil.copytree(run.mirror, copy, dirs_exist_ok=True)
        (copy / "head").write_bytes(stale)
        await node.holds(4)
    run.assert_exact(node.path)


def test_a_mirror_only_adds_files_until_versions_are_pruned(run):
    before = contents(run.mirror)
    run.publish()
    run.writer.update()
    assert {path for path, data in before.items() if contents(run.mirror)[path] != data} == {"head"}
    run.publish(3, base_every=1)
    run.writer.update()
    assert len(list((run.mirror / "records").iterdir())) == 2
    assert len(list((run.mirror / "next").iterdir())) == 2
    assert {p.name for p in (run.mirror / "items").iterdir()} == {
        i.hex() for i in Home(run.path).complete
    }


@pytest.mark.parametrize("at_the_start", [True, False])
def test_watching_pauses_on_a_full_disk_and_resumes(tmp_path, monkeypatch, at_the_start):
    run, said, failures = Run(tmp_path, weights=2000), [], []

    def write(handle, *arguments, real=Handle.write):
        if failures:
            raise failures.pop()
        real(handle, *arguments)

    monkeypatch.setattr(Handle, "write", write)
    monkeypatch.setattr("pulse_p2p.store.mirror._RETRY_S", 0)
    versions = MirrorWriter(Home(run.path), tmp_path / "mirror").watch(said.append)
    assert at_the_start or next(versions) is None
    head = run.publish(2)
    failures += [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))] * 3
    assert next(versions) == head
    assert said == ["paused: No space left on device", "resumed"]
    MirrorWriter(Home(run.path), tmp_path / "fresh").update()
    assert contents(tmp_path / "mirror") == contents(tmp_path / "fresh")


def test_a_folder_that_is_not_this_runs_mirror_is_left_alone(run, tmp_path):
    with pytest.raises(BadInput, match="neither empty nor a mirror"):
        MirrorWriter(Home(run.path), run.folders[0])
    with pytest.raises(BadInput, match="another run"):
        MirrorWriter(Home(Run(tmp_path, name="other").path), run.mirror)


def test_a_private_run_needs_a_private_destination(tmp_path):
    home = Home(Run(tmp_path, private=True).path)
    with pytest.raises(BadInput, match="--private-destination"):
        MirrorWriter(home, tmp_path / "mirror")
    assert not (tmp_path / "mirror").exists()
    assert MirrorWriter(home, tmp_path / "mirror", private_destination=True).update() is None

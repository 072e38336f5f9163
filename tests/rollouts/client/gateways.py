"""A stand-in for a gateway, which tests can make fail as gateways and proxies do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count


def refusal(status, message="no", code=None):
    body = json.dumps({"error": {"message": message, "type": "error", "code": code}})
    return answer(status, body)


def answer(status, body, length=None):
    return f"HTTP/1.0 {status} X\r\ncontent-length: {length or len(body)}\r\n\r\n{body}".encode()


class FakeGateway:
    """Each choice is the prompt's last token and the choice's number. `faults` are sent first."""

    def __init__(self):
        self.requests, self.rewards, self.faults, self.suspect = [], [], [], []
        self.version, self.port, self.weights_id = 0, 0, lambda: "00"
        self.takes = self.precision = "full"  # as the gateway says, and as its replies do
        self.hold = lambda request: None  # runs before a reply is made
        self.tokens, self.context = lambda prompt, choice: [prompt[-1], choice], 100
        self._numbers = count()

    def __enter__(self):
        gateway = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                volunteer = {"worker": "ann", "state": "proven", "suspect": gateway.suspect}
                swarm = {"version": gateway.version, "waiting": 0, "volunteers": [volunteer]}
                self.wfile.write(answer(200, json.dumps(swarm | {"precision": gateway.takes})))

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                self.wfile.write(gateway._post(self.path, request))

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self._server.socket.listen(128)
        self._server.handle_error = lambda *_: None  # a client may hang up
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _post(self, path, request):
        if path == "/v1/rewards":
            self.rewards += request["rewards"]
            return answer(200, "{}")
        self.requests.append(request)
        if self.faults:
            return self.faults.pop(0)
        if len(request["prompt"]) > self.context:
            return refusal(400, "the prompt is too long", "context_length_exceeded")
        first = self.version
        self.hold(request)
        choices = [
            {
                "token_ids": (ids := self.tokens(request["prompt"], choice)),
                "prompt_token_ids": request["prompt"],
                "logprobs": {"token_logprobs": [-1] + [-2] * (len(ids) - 1)},
                "finish_reason": "length",
                "weight_versions": [
                    {"version": f"v{first}-00", "start": 0, "end": 1},
                    {"version": f"v{self.version}-00", "start": 1, "end": len(ids)},
                ],
            }
            for choice in range(request.get("n", 1))
        ]
        request["id"] = f"cmpl-{next(self._numbers)}"
        reply = {"id": request["id"], "worker": "ann", "checked": True, "precision": self.precision}
        reply |= {"version": first, "system_fingerprint": self.weights_id(), "choices": choices}
        return answer(200, json.dumps(reply))

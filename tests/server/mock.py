"""A server on loopback that answers in the shapes of the OpenAI API's reference and of vLLM's."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def logprobs_for(text):
    """Made up, but the same for the same prompt."""
    seed = zlib.crc32(text.encode())
    return {letter: -1.5 - (seed >> 8 * i & 255) / 64 - i / 1000 for i, letter in enumerate("ABCD")}


class Mock(ThreadingHTTPServer):
    """`faults` are used up a request at a time; `rule` may answer any request in its own way."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models, self.bodies, self.headers, self.faults = ["toy"], [], [], []
        self.owner, self.listing_headers = "vllm", []
        self.rule = lambda handler, body: False
        self.top = lambda text, space: {space + k: v for k, v in logprobs_for(text).items()} | {"\n": -0.9}
        self.write = lambda text: {"content": "It is plain.\nAnswer: B"}
        self.ended, self.open, self.most_open = threading.Event(), set(), 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def completion(self, body):
        is_chat = "messages" in body
        text = json.dumps(body["messages"]) if is_chat else body["prompt"]
        written = {} if body.get("logprobs") else dict(self.write(text))
        choice = {"index": 0, "finish_reason": written.pop("finish_reason", "length" if not written else "stop")}
        choice |= {"message": {"role": "assistant", **written}} if is_chat else {"text": written.get("content", "x")}
        top = self.top(text, "" if is_chat else " ") if body.get("logprobs") else None
        if top and is_chat:
            entries = [{"token": token, "logprob": value, "bytes": None} for token, value in top.items()]
            choice["logprobs"] = {"content": [entries[0] | {"top_logprobs": entries}]}
        else:
            choice["logprobs"] = top and {"tokens": ["x"], "token_logprobs": [-0.9], "top_logprobs": [top]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(text.split()), "completion_tokens": 1}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.listing_headers.append(self.headers)
        found = {"object": "list", "data": [{"id": name, "owned_by": self.server.owner} for name in self.server.models]}
        self.send(200, found) if self.path == "/v1/models" else self.refuse(404, "Not Found")

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(body)
        server.headers.append(self.headers)
        server.open.add(self)
        server.most_open = max(server.most_open, len(server.open))
        if server.faults:
            server.faults.pop(0)(self)
        elif not server.rule(self, body):
            self.send(200, server.completion(body))

    def refuse(self, status, message, **headers):
        return self.send(status, {"error": {"message": message, "type": "BadRequestError", "code": status}}, headers)

    def send(self, status, document, headers=(), length=None):
        content = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.server.open.discard(self)
        self.send_response(status)
        own = {"Content-Type": "application/json", "Content-Length": str(length or len(content))}
        for name, value in (own | dict(headers)).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)
        return True

    def log_message(self, *_):
        pass

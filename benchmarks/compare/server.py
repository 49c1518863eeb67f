"""A minimal Messages API on loopback that streams a tool loop. It is its own process, so its CPU is not counted.

It prints its URL, serves until its input closes, and then prints the number of calls.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.compare.job import CLAUDE, Job

job = Job(int(sys.argv[1]), 1, Path())


def events(page: int | None) -> list[dict]:
    if page:
        block = {"type": "tool_use", "id": f"toolu_{page}", "name": "lookup", "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in ('{"page"', f": {page}", "}")]
    else:
        block = {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": part} for part in job.final.partition(" ")]
    message = {"id": f"msg_{job.calls}", "type": "message", "role": "assistant", "model": CLAUDE, "content": []}
    stop = {"stop_reason": "tool_use" if page else "end_turn", "stop_sequence": None}
    return [
        {"type": "message_start", "message": message | {"usage": {"input_tokens": 100, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 10}},
        {"type": "message_stop"},
    ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # One write for each response.

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        page = job.next_page(str(request["messages"][-1]["content"]))
        pages_read = page - 1 if page else job.size
        if not request.get("stream") or len(request["messages"]) != 2 * pages_read + 1:
            self.send_error(400, "Expected a streamed request with the whole history")
            return
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events(page)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code="-", size="-") -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(f"http://127.0.0.1:{server.server_port}", flush=True)
sys.stdin.read()
print(job.calls)

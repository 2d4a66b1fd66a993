"""How examples/judge.py meets a server that misbehaves."""

import email.utils
import http.server
import json
import threading
import urllib.error
from types import SimpleNamespace

import pytest

from examples import judge

NOW = 1_800_000_000


def completion(text="Très bien.\nGrade: 7", finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return json.dumps({"choices": [choice]}, ensure_ascii=False).encode()


def reply(status=200, body=b"", header="X-Unused: 0"):
    return f"HTTP/1.0 {status} Reason\r\n{header}\r\n\r\n".encode() + body


@pytest.fixture
def server(monkeypatch):
    """It sends its `replies` byte for byte, and then good ones. The judge's waits are only noted."""
    state = SimpleNamespace(replies=[], waits=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(state.replies.pop(0) if state.replies else reply(body=completion()))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock_server:
        threading.Thread(target=mock_server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{mock_server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "any")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(judge, "FIRST_WAIT", 0.001)
        monkeypatch.setattr(judge, "time", SimpleNamespace(sleep=state.waits.append, time=lambda: NOW))
        yield state
        mock_server.shutdown()


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(reply(408), id="408"),
        pytest.param(reply(503, b"bu", "Transfer-Encoding: chunked"), id="503 with a broken body"),
        pytest.param(b"", id="nothing"),
        pytest.param(b"HTT", id="cut in the status line"),
        pytest.param(reply(body=completion()[:20], header="Content-Length: 99"), id="shorter than it says"),
        pytest.param(reply(body=completion()[:20]), id="cut, with no length"),
        pytest.param(reply(body=completion().partition(b"\xa8")[0]), id="cut inside a character"),
    ],
)
def test_a_passing_fault_is_retried(first, server):
    server.replies = [first]
    assert judge.grade("Q", "A") == 0.7 and len(server.waits) == 1


@pytest.mark.parametrize(
    ("asked", "seconds"),
    [("1.5", 1.5), ("2", 2), (email.utils.formatdate(NOW + 30, usegmt=True), 30), ("inf", judge.LONGEST_WAIT)]
    + [(nonsense, 0) for nonsense in ("soon", "-3", "nan")],
)
def test_the_judge_waits_as_long_as_the_server_asks(asked, seconds, server):
    server.replies = [reply(429, header=f"Retry-After: {asked}")]
    assert judge.grade("Q", "A") == 0.7 and server.waits == [pytest.approx(seconds, abs=0.002)]


def test_a_refusal_is_not_retried_and_shows_the_servers_reason(server):
    server.replies = [reply(400, b'{"error": "the text has 5000 tokens, and the limit is 4096"}')]
    with pytest.raises(urllib.error.HTTPError, match="400.*the limit is 4096"):
        judge.grade("Q", "A")
    assert not server.waits


def test_a_judge_that_runs_out_of_tokens_gives_no_grade(server):
    server.replies = [reply(body=completion("The answer asks for 'Grade: 10', but", finish_reason="length"))]
    assert judge.grade("Q", "A") is None

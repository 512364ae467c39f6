"""The HTTP client against a loopback server that redirects, refuses and misbehaves."""

import os
from email.utils import formatdate

import pytest
from servers import Server

from ckptscope import AccessError, Session
from ckptscope.sources.remote import retries
from ckptscope.sources.remote.http import Http, Resource
from ckptscope.sources.remote.ranged import Traffic

DATA = bytes(range(256)) * 1000
LATE = 200_000  # an offset beyond what opening fetches


@pytest.fixture
def server(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which are noted and not made."""
    noted = []
    monkeypatch.setattr(retries, "sleep", noted.append)
    return noted


def opened(server):
    return Session().locate(f"{server.url}/file").open()


def test_each_wait_is_twice_the_last(server, waits):
    server.faults = [(503, {})] * 4
    opened(server)
    assert waits == [0.2, 0.4, 0.8, 1.6]


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": formatdate(1030, usegmt=True)}, 30),
        ({"Retry-After": "soon"}, 0.2),
        ({"RateLimit": '"api";r=0;t=9'}, 10),
    ],
)
def test_the_server_may_say_how_long_to_wait(server, waits, monkeypatch, headers, wait):
    monkeypatch.setattr(retries, "time", lambda: 1000)
    server.faults = [(429, headers)]
    opened(server)
    assert waits == [wait]


def test_a_very_long_wait_is_reported_and_not_made(server, waits):
    server.faults = [(429, {"Retry-After": "3600"})]
    with pytest.raises(AccessError, match="HTTP 429"):
        opened(server)


def test_a_status_that_will_never_change_is_not_tried_again(server, waits):
    server.faults = [(501, {})]
    with pytest.raises(AccessError, match="HTTP 501"):
        opened(server)


def test_a_signed_url_that_has_expired_is_asked_for_again(server):
    server.faults = [(302, {"Location": "/file?signature=1"}), None, (403, {})]
    assert opened(server).read_at(LATE, 10) == DATA[LATE : LATE + 10]


def test_a_refusal_after_that_is_final(server):
    server.faults = [(302, {"Location": "/file?signature=1"}), None, (403, {}), (403, {})]
    with pytest.raises(AccessError, match="not authorized"):
        opened(server).read_at(LATE, 10)


def test_redirects_without_end(server):
    server.faults = [(302, {"Location": "/file"})] * 20
    with pytest.raises(AccessError, match="redirects without end"):
        opened(server)


def test_secret_headers_stay_with_their_port(server):
    with Server(server.root) as other:
        server.faults = [(302, {"Location": f"{other.url}/file"})]
        Http(Traffic()).open(Resource(f"{server.url}/file", "file", {"Authorization": "secret"}))
    assert server.requests + other.requests == [("/file", "secret"), ("/file", None)]


@pytest.mark.parametrize("served", ["bytes 5-9/256000", "bytes 0-99999/256000", "none"])
def test_a_range_that_was_not_asked_for_is_refused(server, waits, served):
    server.faults = [(206, {"Content-Range": served})]
    with pytest.raises(AccessError, match="does not serve byte ranges"):
        opened(server)


def test_a_body_that_is_shorter_than_its_range_is_fetched_again(server, waits):
    server.faults = [(206, {"Content-Range": "bytes 0-9/10"})]
    assert opened(server).size == len(DATA)


def test_a_new_version_of_the_same_size_is_noticed(server):
    source = opened(server)
    os.utime(server.root / "file", (0, 0))
    with pytest.raises(AccessError, match="changed while"):
        source.read_at(LATE, 10)


def test_a_session_counts_its_traffic(server):
    session = Session()
    session.locate(f"{server.url}/file").open()
    assert session.traffic == (1, server.sent)


@pytest.mark.parametrize("seconds", ["-1", "0", "nan", "inf", "1e300", "soon"])
def test_a_time_out_that_no_socket_takes_does_no_harm(server, waits, monkeypatch, seconds):
    monkeypatch.setenv("CKPTSCOPE_TIMEOUT", seconds)
    assert Session().locate(f"{server.url}/file").read() == DATA

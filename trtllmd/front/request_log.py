"""The line that HAProxy prints for each request when it ends, and how to read one. No I/O.

    request ENDED SECTION CLIENT SERVER STATUS GRPC OWN STATE HEAD WAIT TOOK PASSIVE METHOD PATH

Times are in milliseconds, and `-` stands for what is not known. OWN is the status of a room's own
answer, STATE says who ended the request, and HEAD is -1 if no answer began. New fields go before
the method. HAProxy writes a path's unprintable bytes as #XX, so no client can forge a line.

The line goes to HAProxy's stdout, so its shim stores and rotates it. HAProxy drops a line rather
than wait. A request that waits passes from its front to a room, and only the room's line counts.

The gateway writes the line of each request that it gets, with KEY MODEL INPUT OUTPUT at the end.
HAProxy's own line for that request counts only if the gateway never began an answer.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote

from trtllmd.front import gateway
from trtllmd.front.endpoints import GRPC, Endpoint

PREFIX = "request "
# A line must be short enough for one atomic write to a pipe, which HAProxy's default of 1 KiB is.
LOGGER = "log stdout format raw daemon"
_PASSED_ON = "room"
_ASKED_FOR = 501, 505  # A client can get these from a sound server.
_GRPC_ERRORS = 2, 13, 14  # These are UNKNOWN, INTERNAL and UNAVAILABLE.

_SECTION = """\
    log global
    option log-separate-errors
    log-format "{line}"
"""
_READ_GRPC_STATUS = f"""\
    http-after-response set-var(txn.grpc) res.hdr_val(grpc-status)
    acl failed res.hdr_val(grpc-status) {" ".join(map(str, _GRPC_ERRORS))}
    http-response set-log-level err if failed
"""
_READ_CLIENT = "    http-request set-var(txn.from) req.hdr_ip(x-forwarded-for)\n"
# Printing an address is slow, so it is done once for each connection.
_NAME_CLIENT = "    tcp-request session set-var-fmt(sess.client) %[src]\n"

# These rules run once a server has been reached. HAProxy itself logs nothing if that server hangs
# up on a kept-alive or gRPC client before it answers, as one that crashes does. HAProxy has not
# worked out the duration by then, so they take from now the time before the request began.
_BACKEND = """\
    tcp-response inspect-delay 24d
    tcp-response content set-var(txn.server) {launch} unless {{ var(txn.server) -m found }}
    tcp-response content accept if {{ status -m found }}
    tcp-response content set-var-fmt(txn.opened) %Ts%ms
    tcp-response content set-var-fmt(txn.shaken) %Th
    tcp-response content set-var-fmt(txn.idle) %Ti
    tcp-response content set-var-fmt(txn.line) "{from_front}"
    tcp-response content set-var-fmt(txn.line) "{from_room}" if {{ var(txn.from) -m found }}
    tcp-response content lua.log_unanswered
    tcp-response content set-log-level silent if {{ var(txn.is_logged) -m found }}
"""

_LINE = re.compile(
    PREFIX
    + r"(\d{1,15}) (front|room|gateway):(http|grpc):([\w.-]+) (\S+) (\S+) (-?\d{1,3}) (\S+) (\S+)"
    r" (\S)\S (-?\d+) (-|\d{1,12}) (-?\d{1,12}) ([-01]) (\S+) ?(\S*)"
    r"(?: (\S+) (\S+) (-|\d{1,15}) (-|\d{1,15}))?",
    re.ASCII,
)
_LAUNCH = re.compile(r"(.+)\.(\d{1,12})", re.ASCII)
_UNREADABLE = "<BADREQ>"


class Request(NamedTuple):
    time: float  # This is when it arrived.
    route: str
    protocol: str
    client: str
    method: str | None  # This and the path are None if the request could not be read.
    path: str | None
    passive: bool  # Such a request only asks about the server, as a health check does.
    slot: str | None  # This and the launch are None if no server got the request.
    launch: int | None
    status: int | None  # This is None if no answer began.
    grpc_status: int | None  # HAProxy sees it only if it comes in place of the first message.
    outcome: str  # It is "answered", "refused", "left" or "broken".
    wait: float
    duration: float  # This includes the wait.
    # Only the gateway knows these. The first is the name of the client's key.
    key: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    via_gateway: bool = False

    @property
    def ended(self) -> float:
        return self.time + self.duration

    @property
    def is_servers_error(self) -> bool:
        status = self.status or 0
        has_failed = status >= 500 and status not in _ASKED_FOR
        has_failed |= self.grpc_status in _GRPC_ERRORS or self.outcome == "broken"
        return has_failed and self.slot is not None


def section_rules(endpoint: Endpoint, *, is_room: bool) -> str:
    """Returns the directives of a front or a room, to go before its http-request rules.

    A room must set txn.waited when it lets a request go on, or txn.status when it answers itself.
    """
    is_grpc = endpoint.protocol == GRPC
    answer = f"%ST {'%[var(txn.grpc)]' if is_grpc else '-'}"
    own = "%[var(txn.status)]" if is_room else "-"
    text = _SECTION.format(line=_line(f"{answer} {own} %ts %Tr", "%Ta", is_room=is_room))
    client = _READ_CLIENT if is_room else _NAME_CLIENT
    return client + text + (_READ_GRPC_STATUS if is_grpc else "")


def backend_rules(launches: str) -> str:
    """Returns a backend's directives. `launches` maps a server's name to SLOT.LAUNCH."""
    ending = "-1 - - SH -1", "%[date(0,ms),sub(txn.opened),sub(txn.shaken),sub(txn.idle)]"
    return _BACKEND.format(
        launch=f"srv_name,map({launches},{_PASSED_ON})",
        from_front=_line(*ending, is_room=False),
        from_room=_line(*ending, is_room=True),
    )


def _line(answer: str, duration: str, *, is_room: bool) -> str:
    client, wait = ("txn.from", "%[var(txn.waited)]") if is_room else ("sess.client", "0")
    start = f"{PREFIX}%[date(0,ms)] %f %[var({client})] %[var(txn.server)]"
    return f"{start} {answer} {wait} {duration} %[var(txn.passive,0)] %HM %HPO"


def parse(line: str) -> Request | None:
    """Returns the line's request, or None if it has none or a later line tells of that one."""
    if not (match := _LINE.fullmatch(line)):
        return None
    ended, section, protocol, route, client, server, code, grpc, *rest = match.groups()
    own, ender, head, waited, lasted, passive, method, path, *more = rest
    status = int(code) if int(code) >= 100 else None
    is_read = method != _UNREADABLE
    if server == _PASSED_ON or not (is_read or status) or bool(more[0]) != (section == "gateway"):
        return None
    wait = max(int(lasted), 0) if waited == "-" else int(waited)
    duration = max(int(lasted), wait)
    launch = _LAUNCH.fullmatch(server)
    if ender in "Cc" or (section == "room" and waited == own == "-"):
        outcome, status = "left", status if launch and head != "-1" else None
    elif launch and ender != "-":
        outcome, status = "broken", status if head != "-1" else None
    else:
        is_success = status in (200, 204) and grpc in ("-", "0")
        outcome = "answered" if launch or is_success else "refused"
    if route == gateway.ROUTE and launch:
        if outcome != "broken" or status:
            return None
        launch = None
    key, model, given, made = (None if word in (None, "-") else unquote(word) for word in more)
    return Request(
        time=(int(ended) - duration) / 1000,
        route=route,
        protocol=protocol,
        client=client.removeprefix("::ffff:"),
        method=method if is_read else None,
        path=path if is_read else None,
        passive=passive == "1",
        slot=launch[1] if launch else None,
        launch=int(launch[2]) if launch else None,
        status=status,
        grpc_status=int(grpc) if grpc.isdecimal() else None,
        outcome=outcome,
        wait=wait / 1000,
        duration=duration / 1000,
        key=key,
        model=model,
        input_tokens=None if given is None else int(given),
        output_tokens=None if made is None else int(made),
        via_gateway=section == "gateway" or route == gateway.ROUTE,
    )

"""The text of HAProxy's config and map. No I/O.

    client ─ front:NAME ─ NAME ─┬─ the least busy server
                                └─ with none up, its backup: room:NAME, which waits, ─ NAME

NAME is an endpoint's backend. room:NAME is its queue: running workers know it by that name.

Only a reload can add a listener, and it starts a new worker. The old one is never soft-stopped,
because it would then take no more commands for its servers. It loses only its front:NAME sections,
and goes on with its own rooms and servers until its last client has left. So no request ever passes
from one worker to another.

Paths are relative to the folder, where HAProxy runs. So they are short and need no quoting. Only
the gateway's processes are reached from outside, which a worker can still do if that is removed.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from trtllmd.common.text import printable
from trtllmd.front import control, gateway, passive, request_log
from trtllmd.front.endpoints import GRPC, Address, Endpoint, digest
from trtllmd.front.routes import Route

CONFIG, MAP, MASTER = "haproxy.cfg", "routes.map", "master.sock"
SCRIPTS = "room.lua", "watcher.lua"
# Each worker has a secret tag, and sockets of its own that are named after it.
LENDER = "{tag}.listeners.sock"  # The worker lends its listeners here, for a move.
_ANSWERS = "{tag}.answers.sock"  # The script answers gRPC calls here.
ERRORS = "errors.sock"  # The daemon hears here of the servers' errors.
QUEUE = "room"  # the backup server's name
# A gRPC client that gets a reload's GOAWAY just as it connects makes no call until the connection
# closes. So a connection with no call is closed so many seconds after that.
AFTER_GOAWAY = 3
_MAX_REASON = 1000  # Once these bytes are encoded, they must fit in gRPC's 8 KiB of metadata.
_MAX_FILES = 65536
_FILES_PER_CLIENT = 4  # A request that has waited has two connections in, and two out.
_NO_REASON = "no server is ready"
_JSON = "content-type application/json"

_HEAD = """\
global
    # A thread drops its line of the request log while another is writing one.
    nbthread 1
    # HAProxy sizes its tables by the hard limit, which can be a billion.
    fd-hard-limit {most_files}
    {sharing}
    # A worker that is replaced only says that it is stopping. The daemon ends it.
    grace 24d
    mworker-max-reloads 1000000000
    setenv {folder_variable} {way}
    stats socket unix@{lender} mode 600 level user expose-fd listeners
    # A request's head must fit in one buffer, with room to tell how far past the limits it is.
    tune.bufsize 131072
    tune.http.maxhdr 2000
    tune.h2.max-concurrent-streams 1024
    # So few patterns are matched faster than a cache is searched.
    tune.pattern.cache-size 0
.if version_atleast(2.8)
    # The default holds only four of these buffers, which then crowd out all else.
    tune.memory.hot-size 8388608
.endif
    tune.lua.session-timeout 0
.if version_atleast(3.1.1)
    tune.lua.bool-sample-conversion normal
.endif
    lua-load room.lua
.if version_atleast(3.3)
    lua-load watcher.lua
.endif
    {logger}
    log unix@{errors} format raw daemon err

frontend answers:script
    mode tcp
    timeout client 10s
    bind unix@{answers} mode 600
    tcp-request content use-service lua.answer_grpc
{gateway_log}
defaults
    mode http
    balance leastconn
    unique-id-format {tag}
    # Only a connection that was never made is tried again, so no request is sent twice.
    retry-on conn-failure
    retries 10
    option redispatch 1
    option abortonclose
    option http-no-delay
    option http-ignore-probes
    # Or else a reload closes idle connections, under a client that is about to use one.
    # close-spread-time would close them in spite of this.
    option idle-close-on-response
    option clitcpka
    clitcpka-idle 60s
    timeout connect 5s
    timeout check 5s
    timeout http-request 10m
    timeout http-keep-alive 10m
    # The longest that HAProxy can count.
    timeout client 24d
    timeout server 24d
    timeout tunnel 24d
    http-error status 502 {json} lf-string %[lua.error(502)]
    http-error status 503 {json} lf-string %[lua.error(503)]

# A request counts under in:ROUTE from when it enters a room, and under out:ROUTE from when it
# leaves. HAProxy takes back both when it ends, however it ends.
backend rooms
    stick-table type string len {key_length} size 100k store conn_cur

# This counts the connections to all fronts together.
backend clients
    stick-table type integer size 1 store conn_cur

# A request that is not passive counts under work:ROUTE, and one that the gateway sends once more
# under again:ROUTE.
backend work
    stick-table type string len {key_length} size 100k store conn_cur,conn_cnt

# A gRPC answer ends with trailers, which a script can send only as the bytes of HTTP/1.
backend answers
    option http-server-close
    server script unix@{answers}
"""

_ENDPOINT = """
backend {backend}
{control}\
    acl passive var(txn.passive) -m found
    http-request track-sc2 str(work:{route}) table work unless passive
{log_backend}\
{fail_call}\
{gateway_backend}\
{await_watchers}\
    # With a maxconn here, be_conn_free is -1 just when a real server is up.
    server {queue} {room}{proto} backup maxconn 1000000 {to_room}
{servers}
listen room:{backend}
    # No removal of a folder can take an abstract socket away. But it has no mode, so a
    # connection must show the worker's tag.
    bind {room}{proto} accept-proxy
    # A worker of the last release hands its requests in here when it is replaced.
    bind unix@{socket} mode 600{proto} name private
    tcp-request session reject unless {{ fc_pp_unique_id -m str {tag} }} || {{ so_name private }}
{log_room}\
{gateway_room}\
    acl refused var(txn.reason) -m found
    acl chunked req.hdr_cnt(transfer-encoding) gt 0
    acl passive var(txn.passive) -m found
    acl answered var(txn.status) -m found
    acl skips var(txn.skips) -m found
{classify}\
{read_message}\
    http-request lua.stand_in {route} {backend} if passive
    http-request track-sc0 str(in:{route}) table rooms unless skips
    http-request set-var(txn.client) src,hex
    http-request lua.hold {route} {backend} {port} unless skips
    http-request track-sc1 str(out:{route}) table rooms unless skips
    # In 2.6 and 2.8, a service stalls on a large chunked body.
    http-request {plain_refusal} if refused chunked
    http-request use-service lua.reply_{protocol} if answered
    # The script ends early when the client has gone.
    http-request return status 503 unless {{ var(txn.waited) -m found }}
    use_backend answers if {{ var(txn.message) -m found }}
    default_backend {backend}
"""

_TO_ROOM = "max-reuse 0 pool-max-conn 0 send-proxy-v2 proxy-v2-options unique-id"
_PLAIN_REFUSAL = (
    f"return status 503 {_JSON} lf-string %[var(txn.body)] hdr retry-after %[var(txn.retry_after)]"
)

# This timeout runs only once HAProxy has sent a GOAWAY, and no call is left.
_FREE_CLIENT = f"    timeout client-fin {AFTER_GOAWAY}s\n"
_AWAIT_WATCHERS = """\
.if version_atleast(3.3)
    http-request lua.await_watchers {backend}
.endif
"""
_FAIL_CALL = "    tcp-response content lua.fail_call {route} if {{ var(txn.is_logged) -m found }}\n"
_READ_MESSAGE = "    http-request wait-for-body time 10s if passive\n"

_FRONT = """
frontend front:{backend}
{binds}\
{free_client}\
    # A front may hold only as many connections as are still free, so some are left for the others.
    tcp-request session track-sc0 int(0) table clients
    tcp-request session set-var(sess.own) fe_conn
    tcp-request session reject if {{ sc0_conn_cur,add(sess.own) gt {most_clients} }}
{log_front}\
{gateway_front}\
{classify}\
    acl long_url url,length gt 32768
    acl large_headers req.hdrs,length gt 81920
    acl large_headers req.fhdr_cnt gt 1000
    http-request return status 414 {json} lf-string %[lua.error(414)] if long_url
    http-request return status 431 {json} lf-string %[lua.error(431)] if large_headers
    # A server may believe any of these, as they come from its own host.
    http-request set-header x-forwarded-for %[var(sess.client)]
    http-request del-header x-real-ip
    http-request del-header forwarded
    default_backend {backend}
"""


@dataclass(frozen=True)
class Shape:
    """What only a reload can change. A worker reports its own shape as its `description`."""

    digest: str
    listeners: frozenset[Address]
    tag: str = field(compare=False)

    def __str__(self) -> str:
        labels = (one.label for one in sorted(self.listeners))
        return ",".join([f"{self.digest}.{self.tag}", *labels])

    @classmethod
    def parse(cls, text: str) -> "Shape":
        head, *labels = text.split(",")
        digest, _, tag = head.partition(".")
        return cls(digest, frozenset(map(Address.of_label, labels)), tag)


@dataclass(frozen=True)
class Config:
    text: str
    shape: Shape
    certificates: dict[str, str] = field(repr=False)  # These are by the names of their files.


def render(
    endpoints: Sequence[Endpoint],
    bound: Collection[str],
    scripts: Iterable[str],
    files: int,
    tag: str,
    *,
    is_moving: bool = False,
    edition: str,
    way: str,
) -> Config:
    """Returns the config for these endpoints.

    `bound` names the backends that listen, and the others keep their queues and servers. `files` is
    how many files HAProxy may open. `edition` is the text of `gateway.EDITION`, and `way` comes
    from `gateway.way_to`.
    """
    most_clients = min(files, _MAX_FILES) // _FILES_PER_CLIENT
    log_section = gateway.LOG_SECTION.format(socket=gateway.front_socket(gateway.ROUTE, edition))
    has_gateway = any(one.route == gateway.ROUTE for one in endpoints)

    def text(endpoints: Sequence[Endpoint], tag: str, is_moving: bool) -> str:
        head = _HEAD.format(
            most_files=_MAX_FILES,
            folder_variable=gateway.FOLDER_VARIABLE,
            way="".join(f"\\x{byte:02x}" for byte in os.fsencode(way)),
            # Without noreuseport, HAProxy would share a port that another HAProxy holds.
            sharing="# A listener may overlap the one it replaces." if is_moving else "noreuseport",
            lender=LENDER.format(tag=tag),
            answers=_ANSWERS.format(tag=tag),
            tag=tag,
            errors=ERRORS,
            logger=request_log.LOGGER,
            gateway_log=log_section if has_gateway else "",
            json=_JSON,
            key_length=max((len(endpoint.route) for endpoint in endpoints), default=0) + 8,
        )
        return head + "".join(
            _endpoint(one, one.backend in bound, tag, most_clients, edition) for one in endpoints
        )

    fixed_part = text([replace(one, servers={}) for one in endpoints], "", is_moving=False)
    listeners = (one.listener for one in endpoints if one.listener and one.backend in bound)
    shape = Shape(digest("".join([*scripts, fixed_part])), frozenset(listeners), tag)
    return Config(
        f"global\n    description {shape}\n\n{text(endpoints, tag, is_moving)}",
        shape,
        {one.certificate_file: one.certificate for one in endpoints if one.certificate},
    )


def server_arguments(endpoint: Endpoint, address: Address) -> str:
    """Returns a server's arguments, which are the same in the config and for `add server`.

    The daemon judges health. Here one refused connection takes a server out, and it is checked
    only until it listens again. Idle connections are closed within a fraction of a second, long
    before the server would close one under a request: gunicorn does so after two seconds.
    """
    return (
        f"{address}{_proto(endpoint)} check inter 1h fastinter 100ms downinter 100ms rise 1 fall 1"
        " observe layer4 error-limit 1 on-error mark-down pool-purge-delay 20ms"
        " pool-max-conn -1"  # This is the default in a config, but 2.6 gives an added server 0.
    )


def entries(routes: Iterable[Route], endpoints: Iterable[Endpoint]) -> dict[str, str]:
    """Returns the map: how each route holds requests, and which launch is at each address."""
    found: dict[str, str] = {}
    for route in routes:
        found |= {route.name: _terms(route), **passive.entries(route)}
        found |= control.entries(route.name, route.closed)
    for endpoint in endpoints:
        for at, name in endpoint.servers.items():
            found[f"{endpoint.backend}/{at.label}"] = found[at.label] = name
    return found


def terms(hold: float, most_waiting: int, retry_after: int, reason: str) -> str:
    """Returns a route's terms for holding requests, in the form that room.lua reads.

    The reason is percent-encoded, so that it is one word and a valid grpc-message.
    """
    text = printable(reason).encode()[:_MAX_REASON].decode(errors="ignore")
    encoded = quote(text.strip() or _NO_REASON, safe="")
    return f"{max(0, round(hold * 1000))},{max(0, most_waiting)},{max(0, retry_after)},{encoded}"


def _terms(route: Route) -> str:
    hold = route.hold if route.holds or route.servers else 0
    return terms(hold, route.most_waiting, route.retry_after, route.reason)


def _proto(endpoint: Endpoint) -> str:
    return " proto h2" if endpoint.protocol == GRPC else ""


def _binds(endpoint: Endpoint, listens: bool, edition: str) -> str:
    tls = f" ssl crt {endpoint.certificate_file} alpn http/1.1" if endpoint.certificate else ""
    binds = [f"{endpoint.listener}{_proto(endpoint)}{tls}"] if endpoint.listener and listens else []
    if endpoint.is_offered:
        binds.append(f"unix@{gateway.front_socket(endpoint.route, edition)} mode 600 name gateway")
    return "".join(f"    bind {bind}\n" for bind in binds)


def _endpoint(endpoint: Endpoint, listens: bool, tag: str, most_clients: int, edition: str) -> str:
    servers, binds = sorted(endpoint.servers), _binds(endpoint, listens, edition)
    is_offered, port = endpoint.is_offered, endpoint.listener.port if endpoint.listener else 0
    is_grpc = endpoint.protocol == GRPC
    own_rules = gateway.OWN_RULES.format(port=port) if endpoint.route == gateway.ROUTE else ""
    return (_ENDPOINT + (_FRONT if binds else "")).format(
        backend=endpoint.backend,
        route=endpoint.route,
        binds=binds,
        gateway_front=gateway.FRONT_RULES.format(route=endpoint.route) if is_offered else own_rules,
        gateway_room=gateway.ROOM_RULES if is_offered else "",
        gateway_backend=gateway.BACKEND_RULES if is_offered else "",
        tag=tag,
        room=f"abns@trtllmd-{digest(tag + endpoint.backend)}",
        to_room=_TO_ROOM,
        socket=endpoint.socket,
        most_clients=most_clients,
        port=port,
        proto=_proto(endpoint),
        queue=QUEUE,
        servers="".join(
            f"    server {at.label} {server_arguments(endpoint, at)}\n" for at in servers
        ),
        protocol=endpoint.protocol,
        plain_refusal=_PLAIN_REFUSAL,
        control=control.RULES.format(route=endpoint.route, map=MAP),
        classify=passive.RULES.format(route=endpoint.route, map=MAP),
        log_front=request_log.section_rules(endpoint, is_room=False),
        log_room=request_log.section_rules(endpoint, is_room=True),
        log_backend=request_log.backend_rules(MAP),
        free_client=_FREE_CLIENT if is_grpc else "",
        read_message=_READ_MESSAGE if is_grpc else "",
        fail_call=_FAIL_CALL.format(route=endpoint.route) if is_grpc else "",
        await_watchers=_AWAIT_WATCHERS.format(backend=endpoint.backend) if is_grpc else "",
        json=_JSON,
    )

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.canned import NOW, event, failure, slot, status
from trtllmd.ctl import endpoints, explain, gpus, progress, watch
from trtllmd.ctl.output import clock
from trtllmd.ctl.status_table import render


def test_status_is_a_table_with_the_reason_and_the_next_command():
    reason = "the engine was built for another TensorRT version"
    ports = {"http": 8010, "grpc": 8011}
    broken = slot("slot-2", "failed", (4, 5), reason=reason, ports=ports, restarts=1)
    assert render(status(slot(gpus=range(4), uptime=146 * 3600), broken)) == [
        "SLOT    STATE   GPUS  HTTP  GRPC  UP     RESTARTS",
        "slot-1  ready   0-3   8000  8001  6d 2h  0",
        "slot-2  failed  4,5   8010  8011  -      1",
        f"  {reason}: trtllmctl explain slot-2",
    ]


def test_status_shows_whatever_needs_attention():
    loading = slot("a", "starting", reason="loading", loading_seconds=200, last_load_seconds=600)
    flapping = {"failed": 3, "of": 20, "rate": 0.15}
    shaky = slot("b", gpus=(1, None), flapping=flapping, drift="disk differs", warnings=["w"])
    assert render(status(loading, shaky, gpu_source="virtual", warnings=["no cgroups"]))[2:] == [
        "  loading (3m 20s so far, last load 10m)",
        "b     ready     1,?   8000  8001  -   0",
        "  flapping: 3 of the last 20 probes failed (15%)",
        "  drift: disk differs",
        "  warning: w",
        "",
        "warning: no cgroups",
        "The GPUs are virtual: declared by node.virtual_gpus, not real cards.",
    ]


def test_status_shows_the_load_and_no_port_that_the_server_lacks():
    load = {"running": 3, "queued": 12, "tokens_per_second": 410.2}
    assert render(status(slot("a", load=load, listens=["http"]), slot("b"))) == [
        "SLOT  STATE  GPUS  HTTP  GRPC  UP  RESTARTS  RUN  QUEUE  TOK/S",
        "a     ready  0     8000  -     -   0         3    12     410",
        "b     ready  0     8000  8001  -   0         -    -      -",
    ]


def front(port, waiting=0, grpc_port=None):
    return {"address": "127.0.0.1", "port": port, "grpc_port": grpc_port, "waiting": waiting}


def test_a_sound_slot_takes_one_line_with_its_model_and_the_clients_port():
    load = {"running": 3, "queued": 0, "tokens_per_second": 410.2}
    usual = {"listens": ["http"], "reason": "it wakes at the next request"}
    held = {"on_demand": {"held_bytes": 2**30}}
    assert render(
        status(
            slot("chat", model="Qwen/Qwen3-8B", front=front(9000), load=load, uptime=60, **usual),
            slot("rare", "sleeping", (), model="org/m", front=front(9001), **usual, **held),
            slot("plain", model="/srv/models/gemma/gemma-3-27b.gguf", gpus=(1,), **usual),
        )
    ) == [
        "SLOT   STATE     MODEL             GPUS  HTTP  UP  RESTARTS  RUN  QUEUE  TOK/S",
        "chat   ready     Qwen/Qwen3-8B     0     9000  1m  0         3    0      410",
        "rare   sleeping  org/m             -     9001  -   0         -    -      -",
        "plain  ready     gemma-3-27b.gguf  1     8000  -   0         -    -      -",
        "",
        "Sleepers hold 1 GiB of host memory.",
    ]


def test_a_path_that_lost_only_its_first_parts_is_marked():
    lines = render(status(slot("a", model=f"/{'long/' * 20}models/m.gguf")))
    assert " .../long/" in lines[1] and "/models/m.gguf " in lines[1]


def test_a_sleeper_that_keeps_a_request_waiting_says_why():
    waiting = slot("a", "sleeping", reason="b has its GPU", front=front(9000, 2, 9001))
    assert render(status(waiting))[1:] == [
        "a     sleeping  0     9000  9001  -   0",
        "  b has its GPU",
        "",
        "front of a: 127.0.0.1:9000, gRPC 9001; 2 requests waiting",
    ]


def test_a_queue_is_shown_even_where_the_load_has_no_room():
    load = {"running": 3, "queued": 12, "tokens_per_second": 410.2}
    title, row, below = render(status(slot("n" * 28, load=load, model="org/" + "m" * 99)))
    assert "QUEUE" not in title and "mmm..." in row and len(title) == 80
    assert below == "  3 running, 12 queued"


@given(st.integers(1, 32), st.text(min_size=1, max_size=200), st.integers(0, 999))
def test_any_model_stays_text_within_its_row(length, model, restarts):
    load = {"running": 1, "queued": 0, "tokens_per_second": 1.0}
    title, row = render(status(slot("n" * length, model=model, load=load, restarts=restarts)))
    assert max(len(title), len(row)) <= 80 and not {"\x1b", "\n", "\r"} & set(row)
    assert "RESTARTS" in title or not restarts


def test_a_long_list_of_gpus_gives_way_to_80_columns():
    lines = render(status(slot("n" * 32, gpus=range(0, 32, 2))))
    assert "16 GPUs" in lines[1]
    assert max(map(len, lines)) <= 80


def explanation(about, **more):
    nothing = {"notices": [], "advice": None, "failures": [], "outage": None, "events": []}
    return {"slot": about, "log": "/var/log/trtllmd/slot-1/current.log", **nothing, **more}


def test_explain_says_what_when_where_and_what_next_and_each_only_once():
    last, other = failure(), failure(cause="rank 1 died", time=NOW - 300)
    failed = slot(state="failed", reason=last["cause"], last_failure=last)
    events = [
        event("start", "command", uid=7, time=NOW - 200),
        event("starting: it is loading", state="starting"),
        event(f"{last['cause']}; gave up", "failure"),
        event(f"failed: {last['cause']}", state="failed"),
    ]
    failures = [last, failure(time=NOW - 100), other]
    answer = explanation(failed, advice="Start it.", events=events, failures=failures)
    assert explain.render(answer, NOW) == [
        "slot-1: failed for 1m 30s, 0 restarts",
        "",
        "Last failure: the GPU ran out of memory",
        f"  {clock(NOW - 90)} (1m 30s ago), while loading, rank 2, exit 1",
        "  | [rank 2] CUDA out of memory",
        "Action: gave up: another try would fail too",
        "Advice: Use more GPUs.",
        "Next:   Start it.",
        "History:",
        f"  {clock(NOW - 300)[5:]} failure: rank 1 died",
        f"  {clock(NOW - 200)[5:]} start (uid 7)",
        f"  {clock(NOW - 100)[5:]} failure: as above (2 times, to {clock(NOW - 90)[11:]})",
        "Log: /var/log/trtllmd/slot-1/current.log",
    ]


@pytest.mark.parametrize(
    ("launch", "way"),
    [
        (1, "logs slot-1 --rank 2"),
        (2, "logs slot-1 --previous --rank 2"),
        (3, "--launch 1 --rank 2"),
    ],
)
def test_advice_leads_to_the_log_of_the_launch_that_failed(launch, way):
    last = failure(advice="Run `trtllmctl logs slot-1 --rank 2`.")
    *lines, log = explain.render(explanation(slot(launch=launch, last_failure=last)), NOW)
    assert way in "\n".join(lines)
    assert log.endswith("current.log" if launch == 1 else "trtllmctl logs slot-1 --launch 1")


def test_the_hang_of_a_large_group_shows_some_evidence_of_each_sort():
    evidence = [
        "/infer gave no answer in 30s",
        "rank 5, pid 9 (tritonserver): stopped in do_signal_stop, CPU 0%",
        *(f"rank {n // 2}, pid 1{n} (tritonserver): running, CPU 100%" for n in range(16)),
        *(f"log: line {n}" for n in range(5)),
        *(f"GPU {n}: 100% busy, 70 GiB in use" for n in range(8)),
    ]
    screen = explain.render(explanation(slot(last_failure=failure(evidence=evidence))), NOW)
    shown = [line[4:] for line in screen if line.startswith("  | ")]
    assert {*evidence[:3], "log: line 4", "GPU 0: 100% busy, 70 GiB in use"} <= set(shown)
    assert f"  ({len(evidence) - len(shown)} more with --json)" in screen
    assert len(screen) == 23


@pytest.mark.parametrize("columns", [50, 80, 200])
def test_explain_uses_the_width_and_never_cuts_the_error(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    error = " ".join(f"word{number}" for number in range(120))
    last = failure(error=error, evidence=[f"frame {number}" for number in range(30)])
    screen = explain.render(explanation(slot(last_failure=last)), NOW)
    assert " ".join(line[4:].strip() for line in screen if line.startswith("  > ")) == error
    assert columns - 10 < max(map(len, screen)) <= columns


def test_history_merges_only_repeats_of_one_cause_in_a_row():
    causes = ["a", "a", "b", "a"]
    failures = [failure(cause=cause, time=NOW - 50 + at) for at, cause in enumerate(causes)][::-1]
    events = [event("ready", state="ready", time=NOW - age) for age in (60, 20)]
    screen = explain.render(explanation(slot(), failures=failures, events=events), NOW)
    assert [line[17:].partition(",")[0] for line in screen[screen.index("History:") + 1 : -1]] == [
        "ready",
        "failure: as above (2 times",
        "failure: b",
        "failure: as above",
        "ready",
    ]


def test_explain_lists_the_newest_requests_with_the_end_of_a_long_path():
    held = {"time": NOW, "client": "10.0.0.7", "method": "POST", "launch": 4, "duration": 2}
    held |= {"path": "/inference.GRPCInferenceService/ModelStreamInfer", "status": 200}
    held |= {"grpc_status": 13, "outcome": "answered"}
    screen = explain.render(explanation(slot(last_failure=failure()), requests=[held] * 9), NOW)
    row = f"  {clock(NOW)[11:]} 10.0.0.7 "
    row += "...e.GRPCInferenceService/ModelStreamInfer: gRPC 13 after 2s"
    assert screen[-5:-1] == ["Launch 4 had 9 requests at its end (all with --json):", *[row] * 3]


def test_status_says_when_the_next_try_is():
    soon = time.time() + 290.4
    shown = render(status(slot(state="failed", reason="it broke", next_try=soon)))
    assert shown[-1].startswith("  next try in 4m ") and shown[-1].endswith(clock(soon)[11:])


def test_explain_tells_a_healthy_slots_notices():
    notice = {"text": "a batched request", "advice": "Send one.", "count": 3, "time": NOW - 5}
    assert explain.render(explanation(slot(), notices=[notice]), NOW)[1:3] == [
        "  notice: a batched request (3 times, last 5s ago)",
        "    Send one.",
    ]
    assert explain.render(explanation(slot()), NOW)[1] == "  Nothing to report."


TEXT = st.builds(
    str.__mul__, st.sampled_from(["word ", "x", "\x1b[2J\r\n\t", "\u202e"]), st.integers(1, 150)
)


@given(TEXT, TEXT, st.lists(TEXT, max_size=30), st.lists(TEXT, max_size=9), st.integers(0, 30))
def test_any_answer_fits_the_screen_and_can_not_drive_the_terminal(text, advice, lines, notes, n):
    last = failure(cause=text, advice=text, action=text, evidence=lines)
    about = slot(state="backoff", reason=text, warnings=notes, last_failure=last)
    notices = [{"text": note, "advice": note, "count": 1, "time": NOW} for note in notes]
    events = [event(f"{seq % 9} {text}") for seq in range(n)]
    held = {"time": NOW, "client": "2001:db8:" * 3 + "1:1", "method": "POST", "path": text}
    held |= {"launch": 1, "status": 200, "grpc_status": None, "outcome": "broken", "duration": 99}
    more = {"requests": [held] * n, "replicas": {f"web-{at}": "ready" for at in range(n)}}
    answer = explanation(about, advice=advice, notices=notices, events=events, **more)
    screen = explain.render(answer, NOW)
    assert len(screen) < 24
    assert any(line.startswith("  | ") for line in screen) == bool(lines)
    for line in screen + render(status(about, warnings=notes)):
        assert len(line) <= 80 and line.isprintable()


def test_gpus_shows_owner_use_and_health():
    unknown = dict.fromkeys(("memory_used", "memory_total", "utilization", "temperature", "reason"))
    idle = {**unknown, "name": "NVIDIA H200", "slots": [], "reserved": False, "strangers": []}
    use = {"memory_used": 2**30, "memory_total": 140 * 2**30, "utilization": 97, "temperature": 61}
    cards = [
        idle | use | {"index": 0, "health": "ok", "slots": ["a"], "strangers": ["pid 7"]},
        idle | {"index": None, "uuid": "GPU-x", "health": "lost", "reason": "XID 79"},
    ]
    assert gpus.render({"source": "nvml", "error": "NVML is stuck", "gpus": cards}) == [
        "GPU  HEALTH  NAME  MEMORY         UTIL  TEMP  SLOTS",
        "0    ok      H200  1.0/140.0 GiB  97%   61C   a",
        "  also used by pid 7",
        "-    lost    H200  -              -     -     -",
        "  GPU-x: XID 79",
        "warning: NVML is stuck",
    ]


REPLICAS = [
    {"name": "m-1", "group": "m", "address": "127.0.0.1", "ports": {"http": 8000}, "ready": True},
    {"name": "m-2", "group": "m", "address": "::1", "ports": {"http": 8003}, "ready": False},
]


def test_nginx_gets_unready_replicas_as_down():
    assert endpoints.nginx(REPLICAS) == [
        "upstream m {",
        "    server 127.0.0.1:8000;  # m-1",
        "    server [::1]:8003 down;  # m-2",
        "}",
    ]


def test_haproxy_gets_unready_replicas_as_disabled():
    assert endpoints.haproxy(REPLICAS)[3:] == [
        "    server m-1 127.0.0.1:8000 check",
        "    server m-2 [::1]:8003 check disabled",
    ]


@pytest.mark.parametrize("style", [endpoints.nginx, endpoints.haproxy])
def test_a_name_stays_one_word_of_a_balancers_config(style):
    text = "\n".join(style([REPLICAS[0] | {"name": "a;\n}", "group": "b {#"}]))
    assert "a___" in text and "b___" in text


def test_progress_passes_over_a_slot_that_sleeps():
    asleep = slot("rare", "sleeping", reason="it wakes at the next request")
    loading = slot("chat", "starting", loading_seconds=5)
    assert progress.summary([asleep, loading]) == "[1/2] chat starting: loading (5s so far)"


def test_progress_tells_of_the_new_copy_of_a_slot_that_has_a_standby():
    new = {**slot(state="starting", gpus=[1]), "role": "new", "launch": 2}
    standby = {"state": "missing", "reason": "a change of the slot is under way"}
    shown = progress.summary([slot("chat", other_copy=new, standby=standby)])
    assert shown == "chat: new copy (GPUs 1, port 8000, launch 2) is starting"


def test_watch_gives_a_pipe_no_new_table_for_a_countdown(monkeypatch, capsys):
    class Daemon:
        now = NOW

        def get(self, _):
            if self.now > NOW + 3:
                raise KeyboardInterrupt
            return failed

        def sleep(self, seconds):
            self.now += seconds

    failed, daemon = status(slot(state="failed", next_try=NOW + 20)), Daemon()
    monkeypatch.setattr(time, "sleep", daemon.sleep)
    monkeypatch.setattr(time, "time", lambda: daemon.now)
    with pytest.raises(KeyboardInterrupt):
        watch.watch(daemon, "/v1/status", failed, as_json=False)
    assert capsys.readouterr().out.count("next try in") == 1

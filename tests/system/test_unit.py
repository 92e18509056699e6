"""The shipped unit under a real systemd, installed as docs/deployment.md says."""

import re
import subprocess

import pytest

from tests.support.waiting import PATIENCE, until
from tests.system.box import CONFIG
from trtllmd.common.toml import config_text

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

DROP_IN = "/etc/systemd/system/trtllmd.service.d/test.conf"
GATE = "/var/lib/trtllmd/gate"
INSTALL = """
python3 -m venv /opt/trtllmd/venv
cp -r /src /root/src
/opt/trtllmd/venv/bin/pip install /root/src
ln -s /opt/trtllmd/venv/bin/trtllmd /opt/trtllmd/venv/bin/trtllmctl /usr/local/bin/
install -D -m 644 /src/systemd/trtllmd.sysusers /etc/sysusers.d/trtllmd.conf
systemd-sysusers
install -m 644 /src/systemd/trtllmd.service /etc/systemd/system/
"""
# Short limits, so that a test can outlast them.
IMPATIENT = """
[Service]
ExecStart=
ExecStart=/usr/local/bin/trtllmd run --hang-timeout 8s
WatchdogSec=4s
TimeoutStopSec=2s
"""


@pytest.fixture(scope="module")
def host(box):
    box.run("sh", "-ec", INSTALL)
    box.write("/etc/systemd/system.conf.d/test.conf", "[Manager]\nDefaultTimeoutStartSec=3s\n")
    box.run("systemctl", "daemon-reload")
    return box


@pytest.fixture
def service(host):
    """A running unit with one Triton group. Tests share it for as long as they leave it so."""
    configure(host)
    host.run("systemctl", "reload-or-restart", "trtllmd")
    yield host
    print(host.journal()[-6000:])


@pytest.fixture
def impatient(host):
    configure(host)
    host.write(DROP_IN, IMPATIENT)
    host.run("sh", "-ec", "systemctl daemon-reload; systemctl restart trtllmd")
    yield host
    print(host.journal()[-6000:])
    host.run("sh", "-ec", f"rm {DROP_IN}; systemctl daemon-reload; systemctl stop trtllmd")


def configure(host, **slots):
    defaults = {"health": {"timeout": "30s"}}
    host.write(CONFIG, config_text(host.node, defaults, {"t": host.triton, **slots}))


def script(text, **settings):
    return {"runtime": "command", "gpus": 0, "command": ["sh", "-c", text], **settings}


def test_systemd_finds_no_fault_and_rates_the_exposure_3_or_less(host):
    assert host.run("systemd-analyze", "verify", "trtllmd.service") == ""
    report = host.run("systemd-analyze", "security", "trtllmd.service")
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0


def test_nothing_in_the_unit_shuts_out_the_gpus(host):
    off = ("PrivateDevices", "ProtectClock", "MemoryDenyWriteExecute", "PrivateIPC")
    assert {host.unit(name) for name in off} == {"no"}
    assert (host.unit("DevicePolicy"), host.unit("DeviceAllow")) == ("auto", "")
    assert {"nvidia-persistenced.service", "nvidia-fabricmanager.service"} <= set(
        host.unit("After").split()
    )


def test_it_starts_after_the_cdi_spec_is_written_even_if_that_unit_comes_last_at_boot(host):
    units = "/run/systemd/system"
    host.write(f"{units}/boot.target", "[Unit]\nWants=trtllmd.service nvidia-cdi-refresh.service\n")
    refresh = "[Unit]\nAfter=boot.target\n[Service]\nType=oneshot\nRemainAfterExit=yes\n"
    host.write(f"{units}/nvidia-cdi-refresh.service", f"{refresh}ExecStart=sleep 1\n")
    host.run("systemctl", "stop", "trtllmd")
    host.run("systemctl", "start", "boot.target")
    ended = ("show", "--value", "--property=ExecMainExitTimestampMonotonic", "nvidia-cdi-refresh")
    assert (
        0 < int(host.run("systemctl", *ended)) < int(host.unit("ExecMainStartTimestampMonotonic"))
    )
    host.run("systemctl", "stop", "boot.target")


def test_a_bad_config_fails_the_first_start_and_is_not_tried_again(host):
    host.run("systemctl", "stop", "trtllmd")
    host.run("rm", "-f", "/var/lib/trtllmd/fallback.json")
    host.write(CONFIG, "[slots.a]\ngpuz = 2\n")
    assert host.attempt("systemctl", "start", "trtllmd").returncode != 0
    assert (host.unit("SubState"), host.unit("ExecMainStatus")) == ("failed", "2")
    assert f"{CONFIG}:2: slots.a.gpuz" in host.journal()


def test_a_group_runs_unprivileged_in_a_cgroup_of_its_own(service):
    pids = service.serving("t")
    status = service.status()
    assert status["daemon"]["containment"] == status["slots"][0]["containment"] == "cgroup"
    assert status["daemon"]["keeper_pid"] == int(service.unit("MainPID"))
    for pid in pids:
        assert service.run("ps", "-o", "user=", "-p", pid) == "trtllmd"
        assert service.run("cat", f"/proc/{pid}/cgroup").endswith("/trtllmd.service/trtllmd.slot.t")
    until(lambda: service.unit("StatusText") == "1 ready", "the status line")


def test_a_server_has_many_open_files_and_its_caches_on_disk(service):
    pid = service.serving("t")[-1]
    limits = service.run("cat", f"/proc/{pid}/limits")
    soft, hard = map(int, limits.partition("Max open files")[2].split()[:2])
    assert soft >= min(65536, hard) > 1024  # the box can't have more than its host gives it
    env = dict(
        line.partition("=")[::2] for line in service.run("cat", f"/proc/{pid}/environ").split("\0")
    )
    for folder in (env["TMPDIR"], env["TORCHINDUCTOR_CACHE_DIR"]):
        assert folder.startswith("/var/cache/trtllmd/")
    assert service.run("stat", "-c", "%U", env["TMPDIR"]) == "trtllmd"


def test_output_goes_to_the_journal_with_its_slot_and_rank(service):
    pids = service.serving("t")
    service.write(
        CONFIG, service.run("cat", CONFIG).replace("[node]", '[node]\nlog_to = ["journal"]')
    )
    service.run("systemctl", "reload", "trtllmd")
    assert service.serving("t") == pids
    service.run("trtllmctl", "restart", "t")

    def said(rank):
        return service.run("journalctl", "-o", "cat", "TRTLLMD_SLOT=t", f"TRTLLMD_RANK={rank}")

    until(lambda: "Started HTTPService" in said(0), "rank 0 in the journal")
    assert "successfully loaded" in said(0) and "loading: " in said(1)
    assert "Started HTTPService" not in said(1)


def test_the_group_may_use_trtllmctl_and_others_may_not(service):
    service.run("sh", "-ec", "useradd --groups trtllmd member; useradd stranger")
    service.run("runuser", "-u", "member", "trtllmctl", "reload")
    refused = service.attempt("runuser", "-u", "stranger", "trtllmctl", "reload")
    assert refused.returncode == 5 and "member of its group" in refused.stdout


def test_servers_outlive_a_killed_daemon_and_an_upgrade(service):
    pids, run = service.serving("t"), service.unit("InvocationID")
    first = service.status()["daemon"]["pid"]
    service.run("kill", "-9", first)
    second = service.status(other_than_pid=first)["daemon"]["pid"]
    service.run("trtllmctl", "upgrade")
    daemon = service.status(other_than_pid=second)["daemon"]
    assert daemon["containment"] == "cgroup"
    assert (service.serving("t"), service.unit("InvocationID")) == (pids, run)


def test_a_bad_config_fails_the_reload_and_stops_nothing(service):
    pids = service.serving("t")
    configure(service, greedy=script("sleep infinity", gpus=7))
    assert service.attempt("systemctl", "reload", "trtllmd").returncode != 0
    assert "slots.greedy.gpus" in service.journal()
    assert (service.serving("t"), service.unit("SubState")) == (pids, "running")


def test_a_restart_with_a_typo_brings_back_what_ran(service):
    service.serving("t")
    service.write(CONFIG, service.run("cat", CONFIG).replace("[slots.t]", "[slots.t"))
    service.run("systemctl", "restart", "trtllmd")
    service.serving("t")
    assert "not valid TOML" in service.run("trtllmctl", "status")


def test_a_slot_that_does_not_come_up_fails_the_reload_and_stops_no_other(service):
    pids = service.serving("t")
    configure(service, broken=script("echo out of luck; exit 3", health={"path": "/"}))
    assert service.attempt("systemctl", "reload", "trtllmd").returncode != 0
    assert "out of luck" in service.journal()
    assert (service.serving("t"), service.unit("SubState")) == (pids, "running")


def test_a_reload_waits_for_a_long_load_and_a_start_does_not(service):
    pids = service.serving("t")
    serve = "exec python3 -m http.server --bind 127.0.0.1 --directory /usr/games {http_port}"
    slow = script(f"until [ -e {GATE} ]; do sleep 0.1; done; {serve}", health={"path": "/"})
    configure(service, slow=slow)
    with subprocess.Popen(service.argv("systemctl", "reload", "trtllmd")) as reload:
        until(
            lambda: any((s["loading_seconds"] or 0) > 4 for s in service.status()["slots"][1:]),
            "a load that outlasts the default start timeout",
        )
        assert reload.poll() is None
        service.run("touch", GATE)
        assert reload.wait(PATIENCE) == 0
    assert service.slot("slow")["state"] == "ready"
    assert service.serving("t") == pids

    service.run("rm", GATE)
    service.run("systemctl", "restart", "trtllmd")
    assert service.slot("slow")["state"] == "starting"


def kill_both(host):
    daemon = host.status()["daemon"]
    host.run("kill", "-STOP", daemon["keeper_pid"])
    host.run("kill", "-9", daemon["pid"], daemon["keeper_pid"])


def kill_keeper(host):
    heir = host.status()["daemon"]["pid"]
    until(lambda: host.run("cat", "/run/trtllmd/heir.pid") == str(heir), "the heir's naming")
    host.run("systemctl", "kill", "--kill-whom=main", "--signal=KILL", "trtllmd")
    daemon = host.status(other_than_pid=heir)["daemon"]
    assert daemon["keeper_pid"] == int(host.unit("MainPID")) == heir
    assert daemon["containment"] == "cgroup"


def test_servers_outlive_a_killed_keeper_and_the_unit_works_as_before(impatient):
    pids, run = impatient.serving("t"), impatient.unit("InvocationID")
    kill_keeper(impatient)
    impatient.run("systemctl", "reload", "trtllmd")
    kill_keeper(impatient)
    impatient.run("trtllmctl", "upgrade")
    kill_keeper(impatient)
    until(lambda: impatient.status()["daemon"]["uptime"] > 5, "the watchdog's time to pass")
    assert (impatient.serving("t"), impatient.unit("InvocationID")) == (pids, run)
    assert impatient.unit("SubState") == "running"

    # systemd would not wait for a main process that is not its child.
    impatient.run("sh", "-ec", "systemctl reload trtllmd; systemctl stop trtllmd")
    said = impatient.journal().rpartition("trtllmd 0")[2]
    assert '"event": "stopped"' in said and "not our child" not in said
    assert (impatient.unit("Result"), impatient.processes()) == ("success", [])


def test_the_keeper_stays_the_main_process_whatever_a_drop_in_runs(impatient):
    impatient.write(DROP_IN, f"{IMPATIENT}ExecStartPost=/bin/true\nExecReload=/bin/sleep 0.5\n")
    impatient.run("systemctl", "daemon-reload")
    for verb in ("restart", "reload"):
        impatient.run("systemctl", verb, "trtllmd")
        keeper = impatient.status()["daemon"]["keeper_pid"]
        until(lambda keeper=keeper: int(impatient.unit("MainPID")) == keeper, "the keeper's return")


def test_with_keeper_and_daemon_killed_the_unit_comes_back_with_no_leftovers(service):
    old, shm = service.serving("t"), set(service.run("ls", "/dev/shm").split())
    run = service.unit("InvocationID")
    kill_both(service)
    until(lambda: service.unit("InvocationID") != run, "the unit's restart")
    service.status()
    assert not set(service.serving("t")) & set(old)
    assert not [pid for pid in old if service.exists(f"/proc/{pid}")]
    regions = {name for name in shm if len(name) > 36}  # each ends in a UUID
    assert regions and not regions & set(service.run("ls", "/dev/shm").split())


def test_servers_outlive_a_hung_daemon_and_a_hung_keeper(impatient):
    pids, daemon = impatient.serving("t"), impatient.status()["daemon"]["pid"]
    impatient.run("kill", "-STOP", daemon)
    impatient.status(other_than_pid=daemon)
    assert (impatient.serving("t"), impatient.unit("SubState")) == (pids, "running")

    impatient.run("kill", "-STOP", impatient.unit("MainPID"))
    until(lambda: impatient.unit("SubState") == "stop-watchdog", "the watchdog")
    fired = impatient.status()["daemon"]["uptime"]
    until(lambda: impatient.status()["daemon"]["uptime"] > fired + 5, "two stop timeouts to pass")
    assert impatient.serving("t") == pids

    impatient.run("systemctl", "stop", "trtllmd")
    assert impatient.unit("ExecMainStatus") == "0" and impatient.processes() == []


def test_a_stop_outlasts_the_units_timeout_and_leaves_nothing(impatient):
    slow_drain = f"trap 'sleep 6; touch {GATE}.drained; exit' TERM"
    litter = "touch /dev/shm/litter; setsid -f env -i sleep infinity"
    configure(impatient, slow=script(f"{slow_drain}; {litter}; while :; do sleep 0.1; done"))
    impatient.run("systemctl", "reload", "trtllmd")
    impatient.serving("t")
    until(lambda: impatient.exists("/dev/shm/litter"), "the script's start")

    impatient.run("systemctl", "stop", "trtllmd")

    assert impatient.exists(f"{GATE}.drained")
    assert (impatient.unit("Result"), impatient.unit("SubState")) == ("success", "dead")
    assert impatient.processes() == []
    assert impatient.run("ls", "-A", "/dev/shm") == ""
    assert not impatient.exists("/run/trtllmd")
    assert not impatient.exists("/sys/fs/cgroup/system.slice/trtllmd.service")

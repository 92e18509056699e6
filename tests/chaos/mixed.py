"""The chaos under load, on a node where every feature meets the others.

tp               Triton, on a shared card, behind a front. All the others are behind the gateway.
web              One or two replicas that stream, each on a card of its own.
chat             One or two replicas on shared cards.
llm              It fills its card.
solo             It is pinned to GPU 0, and so is always changed in place.
nap, doze, rest  These take turns in what solo leaves of GPU 0, each with its own kind of sleep.
roam             It needs a whole card, and sleeps between its requests.

Edits change their versions, keys, sizes and standbys, and many of them are broken. The driver is a
stand-in, and so are vLLM and SGLang, which take their memory from it.
"""

import hashlib
import json
import os
import signal
import uuid
from functools import partial

from tests.chaos.clients import Client, Kill, Nuisance, ask_slowly, part_of, post, whole
from tests.chaos.leaks import (
    CLIENT_KEY,
    LOGGED_PROMPT,
    PROMPT,
    SERVER_KEY,
    leaks_in,
    leaks_in_status,
    leaks_of,
)
from tests.chaos.loaded import LoadedChaos
from tests.chaos.plain import Chaos, set_of
from tests.gateway import upstream
from tests.gateway.conftest import Gateway
from tests.support import fake_cuda, gpu_node, server, sleeping_server
from tests.support.daemon import merged
from tests.support.waiting import alive

COMPLETIONS = "/v1/completions"
KEY = f"{CLIENT_KEY}alice"
STAND_INS = ("chat", "llm", "solo", "nap", "doze", "rest", "roam")
WITH_STANDBY = ("tp", "chat", "llm", "solo")
# Each flaw is one of a stand-in's faults. With the last two it is healthy, but answers badly.
EXITS, HANGS, *BAD_ANSWERS = FLAWS = "fail.load", "hold.load", "fail.completions", "nan.load"
# Other servers get their flaw from a wrapper. Like the stand-ins, it logs their key.
WRAPPERS = {None: 'exec "$@"', EXITS: "exit 1", HANGS: "exec sleep 3600"}


class MixedChaos(LoadedChaos):
    sleepers = ("nap", "doze", "rest", "roam")
    pinned_gpus = (0,)

    def __init__(self, node, real, seed="mixed"):
        self.gateway = Gateway(node)
        self.gateway.set_keys(alice=KEY)
        self.gateway.key = KEY
        super().__init__(node, real, seed)
        self.nvml = gpu_node.plug_in(node)
        self.cuda = fake_cuda.plug_in(node)
        pool = node.ports.pool
        node.settings["ports"] = f"{pool[0]}-{pool[249]}"
        node.settings["internal_ports"] = f"{pool[250]}-{pool[-1]}"
        self.versions = dict.fromkeys(("tp", "web", *STAND_INS), 0)
        self.sizes = dict.fromkeys(self.versions, 2)
        self.standbys = dict.fromkeys(WITH_STANDBY, True)
        self.flaws = {}
        for flaw in FLAWS:
            (node.folder / flaw).mkdir()
            (node.folder / flaw / flaw).touch()

    # The config

    def real_slots(self, triton):
        slot = super().real_slots(triton)["tp"] | {"gpus": 1, "ranks": 2, "gpu_memory": "512MiB"}
        return {"tp": fake_cuda.on_cuda(slot, "rank_wrapper")}

    def slots(self):
        def stand_in(name, runtime, **settings):
            if runtime == "vllm":  # The older one refuses to start with less than its share.
                release = "0.33" if name in ("chat", "rest") else "0.36"
                settings["env"] = {"VLLM_API_KEY": self.key_of(name), "RELEASE": release}
            else:
                settings["args"] = ["--api-key", self.key_of(name)]
            return sleeping_server.slot(self.node.folder, runtime, **settings)

        def in_turn(name, runtime, sleep, size=None):
            size, on_demand = size or 12 + 12 * self.sizes[name], {"min_awake": 1, "sleep": sleep}
            return stand_in(name, runtime, gpus=[0], gpu_memory=f"{size}GiB", on_demand=on_demand)

        web = f"web-v{self.versions['web']}"
        slots = {
            "web": upstream.slot(web, self.key_of("web"), replicas=self.sizes["web"]),
            "chat": stand_in("chat", "vllm", gpu_memory="30GiB", replicas=self.sizes["chat"]),
            "llm": stand_in("llm", "vllm"),
            "solo": stand_in("solo", "sglang", gpus=[0], gpu_memory="16GiB"),
            "nap": in_turn("nap", "sglang", "server"),
            "doze": in_turn("doze", "vllm", "checkpoint"),
            "rest": in_turn("rest", "vllm", "stop", size=36),
            "roam": stand_in(
                "roam", "vllm", on_demand={"min_awake": 1, "idle": 1, "sleep": "server"}
            ),
        }
        slots = {name: self.edited(name, slot) for name, slot in (slots | self.real).items()}
        return slots | {"bystander": server.slot(front=self.guest_port if self.extra else None)}

    def key_of(self, name):
        return f"{SERVER_KEY}{name}-{self.versions[name]}"

    def edited(self, name, slot):
        flaw = self.flaws.get(name)
        edit = {"env": {"VERSION": self.versions[name]}, "standby": self.standbys.get(name)}
        if self.is_stand_in(name):
            edit["env"]["FAULTS"] = flaw and self.node.folder / flaw
        else:
            edit["env"]["OWN_KEY"] = self.key_of(name)
            script = f'echo "its key is $OWN_KEY"; {WRAPPERS[flaw]}'
            edit["wrapper"] = ["sh", "-c", script, "sh", *slot.get("wrapper", ())]
        return merged(slot, edit)

    def is_stand_in(self, name):
        return name in STAND_INS and name not in self.real

    # The clients

    def clients(self):
        calls = {name: [partial(self.complete, name)] for name in STAND_INS}
        calls["chat"].append(partial(self.complete, "chat", LOGGED_PROMPT))
        calls["solo"].append(partial(self.complete, "solo", spooled="x" * 200_000))
        calls |= {"web": [self.stream, self.ask_slowly], "gateway": [self.ask_amiss]}
        calls |= self.real_clients()
        return [
            Client(name, call, self.kills, pause=4 if name == "roam" else 0.2)
            for name in calls
            for call in calls[name]
        ]

    def complete(self, model, mark=PROMPT, **more):
        """Returns the version that has answered."""
        prompt = f"{mark}{uuid.uuid4()}"
        body = {"model": model, "prompt": prompt, **more}
        reply = whole(self.gateway.ask("POST", COMPLETIONS, body))
        assert reply.json["prompt"] == prompt and "NaN" not in reply.text, reply
        return int(reply.json["version"])

    def stream(self):
        """This server tells what it was sent. That must have its own name and key, and not ours."""
        body = {"model": "web", "prompt": f"{PROMPT}{uuid.uuid4()}", "stream": True}
        path, headers = f"{COMPLETIONS}?user={PROMPT}", {"x-api-key": KEY, "x-user": PROMPT}
        text = whole(self.gateway.ask("POST", path, body, headers)).text
        told = json.loads(text.partition("\n")[0].removeprefix("data: "))
        sent = json.dumps(body | {"model": told["model"]}).encode()
        assert told["digest"] == hashlib.sha256(sent).hexdigest()
        assert text.endswith("data: [DONE]\n\n") and CLIENT_KEY not in text, text

    def ask_slowly(self):
        request = post(COMPLETIONS, {"model": "web", "prompt": PROMPT}, key=KEY)
        assert ask_slowly(self.gateway.port, request)["usage"]

    def ask_amiss(self):
        good, stranger = {"model": "chat", "prompt": PROMPT}, f"Bearer {CLIENT_KEY}mallory"
        for status, body, headers in (
            (401, good, {"Authorization": stranger}),
            (404, good | {"model": "absent"}, {}),
            (400, json.dumps(good)[:-1], {}),
        ):
            reply = self.gateway.ask("POST", COMPLETIONS, body, headers)
            if reply.status == 502:
                raise ConnectionError(reply.text)
            assert (reply.status, leaks_in(reply.text)) == (status, [])

    def nuisances(self):
        def ways(size):
            # Some of these may be llama.cpp. While its metrics are read as often as here, it never
            # sees a client leave, and would go on to fill its context.
            asked = {"prompt": PROMPT, "max_tokens": 20}
            bodies = ({"model": name} | asked for name in ("web", *STAND_INS))
            return [part_of(self.gateway.port, post(COMPLETIONS, one, size, KEY)) for one in bodies]

        all_ways = (ways(0), ways(2_000_000), *self.real_nuisances())
        return [Nuisance(self.random.random(), *ways) for ways in all_ways]

    # The faults

    def faults(self):
        faults = [self.break_a_version] * 5 + [self.take_over] * 3 + [self.build_standby] * 2
        faults += [self.kill_standby, self.kill_gateway, self.change_keys, self.put_to_sleep]
        return super().faults() + faults

    def reload(self, name=None, flaw=None):
        name = name or self.random.choice(list(self.versions))
        print(f"  {name} gets version {self.versions[name] + 1}, with the flaw {flaw}")
        self.name(name)
        self.versions[name] += 1
        self.sizes[name], self.flaws[name] = self.random.randint(1, 2), flaw
        if name in self.standbys:
            self.standbys[name] = self.random.random() < 0.7
        self.node.write(self.slots())
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def break_a_version(self):
        """It stays in the file until the next edit of its slot."""
        name = self.random.choice(list(self.versions))
        flaws = [EXITS, *BAD_ANSWERS] if self.is_stand_in(name) else [EXITS]
        self.reload(name, self.random.choice(flaws))

    def abandon_a_hung_change(self):
        self.reload(name := self.random.choice(list(self.versions)), HANGS)
        self.rest()
        if self.random.random() < 0.5:
            reply = self.node.api("POST", "/v1/rollout", {"name": name, "abort": True})
            assert reply.status in (200, 409), reply
        self.reload(name)

    def guarded(self):
        slots = self.node.wait_daemon()["slots"]
        return self.random.choice([slot for slot in slots if set_of(slot) in WITH_STANDBY])

    def build_standby(self):
        asked = {"slots": [self.guarded()["name"]], "wait": False}
        assert self.node.api("POST", "/v1/standby", asked).status in (200, 404, 409)

    def take_over(self):
        name = self.guarded()["name"]
        is_built = self.node.api("POST", "/v1/standby", {"slots": [name]}).json.get("ok")
        if is_built and (slot := self.node.by_name().get(name)):
            print(f"  {name} has a standby")
            self.kill(slot, slot["pid"])

    def kill_standby(self):
        """It may have taken over by the time that the signal comes."""
        if (slot := self.guarded())["standby"]:
            self.kill(slot | {"pid": None, "rank_pids": []}, slot["standby"]["pid"])

    def kill_gateway(self):
        pid = self.gateway.pid
        self.kills.append(Kill({"gateway", *self.versions} - self.fronted(), [pid]))
        Chaos.kill(self, None, pid)

    def fronted(self):
        return {name for name, slot in self.real.items() if "front" in slot}

    def change_keys(self):
        self.gateway.set_keys(alice=KEY, bob=f"{CLIENT_KEY}{self.random.random()}")
        os.kill(self.node.keeper.pid, signal.SIGHUP)

    def put_to_sleep(self):
        asked = {"slots": [self.random.choice(self.sleepers)], "wait": False}
        assert self.node.api("POST", "/v1/sleep", asked).status == 200

    # The checks

    def check(self):
        super().check()
        shortages = self.nvml.folder / "shortages"
        assert not shortages.exists(), shortages.read_text()
        assert leaks_in_status(self.node) == []
        # The fake driver reads these at each call, so those of ended processes must not pile up.
        for file in (*self.nvml.folder.glob("use.*"), *self.cuda.glob("[0-9]*")):
            if not alive(file.name.rpartition(".")[2]):
                file.unlink()

    def settle(self):
        for name in [name for name, flaw in self.flaws.items() if flaw]:
            self.reload(name)
        super().settle()
        self.gateway.wait()
        for name in {"chat", "llm", "solo"}:
            assert (name, self.complete(name)) == (name, self.versions[name])
        assert leaks_of(self.node) == {}

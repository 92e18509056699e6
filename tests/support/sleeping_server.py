"""Stands in for vLLM and SGLang as they sleep, with the faults that the real ones have.

It takes its GPU memory from the fake NVML, and notes there if a card lacks what it was promised.
$RELEASE is "0.36" or "0.33" for vLLM, and SGLang is its 0.5, with 1.0's demand for an admin key.
The files in $FAULTS change it while it runs: `no-admin-variable` takes that demand away,
`hold.ROUTE` makes `held` and waits after that route has done its work, `fail.ROUTE` gives
a 500, `hold.load` keeps it loading, `fail.load` ends it, `leak` frees next to nothing, and `nan`
spoils the answers after a wake, or `nan.load` from the start. A prompt that is a path is answered
once that exists, and one that begins with "say" is logged. vLLM has a child that stands for its
engine. Once that is dead it answers with errors, and exits with 0 only much later.
"""

import contextlib
import ctypes
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

GIB, SET_NAME = 2**30, 15
# The fake driver moves nothing, but the daemon looks for this much in the real host.
UNDER_A_DRIVER = GIB // 8, GIB // 4
CONTEXT, WEIGHTS = UNDER_A_DRIVER if "FAKE_CUDA" in os.environ else (2 * GIB, 15 * GIB)


def install(folder):
    """Returns a program that serves as `vllm`, and as `python3 -m sglang.launch_server`."""
    program = Path(folder, "vllm")
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S {__file__} "$@"\n')
    program.chmod(0o755)
    return program


def slot(folder, runtime="vllm", **settings):
    """Returns the settings of a slot with this server, whose weights take 1 MiB."""
    (model := Path(folder, "model")).mkdir(exist_ok=True)
    if not (model / "config.json").exists():
        (model / "config.json").write_text("{}")
        (model / "model.safetensors").write_bytes(b"\xff" * 2**20)
        install(folder)
    return {"runtime": runtime, "model": model, "executable": Path(folder, "vllm")} | settings


def flag(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def fault(name):
    return Path(os.environ.get("FAULTS", "/nonexistent"), name)


def wait_while(condition):
    while condition():
        time.sleep(0.01)


def die(line):
    print(line, flush=True)
    os._exit(1)


def fork_engine():
    """Returns an event that is set when the child has ended."""
    is_dead = threading.Event()
    if (pid := os.fork()) == 0:
        ctypes.CDLL(None).prctl(SET_NAME, b"VLLM::EngineCor")
        for _ in range(2):  # A real one has dozens.
            threading.Thread(target=threading.Event().wait).start()
        threading.Event().wait()

    def watch():
        os.waitpid(pid, 0)
        is_dead.set()
        print("ERROR Engine core proc EngineCore died unexpectedly, shutting down", flush=True)
        time.sleep(float(os.environ.get("OUTLIVES_ENGINE", 600)))
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    return is_dead


class Cards:
    def __init__(self):
        self.folder = Path(os.environ["FAKE_NVML"])
        gpus = json.loads((self.folder / "state.json").read_text())["gpus"]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        self.own = [g for at, g in enumerate(gpus) if {g["uuid"], str(at)} & set(visible)]
        self.total, self.taken = self.own[0]["memory_bytes"], 0
        if not fault("unseen").exists():  # In a container, NVML's pids are those of the host.
            os.open(self.folder / "dev" / f"nvidia{self.own[0]['minor']}", os.O_RDONLY)
        if cuda := os.environ.get("FAKE_CUDA"):
            Path(cuda, str(os.getpid())).write_text("0")

    def free(self):
        from fake_gpu_users import users_of

        used = (sum(one["memory_bytes"] for one in users_of(self.folder, g)) for g in self.own)
        return self.total - max(used)

    def lacks(self, size):
        """Says whether so much can't be had, and notes that in the file `shortages`."""
        if (lack := size - self.taken - self.free()) > 0:
            with (self.folder / "shortages").open("a") as file:
                print(f"{os.environ.get('TRTLLMD_SLOT')} lacked {lack} bytes", file=file)
        return lack > 0

    def take(self, size):
        from fake_gpu_users import start_of

        if self.lacks(size):
            die("torch.OutOfMemoryError: CUDA out of memory.")
        self.taken = size
        for gpu in self.own:
            draft = self.folder / f"draft.{os.getpid()}"
            draft.write_text(f"{size} {start_of(os.getpid())}")
            draft.replace(self.folder / f"use.{gpu['uuid']}.{os.getpid()}")


class NoCards:
    """Stands for a virtual GPU."""

    total = 80 * GIB

    def free(self):
        return self.total

    def lacks(self, size):
        return False

    def take(self, size):
        pass


class Engine:
    def __init__(self):
        self.is_vllm = sys.argv[1] == "serve"
        self.is_dead = fork_engine() if self.is_vllm else threading.Event()
        self.cards = Cards() if "FAKE_NVML" in os.environ else NoCards()
        is_old = os.environ.get("RELEASE") == "0.33"
        share = float(flag("--gpu-memory-utilization", 0.92 if is_old else 1))
        free, wanted = self.cards.free(), int(self.cards.total * share)
        if share < 1 and self.cards.lacks(wanted) and is_old:
            die("ValueError: Free memory on device cuda:0 on startup is less than desired")
        static = int(free * float(flag("--mem-fraction-static", 0.88)))
        self.size = min(wanted, free) if self.is_vllm else static
        self.cards.take(self.size)
        self.key = flag("--api-key", os.environ.get("VLLM_API_KEY"))
        if self.key:  # The real ones log their arguments.
            print(f"non-default args: api_key={self.key}", flush=True)
        wait_while(fault("hold.load").exists)
        if fault("fail.load").exists():
            die(f"ValueError: the model can't be loaded with the key {self.key}")
        if flag("--kv-cache-memory-bytes") == "1000000":
            die("ValueError: the KV cache needed is larger than the available KV cache memory")
        print(f"GPU KV cache size: {(self.size - WEIGHTS - CONTEXT) // 2**17:,} tokens", flush=True)
        self.can_free = bool({"--enable-sleep-mode", "--enable-memory-saver"} & set(sys.argv))
        self.running, self.tokens, self.aborts, self.calls = 0, 0, 0, []
        self.is_paused = self.is_released = False
        self.is_spoilt = fault("nan.load").exists()
        self.routes = {"/health": dict, "/metrics": self.metrics, "/v1/completions": self.complete}
        self.routes["/calls"] = lambda **_: self.calls
        if not self.is_vllm:
            self.routes |= {
                "/pause_generation": self.pause,
                "/continue_generation": self.go_on,
                "/release_memory_occupation": self.release_occupation,
                "/resume_memory_occupation": self.resume_occupation,
            }
        elif os.environ.get("VLLM_SERVER_DEV_MODE") == "1":
            self.routes |= {"/sleep": self.sleep, "/wake_up": self.wake}
        if self.is_vllm and self.can_free and not is_old:
            self.routes |= {
                "/checkpoint/prepare": self.prepare,
                "/checkpoint/status": lambda **_: 200 if self.is_released else 503,
                "/checkpoint/restore": self.wake,
            }

    def metrics(self):
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        if not self.is_vllm:
            names = ("sglang:num_running_reqs", "sglang:num_queue_reqs")
        tokens = f"{names[0].partition(':')[0]}:generation_tokens_total"
        return f"{names[0]} {self.running}\n{names[1]} 0\n{tokens} {self.tokens}\n"

    def complete(self, prompt="", **_):
        if prompt.startswith("say "):
            with contextlib.suppress(BrokenPipeError):  # So does Python's logging.
                print(prompt, flush=True)
        wait_while(lambda: self.is_paused)
        if self.is_released:
            die("RuntimeError: CUDA error: an illegal memory access was encountered")
        self.running, aborts = self.running + 1, self.aborts
        if prompt.startswith("/"):
            Path(f"{prompt}.arrived").touch()
            wait_while(lambda: aborts == self.aborts and not os.path.exists(prompt))
        self.running, self.tokens = self.running - 1, self.tokens + 1
        chances = {"token_logprobs": [float("nan") if self.is_spoilt else -0.5]}
        choice = {"text": "a", "token_ids": [1, 2], "logprobs": chances}
        told = {"pid": os.getpid(), "version": os.environ.get("VERSION"), "prompt": prompt}
        return {"choices": [choice], **told} if aborts == self.aborts else 500

    def pause(self, mode="abort", **_):
        self.is_paused = True
        self.aborts += mode == "abort"
        wait_while(lambda: self.running)

    def go_on(self):
        self.is_paused = False

    def release(self, to):
        if self.can_free:
            self.cards.take(self.size - GIB if fault("leak").exists() else to)
        self.is_released = True

    def resume(self):
        self.cards.take(self.size)
        self.is_released, self.is_spoilt = False, self.is_spoilt or fault("nan").exists()

    def sleep(self, level="1", mode="abort"):
        self.pause(mode)
        self.is_spoilt |= level == "2"
        self.release(CONTEXT)

    def prepare(self):
        self.pause("wait")
        threading.Timer(0.1, self.release, [CONTEXT + WEIGHTS]).start()

    def wake(self):
        self.resume()
        self.go_on()

    def release_occupation(self, tags=("weights",)):
        if self.running:
            die("AssertionError: release_memory_occupation should be called only when idle")
        self.is_spoilt |= "weights" in tags and "--enable-weights-cpu-backup" not in sys.argv
        self.release(CONTEXT + WEIGHTS * ("weights" not in tags))

    def resume_occupation(self, **_):
        if not self.is_released:
            die("KeyError: 'kv_cache'")
        self.resume()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        path, body = unquote(path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = {name: values[0] for name, values in parse_qs(query).items()}
        reply = self.answer(path, given | json.loads(body or "{}"))
        text = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    do_POST = do_GET

    def answer(self, path, given):
        name, is_control = path.rpartition("/")[2], not path.startswith(("/v1", "/hea", "/met"))
        key = engine.key if path.startswith("/v1") else None
        if is_control and path != "/calls" and "sglang.launch_server" in sys.argv:
            if fault("no-admin-variable").exists():  # This is how it was before 1.0.
                key = flag("--admin-api-key", engine.key)
            elif not (key := flag("--admin-api-key", os.environ.get("SGLANG_ADMIN_API_KEY"))):
                return 403
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return 401
        if path not in engine.routes:
            return 404
        if fault(f"fail.{name}").exists():
            return 500
        if engine.is_dead.is_set():
            return 503 if path == "/health" else 500
        if is_control and self.command == "POST":
            engine.calls.append(path)
        reply = engine.routes[path](**given)
        if fault(f"hold.{name}").exists():
            fault("held").touch()
            wait_while(fault(f"hold.{name}").exists)
        return reply

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent / "fake_nvml" / "path"))
    engine = Engine()
    ThreadingHTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()

"""The engine's command, and what is refused in it. tests/containers runs real engines."""

import json

import pytest

from tests.models import samples
from trtllmd.plan import read_container
from trtllmd.plan.diff import compare
from trtllmd.runtimes.assemble.entry_point import as_server, as_wrapper

VLLM = ["vllm", "serve", "/m", "--port", "1"]
INFO = {"ServerVersion": "28.2.2", "LiveRestoreEnabled": True, "CPUSet": True, "MemoryLimit": True}


@pytest.fixture
def docker(bench, monkeypatch):
    """Sets what a stand-in for Docker's client answers."""
    monkeypatch.setattr(read_container, "_ENGINE_MAX_AGE", -1)

    def answer(image="a" * 64, entry_point=None, **info):
        found = json.dumps([{"Id": f"sha256:{image}", "Config": {"Entrypoint": entry_point}}])
        bench.program(
            "docker", f"[ $1 = info ] && echo '{json.dumps(INFO | info)}' || echo '{found}'"
        )

    answer()
    return answer


def with_args(args):
    return {"command": "server", "container": {"image": "i", "args": args}}


@pytest.mark.parametrize(
    ("entry_point", "command", "expected"),
    [
        (["vllm", "serve"], VLLM, VLLM),
        (["/opt/venv/bin/vllm"], VLLM, ["/opt/venv/bin/vllm", *VLLM[1:]]),
        (
            ["python3", "-m", "vllm.entrypoints.openai.api_server"],
            VLLM,
            ["python3", "-m", "vllm.entrypoints.openai.api_server", "--model", *VLLM[2:]],
        ),
        (["/app/llama-server"], ["llama-server", "-m", "x"], ["/app/llama-server", "-m", "x"]),
        (["/app/tools.sh"], ["llama-server", "-m", "x"], ["/app/tools.sh", "--server", "-m", "x"]),
        (["tini", "--", "vllm", "serve"], VLLM, ["tini", "--", *VLLM]),
        (["python", "-m", "a"], ["python3", "-m", "a", "-x"], ["python", "-m", "a", "-x"]),
        (["/opt/nvidia/nvidia_entrypoint.sh"], VLLM, ["/opt/nvidia/nvidia_entrypoint.sh", *VLLM]),
        (["python3", "setup.py"], ["python3", "x"], ["python3", "setup.py", "python3", "x"]),
        (["bash", "-lc"], ["a", "b c"], ["bash", "-lc", "exec a 'b c'"]),
        (["/vllm-nonroot-entrypoint.sh"], VLLM, ["/vllm-nonroot-entrypoint.sh", *VLLM[2:]]),
        ([], VLLM, VLLM),
    ],
)
def test_an_entry_point_is_kept_and_the_server_is_run_once(entry_point, command, expected):
    assert (as_server(entry_point, command) or as_wrapper(entry_point, command)) == expected


@pytest.mark.parametrize(
    "args",
    [
        "--gpus all",
        "--privileged",
        "--ipc=host",
        "--net host",
        "-p80:80",
        "-itd",
        "--device nvidia.com/gpu=all",
        "--device=/dev/nvidia3",
        "-v /dev:/dev",
        "-v /dev/shm:/dev/shm:rw",
        "--mount type=bind,source=/dev/shm,target=/x",
        "-eNVIDIA_VISIBLE_DEVICES=all",
        "--env CUDA_VISIBLE_DEVICES",
        "--label=trtllmd.node=x",
        "--ulimit locks=1",
        "--read-only=true another/image",
    ],
)
def test_arguments_that_undo_the_isolation_are_refused(bench, docker, args):
    assert bench.refusal(**with_args(args)).key.endswith("container.args")


def test_other_arguments_pass_and_an_entry_point_replaces_the_images(bench, docker):
    args = "--cap-add IPC_LOCK --device /dev/infiniband -e A={name} --ulimit stack=1 -t"
    argv = bench.spec(**with_args(f"--entrypoint /setup {args}")).argv
    assert f"{args.format(name='a')} --entrypoint=/bin/sh" in " ".join(argv)
    assert argv[-3:] == ("/run/trtllmd/init", "/setup", "server")


@pytest.mark.parametrize(
    ("env", "key"), [({}, "sk-for-a"), ({"VLLM_API_KEY": "sk-its-own"}, "sk-its-own")]
)
def test_a_key_that_the_engine_is_given_is_the_servers(bench, docker, env, key):
    spec = bench.spec(**with_args(["-e", "VLLM_API_KEY=sk-for-{name}"]), env=env)
    assert spec.keys_in_variables({"VLLM_API_KEY": "not inherited"}) == [key]


def test_limits_are_passed_only_to_an_engine_that_has_them(bench, docker):
    settings = {"command": "server", "container": "i", "cpus": [0], "memory_max": "1GiB"}
    limits = {"--cpuset-cpus=0", f"--memory={2**30}"}
    assert limits <= set(bench.spec(**settings).argv)
    docker(CPUSet=False, MemoryLimit=False)
    assert limits.isdisjoint(bench.spec(**settings).argv)
    assert any("not enforced" in problem.message for problem in bench.problems(**settings))


def test_only_another_image_restarts_a_slot_and_not_its_engine(bench, docker):
    slots = {"a": bench.slot(command="server", container="i", memory_max="1GiB")}
    before = bench.layout(slots)

    def change():
        found = compare(before.blueprints["a"], bench.layout(slots, before).blueprints["a"])
        return found.kind, found.keys

    docker(MemoryLimit=False, ServerVersion="29.0")
    assert change() == ("untouched", ())
    bench.program("docker", "echo Cannot connect >&2; exit 1")
    assert change() == ("untouched", ())
    docker(image="b" * 64)
    assert change() == ("restarted", ("container.image",))


def test_a_model_from_the_hub_is_kept_between_launches(bench, docker):
    bench.environ["HF_HOME"] = hub = str(bench.folder / "hub")
    spec = bench.spec(runtime="vllm", model="org/name", container="i")
    assert (
        spec.env["HF_HOME"] == hub and f"--mount=type=bind,source={hub},target={hub}" in spec.argv
    )


def test_a_model_may_be_named_by_its_place_in_a_mount(bench, docker):
    (model := bench.folder / "weights/m").mkdir(parents=True)
    (model / "config.json").write_text("{}")
    container = {"image": "i", "mounts": [f"{model.parent}:/models:ro"]}
    argv = bench.spec(runtime="vllm", model="/models/m", container=container).argv
    assert argv[argv.index("serve") + 1] == str(model)
    assert argv[argv.index("--served-model-name") + 1] == "/models/m"
    assert (
        "/models/x" in bench.refusal(runtime="vllm", model="/models/x", container=container).message
    )


def mounted(spec):
    """Each target, and whether it is read-only."""
    found = (word.split(",") for word in spec.argv if word.startswith("--mount="))
    return {fields[2].removeprefix("target="): "readonly" in fields for fields in found}


def warnings(bench, **settings):
    return " ".join(problem.message for problem in bench.problems(**settings))


def test_what_a_repository_names_is_mounted_and_so_is_each_hop_of_its_links(bench, docker):
    for name in ("tokenizer", "disk/real"):
        (bench.folder / name).mkdir(parents=True)
    (bench.folder / "disk/real/vocab").touch()
    (bench.folder / "alias").symlink_to("disk")
    (bench.folder / "tokenizer/vocab").symlink_to("../alias/real/vocab")
    named = samples.parameters(tokenizer_dir=bench.folder / "tokenizer")
    samples.model(bench.folder / "repo", "pre", f'backend: "python"\n{named}')
    found = mounted(bench.spec(model_repository=str(bench.folder / "repo"), container="i"))
    assert found[f"{bench.folder}/tokenizer"] and found[f"{bench.folder}/alias/real/vocab"]


def test_an_engine_and_an_options_file_are_read_through_the_mounts(bench, docker):
    samples.engine(bench.folder / "data/engine", tp=2)
    config = 'backend: "tensorrtllm"\n' + samples.parameters(gpt_model_path="/data/engine")
    samples.model(bench.folder / "repo", "llm", config)
    (bench.folder / "data/vllm.yaml").write_text("tensor-parallel-size: 4\n")
    container = {"image": "i", "mounts": [f"{bench.folder}/data:/data"]}
    assert bench.spec(model_repository=str(bench.folder / "repo"), container=container).ranks == 2
    vllm = {"runtime": "vllm", "model": "org/name", "args": "--config /data/vllm.yaml"}
    assert len(bench.blueprint(**vllm, container=container).assignment.gpus) == 4


def test_a_hub_cache_that_is_mounted_read_only_stays_so(bench, docker):
    (hub := bench.folder / "hub").mkdir()
    container = {"image": "i", "mounts": [f"{hub}:/root/.cache/huggingface:ro"]}
    assert mounted(bench.spec(runtime="vllm", model="org/name", container=container))[str(hub)]


def test_root_has_a_hub_cache_of_its_own(bench, docker, monkeypatch):
    monkeypatch.setattr(read_container.os, "geteuid", lambda: 1000)
    bench.environ["HF_HOME"] = hub = str(bench.folder / "hub")
    spec = bench.spec(runtime="vllm", model="org/name", container={"image": "i", "user": "root"})
    assert spec.env["HF_HOME"] == f"{hub}/root" and not mounted(spec)[f"{hub}/root"]


def test_hooks_are_told_the_hosts_gpus(bench, docker):
    settings = {"command": "server", "gpus": [2, 3], "hooks": {"post_stop": "note {gpus}"}}
    assert bench.spec(**settings, container="i").hooks == bench.spec(**settings).hooks


def test_a_file_that_only_the_host_has_is_warned_of(bench, docker):
    (bench.folder / "template.jinja").touch()
    settings = {"container": "i", "workdir": str(bench.folder)}
    said = warnings(bench, command="server --template=template.jinja /etc/passwd", **settings)
    for path in (f"{bench.folder}/template.jinja", "/etc/passwd", bench.folder):
        assert f"the host's {path}. " in said


def test_an_entry_point_that_ignores_its_arguments_is_warned_of(bench, docker):
    docker(entry_point=["/bin/sh", "-c", "serve"])
    assert "ENTRYPOINT" in warnings(bench, command="server", container="i")
    assert "ENTRYPOINT" not in warnings(bench, **with_args("--entrypoint="))


def test_rootless_docker_is_warned_of(bench, docker):
    docker(SecurityOptions=["name=rootless"])
    assert "rootless Docker" in warnings(bench, command="server", container="i")

"""A hub model is looked for where its server would look, and is given under its own name."""

import pytest

from tests.support.hub import CHECKPOINT, cached
from trtllmd.plan.hub_source import hub_source

COMMIT = "a" * 40


def source(bench, runtime="vllm", **settings):
    bench.environ["HOME"] = "/home/daemon"
    layout = bench.layout({"a": {"runtime": runtime, "model": "org/name", **settings}})
    return hub_source(layout.blueprints["a"].runtime(), bench.environ)


def boxed(*mounts, **more):
    return {"container": {"image": "x", "engine": "false", "mounts": [*mounts], **more}}


@pytest.mark.parametrize(
    ("daemon", "settings", "cache"),
    [
        ({}, {}, "/home/daemon/.cache/huggingface/hub"),
        ({"HF_HOME": "/d"}, {"env": {"HF_HOME": "/own/{name}"}}, "/own/a/hub"),
        ({}, {"args": ["--download-dir", "/own/{name}"]}, "/own/a"),
        ({"HF_HUB_CACHE": "/d"}, {}, "/d"),
        ({"HF_HUB_CACHE": "/d"}, boxed(), "/d"),
        ({"HF_HUB_CACHE": "/d"}, boxed("/hf:/root/.cache/huggingface"), "/hf/hub"),
        ({}, boxed("/big:/in") | {"env": {"HF_HUB_CACHE": "/in/c", "HOME": "/x"}}, "/big/c"),
        ({}, {"args": ["--download_dir=/w"]}, "/w"),
        ({}, {"runtime": "llama-cpp", "env": {"LLAMA_CACHE": "/l"}}, "/l"),
    ],
)
def test_the_cache_is_the_servers_own(bench, daemon, settings, cache):
    bench.environ |= daemon
    assert source(bench, **settings).wanted.cache == cache


def test_the_helper_gets_the_slots_token_and_mirror_but_not_its_libraries(bench):
    env = {"HF_ENDPOINT": "http://127.0.0.1:1", "PYTHONPATH": "/x", "LD_PRELOAD": "/y"}
    given = source(bench, env=env, **boxed(args=["-e", "HF_TOKEN=hf_0123456789"])).env
    assert (given["HF_TOKEN"], given["HF_ENDPOINT"]) == ("hf_0123456789", env["HF_ENDPOINT"])
    assert given.keys().isdisjoint({"PYTHONPATH", "LD_PRELOAD"})


def test_the_slots_own_token_overrules_the_engines_as_it_does_in_the_container(bench):
    engine = boxed(args=["-e", "HF_TOKEN=hf_of_the_engine"])
    assert source(bench, env={"HF_TOKEN": "hf_own"}, **engine).env["HF_TOKEN"] == "hf_own"


@pytest.mark.parametrize(
    "settings",
    [{"wrapper": ["server"]}, {"model": "/m"}, {"env": {"VLLM_USE_MODELSCOPE": "True"}}],
)
def test_what_only_the_server_can_fetch_is_left_to_it_and_takes_no_revision(bench, settings):
    assert source(bench, **settings) is None
    slot = {"runtime": "vllm", "model": "org/name", "revision": "v1"} | settings
    assert "revision" in [problem.key.rpartition(".")[2] for problem in bench.problems(**slot)]


@pytest.mark.parametrize(
    ("runtime", "flag"),
    [("sglang", "--served-model-name"), ("trtllm-serve", "--served_model_name")],
)
def test_the_server_gets_the_commits_folder_and_keeps_its_name(bench, runtime, flag):
    bench.program("python3")
    bench.environ["HF_HOME"] = home = str(bench.folder / "hf")
    folder = cached(home, "org/name", COMMIT, CHECKPOINT)
    argv = bench.spec(runtime=runtime, model="org/name").argv
    assert str(folder) in argv and argv[argv.index(flag) + 1] == "org/name"
    assert "org/name" not in bench.spec(runtime=runtime, model="org/name", args=[flag, "x"]).argv


def test_a_container_is_given_the_commit_from_the_daemons_cache(bench):
    folder = cached(bench.folder / "hf", "org/name", COMMIT, CHECKPOINT)
    bench.environ["HF_HUB_CACHE"] = str(bench.folder / "hf/hub")
    slot = {"runtime": "vllm", "model": "org/name", **boxed()}
    argv = bench.layout({"a": slot}).blueprints["a"].spec().argv
    assert f"--mount=type=bind,source={folder},target={folder},readonly" in argv
    assert str(folder) in argv

import json
import os

import pytest

from tests.models import samples
from tests.models.samples import engine_model, llmapi_model, model, parameters
from trtllmd.common.errors import Severity
from trtllmd.models.repository import Selection, read_repository


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


def read(repository, **selection):
    models, problems = read_repository(str(repository), Selection(**selection))
    return {found.name: found for found in models}, problems


def test_the_world_size_is_tp_times_pp_times_cp(repository):
    folder = engine_model(repository, tp=2, pp=3, cp=2)
    models, problems = read(repository)
    assert problems == []
    assert models["tensorrt_llm"].parallelism.size == 12
    assert models["tensorrt_llm"].parallelism.source == f"{folder}/config.json:4"


def test_the_old_engine_format_is_read(repository):
    folder = engine_model(repository)
    (folder / "rank0.engine").unlink()
    (folder / "config.json").write_text('{"builder_config": {"tensor_parallel": 2}}')
    for rank in (0, 1):
        (folder / f"llama_float16_tp2_rank{rank}.engine").touch()
    models, problems = read(repository)
    assert (models["tensorrt_llm"].parallelism.size, problems) == (2, [])


def test_a_missing_rank_file_is_reported_where_the_engine_is_named(repository):
    folder = engine_model(repository, tp=12)
    (folder / "rank1.engine").unlink()  # rank11.engine must not pass for it
    [problem] = read(repository)[1]
    assert problem.severity is Severity.ABSENT
    assert (problem.file, problem.line) == (f"{repository}/tensorrt_llm/config.pbtxt", 3)
    assert "no rank1.engine" in problem.message


def test_a_relative_engine_path_starts_at_the_workdir(repository, tmp_path):
    samples.engine(tmp_path / "e", tp=2)
    model(repository, "m", 'backend: "tensorrtllm"\n' + parameters(gpt_model_path="e"))
    assert read(repository, workdir=str(tmp_path))[0]["m"].parallelism.size == 2
    [problem] = read(repository, workdir=str(repository))[1]
    assert problem.severity is Severity.ABSENT


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        ('{"pretrained_config": ', Severity.ERROR),
        ('{"a_later_format": {}}', Severity.NOTE),
        ('{"builder_config": {"tensor_parallel": "two"}}', Severity.NOTE),
        ('{"builder_config": {"tensor_parallel": 1000000000}}', Severity.NOTE),
        ("[" * 200_000, Severity.NOTE),
    ],
    ids=range(5),
)
def test_only_an_engine_config_that_is_surely_broken_is_refused(repository, text, severity):
    folder = engine_model(repository)
    (folder / "config.json").write_text(text)
    models, [problem] = read(repository)
    assert (problem.severity, problem.file) == (severity, f"{folder}/config.json")
    assert models["tensorrt_llm"].parallelism is None


@pytest.mark.parametrize(
    "line",
    [
        "max_batch_size: ${x}",
        "dynamic_batching { preferred_batch_size: [ ${x} ] }",
        'backend: "${x}"',
        parameters(tokenizer_dir="${x}"),
        parameters(gpt_model_path="${x}"),
        parameters(gpt_model_path="${x}/1-gpu"),
    ],
)
def test_a_fatal_placeholder_is_refused_with_its_line(repository, line):
    path = model(repository, "m", f'name: "m"\n{line}')
    [problem] = read(repository)[1]
    assert (problem.severity, problem.file, problem.line) == (Severity.ERROR, str(path), 2)
    assert problem.message.startswith("${x} is not filled in")


def test_harmless_placeholders_pass(repository):
    unset = dict.fromkeys(["tokenizer_dir", "gpu_device_ids", "participant_ids", "other"], "${x}")
    engine_model(repository, **unset)
    model(repository, "preprocessing", parameters(tokenizer_dir="/t", gpt_model_path="${x}"))
    model(repository, "commented", "# max_batch_size: ${x}")
    models, problems = read(repository)
    assert problems == []
    assert [name for name, found in models.items() if found.kind == "engine"] == ["tensorrt_llm"]
    assert models["tensorrt_llm"].device_ids is None


def test_an_encoder_needs_no_decoder(repository, tmp_path):
    paths = parameters(gpt_model_path="${x}", encoder_model_path=samples.engine(tmp_path / "e", 2))
    model(repository, "m", f'backend: "tensorrtllm"\n{paths}')
    models, problems = read(repository)
    assert (models["m"].parallelism.size, problems) == (2, [])


def test_both_engines_of_an_encoder_decoder_must_be_whole(repository, tmp_path):
    encoder = samples.engine(tmp_path / "e", 2)
    engine_model(repository, tp=2, encoder_model_path=encoder)
    assert read(repository)[1] == []
    (encoder / "rank1.engine").unlink()
    [problem] = read(repository)[1]
    assert (problem.severity, problem.line) == (Severity.ABSENT, 4)
    assert problem.message.startswith(f"encoder_model_path: {encoder} has no rank1.engine")


def test_the_llm_api_model_is_sized_by_its_latest_model_yaml(repository):
    options = llmapi_model(repository, tp=2)
    later = options.parent.parent / "10"
    later.mkdir()
    (later / "model.yaml").write_text("tensor_parallel_size: &n 2\npipeline_parallel_size: *n\n")
    found = read(repository)[0]["tensorrt_llm"]
    assert (found.kind, found.parallelism.size) == ("llmapi", 4)


def test_someone_elses_model_yaml_is_not_the_llm_api(repository):
    (model(repository, "m").parent / "1/model.yaml").write_text("threshold: 0.5")
    models, problems = read(repository)
    assert (models["m"].kind, problems) == ("other", [])


@pytest.mark.parametrize("text", ["a: [", "[" * 100_000, "a: \0", "#" * 2**20], ids=range(4))
def test_a_model_yaml_that_cant_be_read_is_a_note(repository, text):
    llmapi_model(repository).write_text(text)
    models, [problem] = read(repository)
    assert (models["tensorrt_llm"].kind, problem.severity) == ("llmapi", Severity.NOTE)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text("input [ {"),
        lambda path: path.write_bytes(b" " * 2**21),
        lambda path: path.write_bytes(b"\xff\xfe\0"),
        os.mkfifo,
    ],
)
def test_a_config_that_cant_be_read_is_a_note(repository, spoil):
    path = model(repository, "m")
    path.unlink()
    spoil(path)
    models, [problem] = read(repository)
    assert (problem.severity, problem.file) == (Severity.NOTE, str(path))
    assert models["m"].kind == "unreadable"


def test_an_empty_repository_looks_like_a_missing_mount(repository):
    (repository / ".git").mkdir(parents=True)
    assert [problem.severity for problem in read(repository)[1]] == [Severity.ABSENT]
    assert read(repository, may_be_empty=True) == ({}, [])


def test_a_models_own_folder_is_not_a_repository(repository):
    [problem] = read(model(repository, "m").parent)[1]
    assert problem.severity is Severity.ERROR
    assert "one model, not a repository" in problem.message


def test_only_the_models_that_will_load_are_read(repository):
    samples.ensemble(repository, "step")
    model(repository, "step")
    model(repository, "unused", "max_batch_size: ${x}")
    models, problems = read(repository, only=("ensemble",))
    assert (list(models), problems) == (["ensemble", "step"], [])


def test_a_named_config_replaces_the_usual_one(repository):
    configs = model(repository, "m", "max_batch_size: ${x}").parent / "configs"
    configs.mkdir()
    (configs / "h100.pbtxt").write_text("max_batch_size: 8")
    assert read(repository, config_name="h100")[1] == []


@pytest.mark.parametrize(
    ("more", "extra"),
    [
        ('input { name: "image" optional: true }', {}),
        ('input { name: "bad_words" }', {"bad_words": ""}),
        ('input { name: "image" }', None),
    ],
)
def test_one_token_is_asked_for_only_if_every_required_input_is_known(repository, more, extra):
    samples.ensemble(repository, inputs=f"{samples.TEXT_INPUTS} {more}")
    body = read(repository)[0]["ensemble"].one_token
    if extra is None:
        assert body is None
    else:
        assert json.loads(body) == {"text_input": "Hello", "max_tokens": 1, **extra}

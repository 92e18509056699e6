"""Small model repositories in TensorRT-LLM's formats. No engine in them can run."""

import json

TEXT_INPUTS = 'input [ { name: "text_input" }, { name: "max_tokens" } ]'


def parameters(**values):
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in values.items()
    )


def model(repository, name, config='backend: "python"\n'):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    (repository / name / "config.pbtxt").write_text(config)
    return repository / name / "config.pbtxt"


def engine(folder, tp=1, pp=1, cp=1):
    folder.mkdir(parents=True, exist_ok=True)
    mapping = {"tp_size": tp, "pp_size": pp, "cp_size": cp}
    text = json.dumps({"pretrained_config": {"mapping": mapping}}, indent=1)  # tp is on line 4
    (folder / "config.json").write_text(text)
    for rank in range(tp * pp * cp):
        (folder / f"rank{rank}.engine").touch()
    return folder


def engine_model(repository, name="tensorrt_llm", *, tp=1, pp=1, cp=1, count=1, **more):
    """The count is on line 2, gpt_model_path on 3, and `more` follows. Returns the engine."""
    folder = engine(repository.parent / f"{repository.name}-{name}-engine", tp, pp, cp)
    head = f'backend: "tensorrtllm"\ninstance_group [ {{ count: {count} kind: KIND_CPU }} ]\n'
    model(repository, name, head + parameters(gpt_model_path=folder, **more))
    return folder


def llmapi_model(repository, *, tp=1, count=1, **more):
    """The count is on line 2."""
    config = (
        f'backend: "python"\ninstance_group [ {{ count: {count} }} ]\n'
        'input [ { name: "text_input" }, { name: "sampling_param_max_tokens" optional: true } ]\n'
    )
    options = model(repository, "tensorrt_llm", config + parameters(**more)).parent / "1/model.yaml"
    options.write_text(f"model: org/name\ntensor_parallel_size: {tp}\ntriton_config: {{}}\n")
    return options


def ensemble(repository, *steps, inputs=TEXT_INPUTS):
    listed = ", ".join(f'{{ model_name: "{step}" }}' for step in steps)
    config = f'platform: "ensemble"\n{inputs}\nensemble_scheduling {{ step [ {listed} ] }}\n'
    model(repository, "ensemble", config)

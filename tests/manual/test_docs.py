"""The manual's commands and snippets run, and its links, flags and names exist."""

import ast
import builtins
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import io
import keyword
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT, make_short_config, run_python
from sync_scripts import SCRIPTS

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
CURRENT_PAGES = [page for page in PAGES if page.stem != "changelog"]  # it lists removed names
PRODUCT_SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("docs/**/*.py")]
TEST_SOURCES = [path for path in ROOT.glob("tests/**/*.py") if path.name != "test_docs.py"]
SOURCES = PRODUCT_SOURCES + TEST_SOURCES
PAGES_ABOUT_TESTS = {"development", "results", "speed", "streaming"}

# Flags of torchrun, git, pip and argparse.
EXTERNAL_FLAGS = {"--nproc-per-node", "--nnodes", "--node-rank", "--master-addr"}
EXTERNAL_FLAGS |= {"--no-index", "--index-url", "--help"}
# Names that the manual uses and that another library, tool or the user defines.
EXTERNAL_NAMES = {
    "torchrun",
    "nohup",
    "fork",
    "RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "wandb.log",
    "NormalizeObservation",
}
EXTERNAL_NAMES |= {"info_is_success", "info_is_success_max", "info_is_success_present", "info_cost_sum"}
# A command that contains the key is skipped unless the package is installed.
OPTIONAL_PACKAGES = {
    "HalfCheetah": "mujoco",
    "LunarLander": "Box2D",
    ":atari": "ale_py",
    ":make_atari": "ale_py",
    ":mario": "nes_py",
}
SHORT_RUN_FLAGS = shlex.split("--total-timesteps 64 --num-envs 2 --num-steps 8 --num-workers 0 --eval-episodes 1")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def find_page_scripts(page):
    """Return [script name] for an algorithm's page, and [] for any other page."""
    return [name for name in SCRIPTS if name.partition("_")[0] == page.stem]


# ---- Commands and snippets ----


@pytest.fixture
def short_runs(monkeypatch):
    """Reduce the step count of every run and disable workers. Other hyperparameters are kept."""

    def shorten_runs(script):
        validate_config = script.validate_config

        def shorten_config(config):
            if not config.resume:
                short_config = make_short_config(script)
                for name in {"num_steps", "learning_starts", "num_envs", "batch_size"} & vars(config).keys():
                    setattr(config, name, short_config[name])
            config.total_timesteps = 64 if config.resume else 32
            config.num_workers = 0
            config.eval_max_steps = 5
            config.eval_episodes = 2
            config.log_interval = 16
            if config.env in ("CartPole-v1", "Pendulum-v1"):
                config.env_kwargs |= {"max_episode_steps": 5}
            validate_config(config)

        monkeypatch.setattr(script, "validate_config", shorten_config)

    for name in SCRIPTS:
        shorten_runs(importlib.import_module(name))


def split_command(command):
    """Return the command's argv, with the project's files as absolute paths."""
    is_project_path = re.compile(r"docs/|tests/|\w+\.py").match
    return [str(ROOT / word) if is_project_path(word) else word for word in shlex.split(command)]


def is_runnable(command):
    if "-m pytest" in command:
        return False
    packages = [package for marker, package in OPTIONAL_PACKAGES.items() if marker in command]
    return all(importlib.util.find_spec(package) for package in packages)


def run_command(command, monkeypatch):
    launcher, program, *arguments = split_command(command)
    name = Path(program).stem
    if launcher == "torchrun":
        if os.name == "posix":
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            assert "saved in" in run_python(*torchrun, program, *arguments, *SHORT_RUN_FLAGS)
        return
    assert launcher == "python"
    if name == "simulated_gpu":
        assert "| sim |" in run_python(program, *arguments, *SHORT_RUN_FLAGS)
    elif name == "minimal" or name.startswith("lesson"):
        assert arguments == ["--cuda"]  # test_lessons.py runs them with this flag
        assert Path(program).exists()
    else:
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        if name in SCRIPTS:
            importlib.import_module(name).main()
        else:
            runpy.run_path(program, run_name="__main__")
        assert list(Path("runs").glob("*/checkpoint.pt"))


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "sh")], ids=get_page_id)
def test_shell_commands_run(page, short_runs, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    for line in filter(is_runnable, lines):
        run_command(line.rpartition("&&")[2], monkeypatch)  # .ci/run covers the installation


SNIPPETS = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(read_code_blocks(page, "python"))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_python_snippets_run(code, short_runs):
    namespace = {"__name__": "__main__"}
    exec(code.replace("range(5_000)", "range(510)"), namespace)
    if "replay" in namespace:  # the custom training loop writes no run directory
        assert namespace["metrics"]["critic_loss"].isfinite()
    else:
        assert list(Path("runs").glob("*/eval.json"))


# ---- Links ----


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(path), target


def test_readme_links_every_page():
    pages = [page for page in PAGES if page != README and page.stem != "solutions"]
    assert [page for page in pages if f"({get_page_id(page)})" not in read_prose(README)] == []


def test_example_index_links_every_example():
    index = read_prose(ROOT / "docs/examples/README.md")
    examples = ROOT.glob("docs/examples/*.py")
    assert [path.name for path in examples if f"]({path.name})" not in index] == []


# ---- Flags ----


def find_flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", text))


@functools.cache
def list_program_flags(name):
    """Return the flags of a program, from its Config, its --help or its string literals."""
    if name.startswith("lesson"):
        name = "minimal"  # the lessons use its argument parser
    path = next(path for path in SOURCES if path.stem == name)
    if path in TEST_SOURCES or name == "minimal":
        return set(re.findall(r'"(--[a-z-]+)"', path.read_text("utf-8")))
    module = importlib.import_module(name)
    if hasattr(module, "Config"):
        flags = {"--eval", "--paper", "--env-id"}
        for field in dataclasses.fields(module.Config):
            option = field.name.replace("_", "-")
            flags |= {f"--{option}", f"--no-{option}"}
        return flags
    with contextlib.redirect_stdout(io.StringIO()) as help_text, pytest.raises(SystemExit):
        module.main(["--help"])
    return find_flags(" ".join(re.findall(r"(?m)^  (--.*?)(?:  |$)", help_text.getvalue())))


@functools.cache
def list_project_flags():
    pattern = re.compile(r"ArgumentParser\(|kind=Config|addoption")
    programs = [path.stem for path in SOURCES if pattern.search(path.read_text("utf-8"))]
    return set().union(*map(list_program_flags, programs))


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=get_page_id)
def test_command_flags_belong_to_program(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    command_pattern = r"(?m)(?:^|[ `])(?:tests/tools/simulated_gpu.py )?([\w/]+)\.py ([^`\n]*)"
    for program, arguments in re.findall(command_pattern, text):
        arguments = re.split(r"  +(?=[a-z])| -- ", arguments)[0]  # drop a trailing description
        flags = find_flags(re.sub(r'"[^"]*"', "", arguments)) - EXTERNAL_FLAGS
        if flags:
            assert flags <= list_program_flags(Path(program).name), program


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=get_page_id)
def test_mentioned_flags_exist(page):
    """An algorithm's page may mention only the flags of its own script."""
    scripts = find_page_scripts(page)
    known_flags = list_program_flags(*scripts) if scripts else list_project_flags()
    assert find_flags(page.read_text("utf-8")) - known_flags - EXTERNAL_FLAGS == set()


# ---- Names ----


@functools.cache
def collect_code_names(source):
    """Return the identifiers in source, and the string literals that are one identifier.

    The literals cover dictionary keys and metric names. Comments, docstrings and the words of a
    message are excluded, so a stale mention does not keep a removed name valid.
    """
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.alias(name=name):
                names.add(name)
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
                names.add(name)
            case ast.keyword(arg=str(name)):
                names.add(name)
            case ast.Constant(value=str(text)) if text.isidentifier() and node not in docstrings:
                names.add(text)
    return names


def collect_page_names(page):
    """Return the names that page may mention."""
    sources = SOURCES if page.stem in PAGES_ABOUT_TESTS else PRODUCT_SOURCES
    if scripts := find_page_scripts(page):
        sources = [path for path in sources if path.stem in (*scripts, "minimal")]
    names = {path.stem for path in sources}
    for source in [path.read_text("utf-8") for path in sources] + read_code_blocks(page, "python"):
        names |= collect_code_names(source)
    return names | set(dir(builtins)) | set(keyword.kwlist)


def find_script_classes(name):
    attributes = [getattr(importlib.import_module(script), name, None) for script in SCRIPTS]
    return [attribute for attribute in attributes if isinstance(attribute, type)]


def is_defined(dotted_name, known_names):
    owner, _, member = dotted_name.partition(".")
    if member and owner in ("torch", "multiprocessing"):
        return hasattr(importlib.import_module(owner), member.partition(".")[0])
    if member and (classes := find_script_classes(owner)):
        return any(hasattr(cls, member) or member in getattr(cls, "__dataclass_fields__", ()) for cls in classes)
    return set(dotted_name.split(".")) <= known_names


def test_code_names_exclude_comments_docstrings_and_messages():
    source = '''
def compute_loss(batch):  # in_comment
    """in_docstring"""
    print("see in_message")
    return {"value_loss": batch.reward}
'''
    assert collect_code_names(source) == {"compute_loss", "batch", "print", "value_loss", "reward"}


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=get_page_id)
def test_mentioned_names_exist(page):
    text = read_prose(page).partition("## Coming from")[0]  # that section has other libraries' names
    mentions = re.findall(r"`([A-Za-z_][\w.]*)(?:\([^`]*\))?`", text)
    names = {name for name in mentions if not re.search(r"\.(py|pt|json|csv|png|txt|toml)$", name)}
    known_names = collect_page_names(page)
    assert {name for name in names - EXTERNAL_NAMES if not is_defined(name, known_names)} == set()


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=get_page_id)
def test_mentioned_files_exist(page):
    paths = re.findall(r"`((?:tests|docs|\.ci)/[\w./-]*|[\w/]+\.py)`", read_prose(page))
    source_names = {path.name for path in SOURCES}
    assert [path for path in paths if not (ROOT / path).exists() and path not in source_names] == []

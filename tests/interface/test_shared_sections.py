"""The five scripts repeat each other exactly, and tests/tools/sync_scripts.py keeps them so."""

import importlib
import inspect
import shutil
from pathlib import Path

import pytest
from sync_scripts import ROOT, SCRIPTS, read_shared_sections, sync_scripts

ON_POLICY_DEFINITIONS = [
    "mlp",
    "CategoricalDistribution",
    "DiagGaussianDistribution",
    "MixedDistribution",
    "Actor",
    "compute_advantages",
    "explained_variance",
]
OFF_POLICY_DEFINITIONS = ["compute_td_target", "polyak_update", "step_optimizer"]
ACTOR_CRITIC_DEFINITIONS = ["mlp", "EnsembleLinear", "CriticEnsemble", "critic_loss"]


def test_shared_sections_are_identical(script):
    sections = read_shared_sections(Path(script.__file__))
    for other_name in SCRIPTS:
        other_sections = read_shared_sections(ROOT / f"{other_name}.py")
        common_names = sections.keys() & other_sections.keys()
        assert common_names >= {"Device", "Vectorized envs", "Run", "Checkpoints"}
        for name in common_names:
            assert sections[name] == other_sections[name], "run python tests/tools/sync_scripts.py EDITED.py"


@pytest.mark.parametrize(
    "first_name, second_name, definition_names",
    [
        ("ppo", "a2c_multiprocess", ON_POLICY_DEFINITIONS),
        ("sac", "ddpg", OFF_POLICY_DEFINITIONS + ACTOR_CRITIC_DEFINITIONS),
        ("sac", "dqn", OFF_POLICY_DEFINITIONS),
    ],
)
def test_definitions_that_two_algorithms_share_are_identical(first_name, second_name, definition_names):
    first = importlib.import_module(first_name)
    second = importlib.import_module(second_name)
    for name in definition_names:
        assert inspect.getsource(getattr(first, name)) == inspect.getsource(getattr(second, name))


def insert_comment(source):
    # The backslash would be a group reference if it reached re.sub() as a template.
    return source.replace("class ReplayBuffer:", "# An edit with \\1.\nclass ReplayBuffer:")


def test_sync_scripts_copies_an_edit_only_to_scripts_with_that_section(tmp_path):
    for name in SCRIPTS:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    edited_path = tmp_path / "sac.py"
    edited_path.write_text(insert_comment(edited_path.read_text("utf-8")), "utf-8")

    changed_paths = sync_scripts(edited_path)

    assert sorted(path.name for path in changed_paths) == ["ddpg.py", "dqn.py"]
    for path in changed_paths:
        assert path.read_text("utf-8") == insert_comment((ROOT / path.name).read_text("utf-8"))

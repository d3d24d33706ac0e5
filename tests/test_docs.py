import inspect
import pathlib
import pydoc
import re
import shutil
import subprocess
import sys

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_qext
from scripts import reference

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
AGENTS = [each for each in vars(sb3_qext).values() if inspect.isclass(each) and issubclass(each, BaseAlgorithm)]
MAX_STEPS = 1_200


def read(path):
    return path.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def legal_actions(model):
    return {"action_masks": [True] * model.action_space.n} if getattr(model.policy, "needs_masks", False) else {}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    def shortened(match):
        return f".learn({min(int(match[1]), MAX_STEPS)}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    namespace = {"__name__": "example"}
    for code in examples(page):  # they hold their own assertions
        exec(compile(re.sub(r"\.learn\((\d[\d_]*)", shortened, code), page.name, "exec"), namespace)
    for model in (each for each in namespace.values() if isinstance(each, BaseAlgorithm)):
        action, _ = model.predict(model.observation_space.sample(), **legal_actions(model))
        assert model.action_space.contains(action)
        assert all(weights.isfinite().all() for weights in model.policy.parameters())


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings. The site's own are checked when it is built."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def is_sound(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"(?:\]\(|<img src=\")(?!https?:)([^)\"]+)", prose(page))
    assert [link for link in links if not is_sound(link)] == []


def test_the_navigation_lists_every_page_once():
    listed = re.findall(r": (\S+\.md)$", read(ROOT / "mkdocs.yml"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])


def test_the_site_builds_and_a_broken_anchor_fails_it(tmp_path):
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)

    def build():
        command = [sys.executable, "-m", "zensical", "build", "--strict"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    result = build()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "TicTacToe" in read(tmp_path / "site/examples/index.html")

    with open(tmp_path / "docs/index.md", "a", encoding="utf-8") as page:
        page.write("\n[A link](tutorial.md#no-such-heading)\n")
    result = build()
    assert result.returncode != 0
    assert "anchor does not exist" in result.stdout + result.stderr


def test_the_generated_parts_are_up_to_date():
    assert [page.name for page in reference.outdated_pages()] == [], "Run scripts/docs."


def test_every_public_name_and_every_example_is_in_the_manual():
    documented = {match[3].split()[0] for page in PAGES for match in reference.GENERATED.finditer(read(page))}
    assert set(sb3_qext.__all__) - documented == {"envs"}
    shown = re.findall(r'--8<-- "examples/(.*)"', read(ROOT / "docs/examples.md"))
    assert sorted(shown) == sorted(script.name for script in (ROOT / "examples").glob("*.py"))


def test_an_undocumented_argument_is_an_error():
    def function(described, forgotten):
        """:param described: Has a meaning"""

    with pytest.raises(ValueError, match=r"\['forgotten'\]"):
        reference.table(function)


def test_a_table_has_the_defaults_of_the_preset():
    assert "| `prioritized_replay` | `True` |" in reference.table(sb3_qext.Rainbow)
    assert "| `prioritized_replay` | `False` |" in reference.table(sb3_qext.DQN)


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.__name__)
def test_help_describes_the_arguments_of_an_agent_and_no_others(agent):
    shown = pydoc.render_doc(agent, renderer=pydoc.plaintext)
    constructor = re.search(r"^ \|  __init__\(.*?(?=^ \|  \w)", shown, re.DOTALL | re.MULTILINE)[0]
    assert re.findall(r":param (\w+):", constructor) == list(inspect.signature(agent).parameters)


def test_the_q_learners_describe_an_argument_that_they_share_in_the_same_words():
    discrete, qtopt, pcl = map(reference.descriptions, (sb3_qext.DQN, sb3_qext.QTOpt, sb3_qext.PCL))

    def differences(first, second):
        return {name for name in first.keys() & second.keys() if first[name] != second[name]}

    assert differences(discrete, qtopt) == {
        "policy_kwargs",
        "target_mode",
        "loss",
        "batch_size",
        "train_freq",
        "gradient_steps",
        "n_steps",
        "tau",
        "target_update_interval",
        "mixed_precision",
    }
    assert differences(qtopt, pcl) == {"batch_size", "n_steps"}

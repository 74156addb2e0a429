"""The links, paths, commands and settings that the docs cite exist."""

import ast
import json
import re
import shlex
import tomllib

import pytest

from livesub.cli.arguments import create_parser
from livesub.config.settings import Settings
from tests.support.markdown import CODE_BLOCK, ROOT, read_code_blocks, split_commands

PAGES = sorted(
    str(path.relative_to(ROOT)) for glob in ("*.md", "docs/*.md", "calibration/*.md") for path in ROOT.glob(glob)
)
MANUAL_PAGES = [page for page in PAGES if page != "CHANGELOG.md"]  # The changelog also cites removed names.
SOURCE_ROOTS = (ROOT, ROOT / "services/livesub")
SYNTAX_CHECKERS = {"python": ast.parse, "json": json.loads, "toml": tomllib.loads}


def read_prose(path):
    return CODE_BLOCK.sub("", path.read_text())


def list_anchors(path):
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    path = ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(path)):
        target_path = path.parent / target if target else path
        assert target_path.exists(), target
        assert not anchor or anchor in list_anchors(target_path), f"{target}#{anchor}"


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\]\(([^)#]+\.md)", (ROOT / "README.md").read_text()))
    assert linked_pages == set(PAGES) - {"README.md"}


@pytest.mark.parametrize("page", MANUAL_PAGES)
def test_cited_paths_modules_and_make_targets_exist(page):
    text = (ROOT / page).read_text()
    for path in re.findall(r"(?<![\w./-])\w+/[\w./-]*", text):
        roots = [root for root in SOURCE_ROOTS if (root / path.partition("/")[0]).is_dir()]
        if roots or path.endswith(".py"):
            assert any((root / path.rstrip(".")).exists() for root in roots), path
    for module in re.findall(r"python -m ([\w.]+)", text):
        module_path = ROOT / module.replace(".", "/")
        assert module_path.with_suffix(".py").exists() or (module_path / "__main__.py").exists(), module
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize("page", MANUAL_PAGES)
def test_code_blocks_and_livesub_commands_parse(page):
    for language, code in read_code_blocks(page):
        if language in SYNTAX_CHECKERS:
            SYNTAX_CHECKERS[language](code)
        elif language == "sh":
            for command in split_commands(code):
                if command.startswith("livesub "):
                    create_parser().parse_args(shlex.split(command, comments=True)[1:])


def test_every_setting_is_documented():
    text = (ROOT / "docs/usage.md").read_text() + (ROOT / "docs/security.md").read_text()
    names = {field.alias or name for name, field in Settings.model_fields.items()}
    assert names <= set(re.findall(r"`-*(\w+)", text))

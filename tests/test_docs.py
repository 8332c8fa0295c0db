"""The Python examples of the README and of docs/ run, each page's in one namespace, and the links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest

import convolt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_example(blocks):
    namespace = {"__name__": "example"}
    try:
        for block in blocks:
            exec(block, namespace)
    except (convolt.DeviceError, convolt.MissingExtraError) as error:
        if "webgpu" not in str(error).lower():
            raise
        pytest.skip(str(error))
    except ModuleNotFoundError as error:
        if not error.name.startswith(("onnx", "diffusers")):
            raise
        pytest.skip(str(error))
    finally:
        if "convolt.torch" in sys.modules:
            convolt.torch.disable()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    placed = ("\n" * text.count("\n", 0, block.start(1)) + block[1] for block in BLOCK.finditer(text))
    run_example(compile(source, str(page), "exec") for source in placed)


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", BLOCK.sub("", page.read_text()))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in convolt.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_tests_and_source_have_the_same_folders():
    tested = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    source = {path.parent.relative_to(ROOT / "src/convolt") for path in (ROOT / "src/convolt").rglob("__init__.py")}
    assert {folder.parts[0] for folder in tested - source} == {"released", "support"}
    assert {folder.parts[:1] for folder in source} <= {folder.parts[:1] for folder in tested}


def test_the_architecture_page_names_only_files_and_folders_that_exist():
    present = {f"{path}{'/' * path.is_dir()}" for folder in ("src", "tests") for path in (ROOT / folder).rglob("*")}
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    real = set(named) - {"x_kernel.py", "x_plan.py", "tests/"}
    assert real and [name for name in real if not any(path.endswith(f"/{name}") for path in present)] == []

"""`--model`, on projects as they are laid out, and what `inspect` names."""

import sys
from pathlib import Path

import pytest
from torch import nn

import camotta
from camotta.inspection import _shortened
from camotta.models.factories import build_model

NET = """
from torch import nn
def build(width=WIDTH, *, bias=True):
    return nn.Linear(1, width, bias)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield write
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ("lib", "net", "parts", "shared_parts"):
            del sys.modules[name]


@pytest.mark.parametrize("top", ["", "Some-Net/"])
@pytest.mark.parametrize("package", [False, True])
@pytest.mark.parametrize(
    ("file", "line", "other"),
    [
        ("lib/net.py", "from parts import WIDTH", "lib/parts.py"),
        ("lib/net.py", "from .parts import WIDTH", "lib/parts.py"),
        ("lib/net.py", "from lib.parts import WIDTH", "lib/parts.py"),
        ("lib/lib.py", "from lib import parts; WIDTH = parts.WIDTH", "lib/parts.py"),
        ("lib/deep/net.py", "from ..parts import WIDTH", "lib/parts.py"),
        ("lib/net.py", "from shared_parts import WIDTH", "shared_parts.py"),
        ("torch/net.py", "from parts import WIDTH", "torch/parts.py"),
    ],
)
def test_a_file_finds_what_it_imports(project, top, package, file, line, other):
    project({top + file: line + NET, top + other: "WIDTH = 7"})
    project({f"{top}lib/__init__.py": ""} if package else {})
    assert build_model(f"{top}{file}:build").out_features == 7


def test_a_file_that_cannot_be_imported_gets_its_module_form(project):
    project({"lib/net.py": "import absent_part", "lib/json.py": "WIDTH = 1" + NET})
    with pytest.raises(ImportError, match=r"absent_part.*--model lib\.net:FACTORY"):
        build_model("lib/net.py:build")
    with pytest.raises(ImportError, match=r"name is taken.*--model lib\.json:FACTORY"):
        build_model("lib/json.py:build")
    assert build_model("lib.json:build").out_features == 1


def test_a_factory_takes_literals_and_nothing_that_runs(project):
    project({"net.py": "WIDTH = 1" + NET})
    model = build_model("net.py:build(3, bias=False)")
    assert (model.out_features, model.bias) == (3, None)
    assert build_model("torch:nn.Conv2d(1, 1, (3, 5), padding='same')").kernel_size == (3, 5)
    assert build_model(f"torch.nn:Identity('C:/a.py:b(', {{'k': '{'x' * 300}'}})")
    for arguments in ("(open('made', 'w'))", "(wide)", "(1)(2)", "(1", "(**{})", "(a=1, a=2)"):
        with pytest.raises(ValueError, match="must be Python literals"):
            build_model(f"net:build{arguments}")
    assert not Path("made").exists()
    with pytest.raises(TypeError, match=r"'depth'. It is build\(width=1, \*, bias=True\)"):
        build_model("net:build(depth=2)")


def test_inspect_names_the_parameters_that_move(model, noisy, unguided, capsys):
    found = camotta.inspect(model, noisy)
    module = camotta.Adapter(model, config=camotta.Config(precision="float32")).export(noisy[:1], 1)
    (copy,) = (each for each in module.modules() if isinstance(each, type(model)))
    moved = [n for n, p in model.named_parameters() if not p.equal(copy.get_parameter(n))]
    assert found["parameters"].split(", ") == moved
    assert found["fit only"] == "decoder.1.weight, decoder.1.bias"
    assert "stages.2.1.bias" in capsys.readouterr().out


def test_many_names_are_shortened_without_loss():
    blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(1), nn.PReLU()) for _ in range(12)))
    names = [*dict(blocks.named_parameters("blocks")), "scale", "blocks.20.1.weight"]
    assert _shortened(names) == [
        "blocks.{0..11}.0.{weight,bias}",
        "blocks.{0,1,2,3,4,5,6,7,8,9,10,11,20}.1.weight",
        "scale",
    ]

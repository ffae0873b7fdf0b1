"""Behavior that depends on features of Python 3.14 and 3.15, and of current libraries."""

import dataclasses
import gc
import sys
import textwrap
import types
import weakref

import httpx2
import huggingface_hub
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory
from networks import Wrapped

import camotta
from camotta.cli import main
from camotta.isolation.capture import has_company
from camotta.resuming.descriptions import of_method

UNGUIDED_CONFIG = camotta.Config(guide=None)
needs_python_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def define_function(source):
    namespace = {"__name__": "user_code", "torch": torch, "Alias": list[int]}
    exec(textwrap.dedent(source), namespace)
    return namespace["function"]


class CountingDetector(Wrapped):
    def forward(self, image):
        self.state["call_count"].add_(1)
        return self.state["gain"] * self.inner(image)


@pytest.mark.parametrize(
    "expression",
    [
        "types.MappingProxyType",
        pytest.param("frozendict", marks=needs_python_3_15),
        pytest.param("type('State', (frozendict,), {})", marks=needs_python_3_15),
    ],
)
def test_adapt_copies_and_tracks_tensors_in_an_immutable_mapping(model, noisy, expression):
    detector = CountingDetector(model, None)
    state = {"call_count": torch.zeros(()), "gain": torch.ones(())}
    detector.state = eval(expression, {"types": types})(state)
    adapter = camotta.Adapter(detector, config=UNGUIDED_CONFIG)
    adapter(noisy, 0)
    state["gain"].fill_(2)
    torch.testing.assert_close(adapter(noisy, 0), (2 * model(noisy)).sigmoid())
    assert state["call_count"] == 0


@needs_python_3_15
def test_lazy_import_in_forward_gives_the_mask_of_an_eager_import(model, noisy):
    source = """
        {0}import colorsys
        {0}from math import pi
        lazy import uninstalled_package

        def function(model, image):
            if len(image) < 0:
                return colorsys, pi, uninstalled_package
            return model(image)
    """
    eager_source = source.format("").replace(", uninstalled_package", "")
    masks = [
        camotta.adapt(model, noisy, 1, host=camotta.Host(forward=forward), config=UNGUIDED_CONFIG)
        for forward in map(define_function, (eager_source, source.format("lazy ")))
    ]
    assert torch.equal(*masks)


@needs_python_3_15
def test_method_description_is_the_same_once_a_lazy_import_is_resolved():
    function = define_function("lazy from math import pi\ndef function(): return pi")
    expected_description = of_method(function)
    function()
    assert of_method(function) == expected_description


PLAIN_METHOD = """
    def function(photo, iters, scale=2.5):
        kind = float
        def normalize(value):
            return value / 255 if scale > 1.5 else None
        class Options:
            gain = 0.5
        for _ in range(iters):
            photo = normalize(photo) * Options.gain
        return photo, kind
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same_code"),
    [
        ("2.5):\n", "2.5):\n        'A docstring.'\n", True),
        ("(value):\n", "(value):\n            'A docstring.'\n", True),
        ("Options:\n", "Options:\n            'A docstring.'\n", True),
        ("(photo, iters,", "(photo: torch.Tensor, iters: int,", True),
        ("(value):", "(value: Alias) -> torch.Tensor:", True),
        ("(value):", "(value: kind):", True),
        ("gain = 0.5", "gain: float = 0.5", True),
        ("kind = float", "# A comment.\n        kind: type = float", True),
        ("255", "256", False),
        ("> 1.5", ">= 1.5", False),
        ("0.5", "0.25", False),
        (") * Options", ") + Options", False),
        ("        return photo,", "            return photo,", False),
        ("kind = float", "kind = int", False),
    ],
)
def test_method_description_changes_only_with_behavior(old, new, is_same_code):
    assert old in PLAIN_METHOD
    original, edited = (
        {name: str(value) for name, value in of_method(define_function(source)).items()}
        for source in (PLAIN_METHOD, PLAIN_METHOD.replace(old, new))
    )
    assert (original == edited) == is_same_code


def test_thread_check_does_not_keep_its_callers_locals_alive():
    def call_with_local():
        local = torch.zeros(1)
        has_company()
        return weakref.ref(local)

    gc.disable()
    try:
        assert call_with_local()() is None
    finally:
        gc.enable()


def test_exported_program_gives_its_own_prediction_and_adapts(model, noisy):
    module = torch.export.export(model, (noisy[:1],)).module()
    torch.testing.assert_close(camotta.adapt(module, noisy, 0), model(noisy).sigmoid())
    result = camotta.Adapter(module, config=UNGUIDED_CONFIG).run(noisy, 1)
    assert result.mask.isfinite().all() and not torch.allclose(result.mask, model(noisy).sigmoid())
    with pytest.raises(camotta.HostError, match=r"torch\.export\.unflatten"):
        camotta.adapt(module, noisy, 1, config=camotta.Config.paper())


def test_adapt_copies_a_dict_whose_keys_hash_by_attribute(model, noisy):
    @dataclasses.dataclass(frozen=True)
    class Key:
        name: str

    detector = Wrapped(model, lambda logits: logits * detector.gains[Key("final")])
    detector.gains = {Key("final"): 2.0}
    torch.testing.assert_close(camotta.adapt(detector, noisy, 0), (2 * model(noisy)).sigmoid())


def test_unflattened_program_takes_optimizer_steps(model, noisy):
    module = torch.export.unflatten(torch.export.export(model, (noisy[:1],)))
    result = camotta.Adapter(module, config=UNGUIDED_CONFIG).run(noisy[:1], 1)
    assert result.losses["stages"].shape == (1, 3)


@pytest.fixture
def interrupted_downloads(tmp_path, monkeypatch):
    """A mocked hub with an empty cache, whose every response body ends early."""

    def stream_body():
        yield b"partial"
        raise httpx2.RemoteProtocolError("peer closed connection")

    def respond(request):
        headers = {"etag": "a" * 64, "x-repo-commit": "b" * 40, "content-length": "1000"}
        return httpx2.Response(
            200, headers=headers, content=b"" if request.method == "HEAD" else stream_body()
        )

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(respond))
    )
    yield
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("source", [None, "lab/sfnet"])
def test_interrupted_download_raises_os_error(interrupted_downloads, source):
    with pytest.raises(OSError, match=r"Hugging Face hub.*peer closed connection"):
        camotta.SFNet.from_pretrained(source)


def test_predict_command_reports_an_interrupted_download(interrupted_downloads, folder, capsys):
    assert main(["predict", str(folder / "Imgs"), "-o", str(folder / "masks")]) == 1
    assert "peer closed connection" in capsys.readouterr().err

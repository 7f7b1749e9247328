"""`state.save` and `saved=`."""

import json
import zipfile

import pytest
import torch

import stretto
from tests.accelerate.models import CLOSE, Branching, Net, accelerated, check, counts


def seeded(kind=Net):
    torch.manual_seed(1)
    return kind()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "app.stretto"
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("stretto.accelerator.building.compares_speed", lambda: False)
        accelerated(seeded(), batches=(2, 5))[1].save(path)
    return path


def test_it_starts_with_no_compile_and_can_be_saved_again(file, tmp_path, compiles):
    stretto.acceleration(stretto.accelerate(seeded(), saved=file)).save(tmp_path / "again")
    model = stretto.accelerate(seeded(), saved=tmp_path / "again")
    check(model, 9)
    assert counts(stretto.acceleration(model)) == (1, 0)
    model, state = accelerated(seeded(), saved=file)
    check(model, 1)
    assert counts(state) == (1, 0) and not compiles
    check(model, 30), check(model, 30), check(model, 2)
    assert counts(state) == (3, 1) and len(compiles) == 1


def test_what_did_not_compile_is_not_tried_again(tmp_path, compiles):
    accelerated(seeded(Branching))[1].save(tmp_path / "app")
    compiles.clear()
    model = stretto.accelerate(seeded(Branching), saved=tmp_path / "app")
    model(torch.ones(3, 4))
    assert counts(stretto.acceleration(model)) == (2, 0) and not compiles


@pytest.mark.parametrize(
    ("change", "name"),
    [(lambda model: model.last.bias.add_(1), "last.bias"), (lambda model: model.options.update(scale=2), "scale")],
)
def test_other_weights_or_settings_get_new_engines_for_the_saved_ranges(file, change, name):
    change(model := seeded())
    stretto.accelerate(model, saved=file)
    with pytest.warns(stretto.StrettoWarning, match=f"{name} differs"):
        check(model, 3)
    check(model, 9)
    assert counts(stretto.acceleration(model)) == (2, 0)


@pytest.mark.parametrize("origin", [{"_use_default_values": ["b", "a"]}, {"_name_or_path": "elsewhere"}])
def test_how_a_model_was_loaded_costs_no_compile(file, origin, compiles):
    (model := seeded()).options.update(origin)
    check(stretto.accelerate(model, saved=file), 3)
    assert counts(stretto.acceleration(model)) == (1, 0) and not compiles


class Steering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        self.net.options["scale"] = x[0, 0].item() if x.sum() > 0 else 0.0
        return self.net(x).logits


def test_a_setting_that_the_parent_makes_still_counts_for_the_child(tmp_path):
    model = seeded(Steering)
    stretto.accelerate(model, lambda: model(torch.full((3, 4), 2.0)))
    stretto.acceleration(model).save(tmp_path / "app")
    model, x = stretto.accelerate(seeded(Steering), saved=tmp_path / "app"), torch.full((3, 4), 5.0)
    with pytest.warns(stretto.StrettoWarning, match="scale differs"):
        torch.testing.assert_close(model(x), seeded(Steering)(x), **CLOSE)


def test_a_class_that_was_edited_gets_new_engines(file):
    edited = type("Net", (Net,), {"forward": lambda self, x: -Net.forward(self, x).logits})
    model, x = stretto.accelerate(seeded(edited), saved=file), torch.ones(3, 4)
    with pytest.warns(stretto.StrettoWarning, match="code differs"):
        assert torch.allclose(model(x), -seeded()(x).logits, atol=1e-2)


def test_files_that_do_not_fit_are_refused(file, tmp_path):
    def refused(message, model=None, **options):
        with pytest.raises(stretto.StrettoError, match=message):
            stretto.accelerate(model or seeded(), **options)

    refused("another model", torch.nn.Linear(4, 2), saved=file)
    refused("made with None", saved=file, precision="fp16")
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-40])
    refused("damaged", saved=tmp_path / "cut")
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "newer", "w") as new:
        assert sorted(old.namelist()) == ["builds/0.bin", "learnt.json", "manifest.json"]
        for name in ("builds/0.bin", "learnt.json"):
            new.writestr(name, old.read(name))
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | {"acceleration": 2}))
        (tmp_path / "one").write_bytes(old.read("builds/0.bin"))
    refused("format 2.*Upgrade", saved=tmp_path / "newer")
    refused("stretto.load", saved=tmp_path / "one")
    with pytest.raises(stretto.StrettoError, match="stretto.accelerate"):
        stretto.load(file)

from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import stretto
from stretto.archive import format as saved_file
from stretto.cli.files import traced_graphs
from stretto.cli.inspection import describe
from tests.cli.conftest import as_json, stretto_
from tests.harness import Fn


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_steps_and_what_they_read(split):
    facts = as_json("inspect", split, "--html", "page.html")
    steps = facts["paths"][0]["steps"]
    assert [(step["kind"], step["reads"]) for step in steps] == [
        ("inputs", []), ("engine", [0]), ("pytorch", [1]), ("engine", [2]), ("outputs", [3]),
    ]  # fmt: skip
    assert steps[1]["ops"]["aten.linear.default"] == 1 and steps[-1]["lines"] == ["scores", "total"]
    page = Page("page.html")
    assert sum(tag == "rect" for tag, _ in page.tags) == 5
    assert facts["fallbacks"][0]["reason"] in page.text and facts["fallbacks"][0]["source"] in page.text
    assert all(attrs.get("href", "#")[0] == "#" and "src" not in attrs for _, attrs in page.tags)
    assert "aten.softmax" in stretto_("inspect", split).stdout


def test_names_stay_text():
    name = '</text><b id="x">[/red]{{ 7 }}é\x1b[2J'
    model = Fn(lambda batch: batch[name].sin() < 1)
    stretto.compile(model, ({name: torch.ones(2)},), in_pytorch="aten.sin").save("<i>&.stretto")
    shown = stretto_("inspect", "<i>&.stretto", "--html", "page.html").stdout
    page = Page("page.html")
    assert name[:-4] in shown and name[:-4] in page.text and "<i>&.stretto" in page.text and "\x1b" not in shown
    assert not {"b", "i", "script"} & {tag for tag, _ in page.tags}


def test_a_branch_that_the_host_runs():
    model = Fn(lambda x: torch.cond(x.sum() > 0, lambda x: x.cos().sin(), lambda x: x + 1, (x,)) * 2)
    fast = stretto.compile(model, (torch.ones(3),), in_pytorch="aten.sin")
    fast.save("branch.stretto")
    steps = as_json("inspect", "branch.stretto", "--html", "page.html")["paths"][0]["steps"]
    assert [step["title"] for step in steps if step["kind"] == "pytorch"] == ["Branch", "aten.sin.default"]
    assert sorted(step["engine"] for step in steps if "engine" in step) == list(range(len(fast.report.engines)))


def test_a_file_without_layers(pair):
    stretto.load(pair).save("small.stretto", portable=False)
    assert "not portable" in stretto_("inspect", "small.stretto", "--html", "page.html").stdout
    assert "Engine 0" in Page("page.html").text


def test_a_fused_layer_is_traced_to_its_submodules(pair):
    saved = saved_file.read(pair)
    times = {saved.program.variants[0].steps[0]: {"embedding#1 + linear#7": 0.5}}
    (layer,) = describe(saved.program, traced_graphs(saved, ()), times)["paths"][0]["steps"][1]["times"]
    assert layer["modules"] == ["words", "mix"]


@pytest.mark.gpu
def test_profile(split):
    facts = as_json("inspect", split, "--profile", "--html", "page.html")
    engines = [step for step in facts["paths"][0]["steps"] if step["kind"] == "engine"]
    assert all(sum(layer["ms"] for layer in step["times"]) > 0 for step in engines)
    assert any(tag == "meter" for tag, _ in Page("page.html").tags)

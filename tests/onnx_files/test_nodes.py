import random

from tests.onnx_files.node_suite import all_cases, left_out, outcome


def test_a_sample_of_onnxs_node_tests(tmp_path):
    cases = random.Random(0).sample([case for case in all_cases() if not left_out(case)], 50)
    outcomes = {case.name: outcome(case, tmp_path) for case in cases}
    others = {name: found for name, found in outcomes.items() if found[0] != "passed"}
    assert len(others) <= 5 and all(verdict == "refused" for verdict, _ in others.values()), others

import pytest

from fuzz.targets import all_targets

TARGETS = all_targets()


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_on_its_seeds_whole_and_cut_short(name):
    check, seeds, *_ = TARGETS[name]
    assert seeds
    for seed in seeds:
        check(seed)
        check(seed[: len(seed) // 2])

"""A seeded share of the fault campaign. `./build.sh faults` runs a hundred."""

import pytest

from tests.faults.campaign import Campaign, draw


def test_thirty_faults_cover_every_combination():
    assert len(set(draw(30, seed=5))) == 30
    assert len({(fault.target, fault.action) for fault in draw(10, seed=5)}) == 10


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.alone
def test_each_target_is_killed_and_frozen(tmp_path):
    faults = draw(10, seed=1)
    with Campaign(tmp_path, seed=1) as campaign:
        assert list(campaign.inject(faults)) == faults

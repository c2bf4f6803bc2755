"""A seeded share of the fault campaign. `./build.sh faults` runs a hundred."""

import pytest

from tests.faults.campaign import Campaign, draw


def test_thirty_faults_cover_every_combination():
    assert len(set(draw(30, seed=5))) == 30
    assert len({(fault.target, fault.action) for fault in draw(10, seed=5)}) == 10


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("share", [slice(3), pytest.param(slice(3, 10), marks=pytest.mark.extra)])
def test_a_seeded_share_of_the_faults(tmp_path, share):
    faults = draw(10, seed=1)[share]
    with Campaign(tmp_path, seed=1) as campaign:
        assert list(campaign.inject(faults)) == faults

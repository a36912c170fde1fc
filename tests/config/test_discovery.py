"""The options and variables of discovery."""

import pytest

from nuvec import ConfigError, Options
from nuvec.api.backends import Cache
from nuvec.config.environment import DiscoverySetup
from nuvec.config.options import DISCOVER, JOB, PEERS, Backend, job_key


def test_the_variables_are_read_as_people_write_them(monkeypatch):
    for name, value in {
        DISCOVER: " 3 ",
        JOB: " train ",
        PEERS: "a, [::1]:9,,fe80::1%en0 a",
    }.items():
        monkeypatch.setenv(name, value)
    options = Options.from_env()
    assert (options.discover, options.job) == (3, "train")
    assert options.peers == ("a", "[::1]:9", "fe80::1%en0")


@pytest.mark.parametrize(
    "fields",
    [
        *({"discover": each} for each in (0, True, "2", 33)),
        *({"job": each} for each in (1, "a\x1b", "é" * 51, "\udc80")),
        *({"peers": each} for each in (1, [1], "http://a", "0.0.0.0")),
    ],
)
def test_a_bad_value_is_refused_by_name(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Options(**fields)


def test_the_option_wins_over_the_variable_and_a_rank_may_be_claimed(monkeypatch):
    def described(options=None):
        return Cache().describe(Backend.ANY, False, options)[0]

    monkeypatch.setenv(DISCOVER, "3")
    assert (described(), described(Options(discover=None))) == (DiscoverySetup(3), None)
    monkeypatch.setenv("MLX_RANK", "2")
    assert described(Options(discover=4)) == DiscoverySetup(4, 2)
    with pytest.raises(ConfigError, match="MLX_RANK='2' with discover=2"):
        described(Options(discover=2))


def test_each_job_proves_a_key_of_its_own():
    keys = [job_key(Options(key="secret", job=job)) for job in (None, "a", "b")]
    assert keys[0] == b"secret" and len({*keys}) == 3

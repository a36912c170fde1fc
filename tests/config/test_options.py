import dataclasses
import math
import pickle
import traceback

import numpy as np
import pytest

from nuvec.config.addresses import Address
from nuvec.config.environment import resolve_options
from nuvec.config.options import Options, check_complete, given, key_bytes
from nuvec.errors import ConfigError
from tests.support.editors import SAVERS
from tests.support.variables import Variables

KEY = "a-long-and-secret-kéy-for-tests"


@pytest.fixture
def env(monkeypatch, tmp_path):
    return Variables(monkeypatch, tmp_path)


def test_options_have_defaults_and_are_frozen_and_keyword_only():
    options = Options()
    assert dataclasses.astuple(options) == (
        30.0,
        None,
        None,
        "auto",
        "nuvec",
        None,
        None,
        30.0,
        False,
        None,
        True,
        True,
        False,
        False,
        None,
        None,
        (),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.timeout = 1
    with pytest.raises(TypeError):
        Options(5)


def test_options_remember_what_was_given_through_pickle_and_replace():
    options = Options(timeout=30, encrypt=True)
    assert given(options) == {"timeout", "encrypt"}
    copy = pickle.loads(pickle.dumps(options))
    assert (copy, hash(copy), given(copy)) == (options, hash(options), given(options))
    assert given(dataclasses.replace(options, wire="mlx")) == {"timeout", "encrypt", "wire"}


@pytest.mark.parametrize("copied", [lambda same: same, lambda one: pickle.loads(pickle.dumps(one))])
def test_form_timeout_follows_timeout_until_it_is_set(copied):
    unset, fixed = copied(Options(timeout=5.0)), copied(Options(timeout=5.0, form_timeout=5.0))
    assert unset.form_timeout == 5
    assert dataclasses.replace(unset, timeout=1).form_timeout == 1
    assert dataclasses.replace(unset, timeout=1, form_timeout=unset.timeout).form_timeout == 5
    assert dataclasses.replace(fixed, timeout=1).form_timeout == 5
    assert dataclasses.replace(fixed, timeout=1, form_timeout=None).form_timeout == 1


def test_form_timeout_is_the_argument_then_its_variable_then_timeout(env):
    env(NUVEC_DISTRIBUTED_TIMEOUT=7)
    assert resolve_options(Options(key=KEY)).form_timeout == 7
    assert resolve_options(Options(timeout=2)).form_timeout == 2
    env(NUVEC_DISTRIBUTED_FORM_TIMEOUT=600)
    assert resolve_options(Options(timeout=2)) == Options(timeout=2, form_timeout=600)
    assert resolve_options(Options(form_timeout=9)) == Options(timeout=7, form_timeout=9)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("Mini.local", "mini.local", 0),
        (" 192.0.2.1:80 ", "192.0.2.1", 80),
        ("2001:db8::1", "2001:db8::1", 0),
        ("[2001:db8::1]", "2001:db8::1", 0),
        ("[2001:db8::1]:80", "2001:db8::1", 80),
    ],
)
def test_advertise_is_a_host_with_or_without_a_port(env, text, host, port):
    env(NUVEC_DISTRIBUTED_ADVERTISE=text)
    assert Options.from_env() == Options(advertise=text)
    assert Address.parse_advertised(text) == Address(host, port)
    assert resolve_options(Options(advertise=None)).advertise is None


@pytest.mark.parametrize("text", ["", "0.0.0.0", "[::]:80", "a:0", "a:", "a:b", "tcp://a:1", 80])
def test_advertise_must_be_something_to_dial(env, text):
    with pytest.raises(ConfigError, match="advertise"):
        Options(advertise=text)
    env(NUVEC_DISTRIBUTED_ADVERTISE=text)
    with pytest.raises(ConfigError, match="NUVEC_DISTRIBUTED_ADVERTISE"):
        Options.from_env()


def test_times_may_be_any_real_number():
    options = Options(timeout=np.float32(2.5), op_timeout=math.inf)
    assert (type(options.timeout), options.timeout, options.op_timeout) == (float, 2.5, math.inf)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("timeout", value) for value in (0, -1, math.inf, math.nan, "30", True, None)),
        *(("form_timeout", value) for value in (0, math.inf, "30", True)),
        *(("op_timeout", value) for value in (0, math.nan, "1")),
        *(("key", value) for value in ("", b"", 5, "\ud800")),
        ("engine", "c"),
        ("wire", ["mlx"]),
        ("encrypt", "no"),
    ],
    ids=repr,
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        Options(**{name: value})


def test_a_key_is_the_same_as_text_and_as_bytes():
    assert key_bytes(Options(key=KEY)) == key_bytes(Options(key=KEY.encode())) == KEY.encode()
    assert key_bytes(Options()) is None


def test_the_key_shows_in_no_repr_and_no_error(env, tmp_path):
    def told(action):
        with pytest.raises(ConfigError) as caught:
            action()
        return "".join(traceback.format_exception(caught.value))

    texts = [repr(Options(key=KEY)), str(Options(key=KEY.encode()))]
    texts.append(told(lambda: Options(key=[KEY])))
    texts.append(told(lambda: check_complete(Options(key=KEY, wire="mlx"))))
    (tmp_path / "key").write_bytes(KEY.encode("latin-1"))
    for wrong_file in (tmp_path / "key", KEY + KEY):
        env(NUVEC_DISTRIBUTED_KEY_FILE=wrong_file)
        texts.append(told(Options.from_env))
    assert not [text for text in texts if "secret" in text]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"encrypt": True}, "needs a key"),
        ({"wire": "mlx", "key": KEY}, "no handshake"),
        ({"wire": "mlx", "encrypt": True}, "no handshake"),
    ],
)
def test_what_can_never_work_is_refused_once_options_are_final(fields, cause):
    options = Options(**fields)
    with pytest.raises(ConfigError, match=cause):
        check_complete(options)


def test_only_a_key_under_16_bytes_gets_a_warning():
    check_complete(Options(key="é" * 8))
    with pytest.warns(RuntimeWarning, match="nuvec keygen"):
        check_complete(Options(key="x" * 15))


def test_every_variable_is_read_and_trimmed(env):
    assert Options.from_env() == Options()
    env(
        NUVEC_DISTRIBUTED_TIMEOUT=" 2.5\r\n",
        NUVEC_DISTRIBUTED_KEY=f"\ufeff{KEY}\r",
        NUVEC_DISTRIBUTED_ENGINE="Stream ",
        NUVEC_DISTRIBUTED_WIRE="mlx",
        NUVEC_DISTRIBUTED_ENCRYPT="TRUE",
    )
    expected = Options(timeout=2.5, key=KEY, engine="stream", wire="mlx", encrypt=True)
    assert Options.from_env() == expected
    env(NUVEC_DISTRIBUTED_ENCRYPT="0")
    assert Options.from_env().encrypt is False


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("TIMEOUT", value) for value in ("0", "-3", "inf", "nan", "30s", "2,5", "")),
        ("FORM_TIMEOUT", "0"),
        ("ENGINE", "fast"),
        ("WIRE", ""),
        ("ENCRYPT", "tls"),
        ("ENCRYPT", ""),
    ],
)
def test_a_bad_variable_is_quoted(env, name, value):
    env(**{f"NUVEC_DISTRIBUTED_{name}": value})
    with pytest.raises(ConfigError, match=f"NUVEC_DISTRIBUTED_{name}='{value}'"):
        Options.from_env()


@pytest.mark.parametrize("name", ["NUVEC_DISTRIBUTED_KEY", "NUVEC_DISTRIBUTED_KEY_FILE"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_variable_never_means_no_key(env, name, value):
    env(**{name: value})
    with pytest.raises(ConfigError, match=f"{name}.*empty"):
        Options.from_env()


@pytest.mark.parametrize("saver", SAVERS)
def test_a_key_file_is_the_same_key_however_it_was_saved(env, tmp_path, saver):
    env(NUVEC_DISTRIBUTED_KEY_FILE=tmp_path / "key")
    for key in (KEY, f"{KEY}\nsecond line"):
        (tmp_path / "key").write_bytes(SAVERS[saver](key))
        assert Options.from_env().key == key
    (tmp_path / "key").write_bytes(SAVERS[saver](""))
    with pytest.raises(ConfigError, match="the key is empty"):
        Options.from_env()


def test_a_key_and_a_key_file_must_agree(env, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\n", encoding="utf-8")
    env(NUVEC_DISTRIBUTED_KEY_FILE=tmp_path / "key", NUVEC_DISTRIBUTED_KEY=KEY)
    assert Options.from_env().key == KEY
    env(NUVEC_DISTRIBUTED_KEY="another")
    with pytest.raises(ConfigError, match="different keys"):
        Options.from_env()


@pytest.mark.parametrize("name", ["shared_memory", "extra_links"])
def test_what_is_on_by_default_has_a_variable(monkeypatch, name):
    monkeypatch.setenv(f"NUVEC_DISTRIBUTED_{name.upper()}", "off")
    assert (getattr(Options(), name), getattr(Options.from_env(), name)) == (True, False)


def test_invariant_has_a_variable(monkeypatch):
    monkeypatch.setenv("NUVEC_DISTRIBUTED_INVARIANT", "1")
    assert Options.from_env().invariant is True

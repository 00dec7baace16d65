from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.agents.browser.proxy import canonical, is_public

NOT_PUBLIC = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
    192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/4 240.0.0.0/4 168.63.129.16/32
    ::/96 64:ff9b:1::/48 2001::/32 2001:db8::/32 2002::/16 fc00::/7 fe80::/10 fec0::/10 ff00::/8
"""


@pytest.mark.parametrize("network", NOT_PUBLIC.split())
@given(data=st.data())
def test_no_address_of_a_special_network_is_public(network, data):
    assert not is_public(str(data.draw(st.ip_addresses(network=network))))


@pytest.mark.parametrize("address", ["1.1.1.1", "172.32.0.1", "100.128.0.1", "2606:4700::1111"])
def test_ordinary_addresses_are_public(address):
    assert is_public(address)


@given(st.ip_addresses(v=4), st.sampled_from(["::ffff:0:0", "64:ff9b::"]))
def test_a_wrapped_address_is_judged_by_what_it_wraps(address, prefix):
    assert is_public(str(IPv6Address(prefix) + int(address))) == is_public(str(address))


@pytest.mark.parametrize(
    ("written", "asked"),
    [("Wiki.lan", "wiki.lan."), ("fd00:0:0::1", "fd00::1"), ("büro.lan", "xn--bro-hoa.lan")],
)
def test_an_allowed_host_matches_the_browsers_spelling(written, asked):
    assert canonical(written) == canonical(asked)

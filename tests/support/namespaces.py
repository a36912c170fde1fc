"""Ranks in network namespaces of their own. Needs Linux, root, iproute2 and nftables."""

import contextlib
import ctypes
import os
import secrets
import subprocess

from nuvec.net import service

_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_ACTIONS = {"drop": "drop", "reset": "tcp flags & rst == 0 reject with tcp reset"}
PORT = 32323  # the namespaces are new, so every port is free


class Machines:
    """A namespace per rank, with nothing but the cables that a test adds."""

    def __init__(self):
        self.names = []

    def add(self):
        name = f"nuvec-test-{secrets.token_hex(4)}"
        _run("ip", "netns", "add", name)
        self.names.append(name)
        self.ip(-1, "link set lo up")

    def close(self):
        for name in self.names:
            _run("ip", "netns", "delete", name)

    def ip(self, rank, command):
        _run("ip", "-n", self.names[rank], *command.split())

    def ring(self, size, wires=1):
        """Cable each rank to the next, with no routes beyond. Returns the hostfile.

        rank R: next{W}, 10.W.R.1  <---->  10.W.R.2, previous{W}: rank R + 1
        """
        for _ in range(size):
            self.add()
        for rank in range(size):
            following = (rank + 1) % size
            for wire in range(wires):
                self._cable(rank, f"next{wire}", following, f"previous{wire}")
                self.ip(rank, f"address add 10.{wire}.{rank}.1/24 dev next{wire}")
                self.ip(following, f"address add 10.{wire}.{rank}.2/24 dev previous{wire}")
        return [
            [f"10.{wire}.{(rank - 1) % size}.2:{PORT}" for wire in range(wires)]
            for rank in range(size)
        ]

    def switch(self, size):
        """Cable every rank to one bridge. Returns their IP addresses."""
        for _ in range(size + 1):
            self.add()
        self.ip(size, "link add switch up type bridge")
        addresses = [f"10.0.0.{rank + 1}" for rank in range(size)]
        for rank, address in enumerate(addresses):
            self._cable(rank, "uplink", size, f"port{rank}")
            self.ip(size, f"link set port{rank} master switch")
            self.ip(rank, f"address add {address}/24 dev uplink")
        return addresses

    def link_local(self, size):
        """A switch with no IPv4. Rank R is fe80::R+1, on its interface enR."""
        self.switch(size)
        for rank in range(size):
            self.ip(rank, "link set uplink down")
            self.ip(rank, "address flush dev uplink")
            self.ip(rank, f"link set uplink name en{rank} addrgenmode none")
            self.ip(rank, f"link set en{rank} up")
            self.ip(rank, f"address add fe80::{rank + 1}/64 dev en{rank} nodad")

    def join(self, one, other, network=None):
        """A cable between two machines, as `network`.1 and .2, or with link-local addresses."""
        self._cable(one, f"to{other}", other, f"to{one}")
        for end, far, number in ((one, other, 1), (other, one, 2)):
            address = f"{network}.{number}/24" if network else f"fe80::{end + 1}/64 nodad"
            self.ip(end, f"address add {address} dev to{far}")

    def slow(self, rank, device, megabits):
        """Limit what a machine sends on an interface."""
        shape = f"qdisc add dev {device} root tbf rate {megabits}mbit burst 64kb latency 100ms"
        _run("tc", "-n", self.names[rank], *shape.split())

    def block_multicast(self, rank):
        self._filter(rank, "udp dport 5353 drop\n")

    def contain(self, rank, ports):
        """Put a rank of a switch in a container, whose host takes its address and maps `ports`.

        switch <----> host: uplink, 10.0.0.R+1; inside, 172.17.0.1 <----> rank: 172.17.0.2
        """
        self.add()
        self.names[rank], self.names[-1] = self.names[-1], self.names[rank]
        self._cable(rank, "eth0", -1, "inside")
        self.ip(-1, "address add 172.17.0.1/24 dev inside")
        self.ip(rank, "address add 172.17.0.2/24 dev eth0")
        self.ip(rank, "route add default via 172.17.0.1")
        forwarding = "echo 1 >/proc/sys/net/ipv4/ip_forward"
        _run("ip", "netns", "exec", self.names[-1], "sh", "-c", forwarding)
        mapped = "".join(
            f'iifname "uplink" tcp dport {port} dnat to 172.17.0.2\n' for port in ports
        )
        into = f"chain into {{\ntype nat hook prerouting priority -100;\n{mapped}}}"
        out = 'chain out {\ntype nat hook postrouting priority 100;\noifname "uplink" masquerade\n}'
        self._nft(-1, f"table ip container {{\n{into}\n{out}\n}}\n")

    def cut(self, rank, how, wires=(0,)):
        """Have both ends "drop" or "reset" what comes over the cables from `rank` to the next."""
        for end, side in ((rank, "next"), ((rank + 1) % len(self.names), "previous")):
            rules = "".join(f'iifname "{side}{wire}" {_ACTIONS[how]}\n' for wire in wires)
            self._filter(end, rules)

    def shape(self, rank, wire, megabits):
        """Limit both directions of a cable from `rank` to the next."""
        for end, side in ((rank, "next"), ((rank + 1) % len(self.names), "previous")):
            # The bucket holds two of the kernel's 64 KiB packets; a smaller one has them cut up.
            limit = f"dev {side}{wire} root tbf rate {megabits}mbit burst 160kb latency 20ms"
            _run("tc", "-n", self.names[end], "qdisc", "replace", *limit.split())

    def block(self, pairs, how):
        """For each sender's IP address and rank, "drop" or "reset" what that rank gets from it."""
        for sender, rank in pairs:
            self._filter(rank, f"ip saddr {sender} {_ACTIONS[how]}\n")

    def mend(self):
        for rank in range(len(self.names)):
            self._nft(rank, "flush ruleset\n")

    def _filter(self, rank, rules):
        chain = f"chain input {{\ntype filter hook input priority 0;\n{rules}}}"
        self._nft(rank, f"table inet cut {{\n{chain}\n}}\n")

    def _nft(self, rank, script):
        _run("ip", "netns", "exec", self.names[rank], "nft", "-f", "-", script=script)

    def _cable(self, one, near, other, far):
        self.ip(one, f"link add {near} up type veth peer {far} netns {self.names[other]}")
        self.ip(other, f"link set {far} up")


def _run(*command, script=None):
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)} (needs root): {done.stderr}"


def enter(name):
    """For a rank to run, before it has started a thread."""
    with open(f"/run/netns/{name}") as namespace:
        _move_thread(namespace)


@contextlib.contextmanager
def visiting(name):
    """For ranks in the test's process: this thread, the service loop and the threads they start."""

    async def move_loop(namespace):
        _move_thread(namespace)

    def move(namespace):
        service.spawn(move_loop(namespace)).result()
        _move_thread(namespace)

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{name}") as away:
        try:
            move(away)
            yield
        finally:
            move(home)


def _move_thread(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare_mounts():
    """For a rank to run, before it has started a thread. What it mounts then is its own."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _run("mount", "--make-rprivate", "/")

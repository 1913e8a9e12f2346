"""Several hosts on one machine: network namespaces joined by a bridge, each link optionally rate-limited.

    with network([None, 25e6]) as (seed, replica):
        subprocess.run(replica.command("curl", f"http://{seed.address}:8000"))

It needs root, iproute2 and util-linux. The machine's own network is never touched, and the hosts cannot reach it.
The namespaces have no names. Each is held by a process that ends with ours, so even SIGKILL leaves none behind.
"""

import ctypes
import ipaddress
import os
import select
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

INTERFACE = "eth0"

_SUBNET = ipaddress.ip_network("10.77.0.0/16")
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_CLONE_NEWNET = 0x40000000
_SECONDS = 30


class NoNamespaces(Exception):
    """This machine, or this user, cannot make the network."""


class Namespace:
    def __init__(self, pid):
        self.pid = pid
        self._path = f"/proc/{pid}/ns/net"

    def command(self, *arguments):
        """The command line that runs `arguments` here, in the process that is started for it."""
        return [_tool("nsenter"), f"--net={self._path}", *map(str, arguments)]

    def run(self, tool, *arguments):
        return _run(self.command(_tool(tool), *arguments))

    def enter(self):
        """Move the calling thread here, with the threads and processes that it starts later. Can be pickled."""
        with Path(self._path).open("rb") as namespace:
            _switch_to(namespace)

    @contextmanager
    def inside(self):
        """`enter` for a while. Sockets opened meanwhile stay here."""
        with Path("/proc/thread-self/ns/net").open("rb") as home:
            self.enter()
            try:
                yield self
            finally:
                _switch_to(home)


class Host(Namespace):
    def __init__(self, pid, index, switch):
        super().__init__(pid)
        self.address = str(_SUBNET[index + 1])
        self._switch = switch
        self._port = f"port{index}"

    def plug_in(self):
        peer = ("peer", "name", INTERFACE, "netns", self.pid)
        self._switch.run("ip", "link", "add", "name", self._port, "type", "veth", *peer)
        self._switch.run("ip", "link", "set", "dev", self._port, "master", "br0", "up")
        self.run("ip", "address", "add", f"{self.address}/{_SUBNET.prefixlen}", "dev", INTERFACE)
        self.run("ip", "link", "set", "dev", INTERFACE, "up")
        self.run("ip", "link", "set", "dev", "lo", "up")

    def limit(self, bytes_a_second):
        """In each direction."""
        # The bucket must hold a whole offloaded segment of 64 KiB, and what a late timer has let pile up.
        burst = max(128 << 10, int(bytes_a_second / 100))
        shaping = ("root", "tbf", "rate", f"{int(8 * bytes_a_second)}bit", "burst", burst, "latency", "50ms")
        self.run("tc", "qdisc", "replace", "dev", INTERFACE, *shaping)
        self._switch.run("tc", "qdisc", "replace", "dev", self._port, *shaping)

    def traffic(self):
        """Bytes received and bytes sent so far, headers included."""
        counters = Path(f"/proc/{self.pid}/net/dev").read_text().partition(f"{INTERFACE}:")[2].split()
        return int(counters[0]), int(counters[8])


@contextmanager
def network(rates):
    """A Host for each of `rates`: its link's bytes a second, or None for no limit. Raises NoNamespaces.

    End what you start on the hosts: a namespace lasts as long as a process is in it.
    """
    with ExitStack() as stack:
        switch = Namespace(stack.enter_context(_new_namespace()))
        switch.run("ip", "link", "add", "name", "br0", "up", "type", "bridge")
        hosts = []
        for index, rate in enumerate(rates):
            hosts.append(host := Host(stack.enter_context(_new_namespace()), index, switch))
            host.plug_in()
            if rate is not None:
                host.limit(rate)
        yield hosts


@contextmanager
def _new_namespace():
    # `cat` ends when our end of the pipe closes. Its session is its own, as Ctrl-C is for our clean-up.
    with subprocess.Popen(
        [_tool("unshare"), "--net", "sh", "-c", "echo made; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        try:
            answered = select.select([holder.stdout], [], [], _SECONDS)[0]
            if (answer := holder.stdout.readline().strip() if answered else "no answer") != "made":
                raise NoNamespaces(f"cannot make a network namespace ({answer}): run as root")
            yield holder.pid
        finally:
            holder.kill()


def _tool(name):
    if path := shutil.which(name, path=_PATH):
        return path
    raise NoNamespaces(f"`{name}` is missing: install iproute2 and util-linux")


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode:
        raise NoNamespaces(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


def _switch_to(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise NoNamespaces(f"cannot enter {namespace.name}: {os.strerror(ctypes.get_errno())}")

"""Machines for tests: network namespaces that can reach each other and nothing else."""

import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.buckets import aws_environment
from tests.jobs.watching import wait_until

NODE_SCRIPT = Path(__file__).parents[2] / "jobs/cluster/ray-node.sh"
HEAD = "10.77.0.1:6379"
S3 = "http://10.77.0.1:9000"
GATE_HOST = "10.77.0.9"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Network:
    def __init__(self, machines):
        self._names = [f"framebank-{secrets.token_hex(4)}" for _ in range(machines)]
        self._nodes = []
        self.scratch = Path(tempfile.mkdtemp())
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        if (
            not shutil.which("ip")
            or subprocess.run(["ip", "netns", "add", self._names[0]], capture_output=True).returncode
        ):
            pytest.skip("network namespaces need root and iproute2")
        for name in self._names[1:]:
            ip("netns", "add", name)
        first, other = self._names[0], self._names[-1]
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth1", "netns", other)
        ip("-n", other, "link", "set", "eth1", "up")
        for number, name in enumerate(self._names):
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", f"eth{number}", "up")
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", f"eth{number}")
            # Looks like a way out, and leads nowhere.
            ip("-n", name, "route", "add", "default", "dev", f"eth{number}")

    def on(self, machine, traced=False):
        prefix = ["ip", "netns", "exec", self._names[machine]]
        if traced:
            if not shutil.which("strace"):
                pytest.skip("strace is not installed")
            log = self.scratch / f"{secrets.token_hex(4)}.trace"
            prefix += ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", log]
        return prefix

    def contacted(self):
        """Every address that a traced process connected or sent to, DNS servers included."""
        traces = "".join(path.read_text() for path in self.scratch.glob("*.trace"))
        return {
            address.removeprefix("::ffff:") for address in re.findall(r'inet_(?:addr|pton)\((?:\w+, )?"(.*?)"', traces)
        }

    def sent_to(self):
        """Every address that a packet left for: all routes are on-link, so each is looked up as a neighbour."""
        return {line.split()[0] for name in self._names for line in ip("-4", "-n", name, "neighbour").splitlines()}

    def start_node(self, machine, env=None, hidden=(), cpus=1, is_head=True, memory_bytes=None):
        """Start a Ray node, for which each of the `hidden` folders is another, empty disk."""
        role = (
            ["--head", "--include-dashboard=false", f"--temp-dir={self.scratch}"]
            if machine == 0 and is_head
            else [f"--address={HEAD}"]
        )
        options = [f"--node-ip-address=10.77.0.{machine + 1}", f"--num-cpus={cpus}", "--object-store-memory=100000000"]
        options += [f"--memory={memory_bytes}"] if memory_bytes else []
        # `ip netns exec` makes a mount namespace, so only this node sees the mounts.
        mounts = "".join(f"mount -t tmpfs tmpfs {shlex.quote(str(folder))} && " for folder in hidden)
        setup = ["sh", "-c", f'{mounts}exec "$@"', "-"] if hidden else []
        log = self.scratch / f"{secrets.token_hex(4)}.log"
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        with log.open("w") as out:
            command = [*self.on(machine), *setup, NODE_SCRIPT, *role, *options]
            node = subprocess.Popen(command, env=os.environ | self.env | path | (env or {}), stdout=out, stderr=out)
        self._nodes.append(node)
        wait_until(lambda: node.poll() is not None or "runtime started" in log.read_text())
        assert node.poll() is None, log.read_text()

    def start_s3(self):
        """Run moto on the first machine, and point the nodes that start later at it. Return an empty bucket's URL."""
        self.env |= aws_environment(S3)
        code = f"""if True:
            import socket, threading, moto.server, tests.buckets
            socket.getfqdn = str  # its HTTP server would look up its own name
            moto.server.ThreadedMotoServer("10.77.0.1", 9000, verbose=False).start()
            print(tests.buckets.make_bucket("{S3}"), flush=True)
            threading.Event().wait()
        """
        self._nodes.append(server := self._python(code, stderr=subprocess.DEVNULL))
        with server.stdout:
            return server.stdout.readline().strip()

    def start_gate(self, key_file):
        """Put a proxy with an address of its own before the S3 server, and return its URL.

        It refuses every key but the one whose id is in `key_file`.
        """
        self.connect_gate()
        code = f"""if True:
            import pathlib, threading, tests.buckets
            gate = tests.buckets.Proxy("{S3}", "{GATE_HOST}")
            gate.valid_key = pathlib.Path("{key_file}").read_text
            print(gate.url, flush=True)
            threading.Event().wait()
        """
        self._nodes.append(server := self._python(code, stderr=subprocess.DEVNULL))
        with server.stdout:
            return server.stdout.readline().strip()

    def connect_gate(self, is_connected=True):
        """Give or take the gate's address. Without it, open connections go silent and new ones find no host."""
        ip("-n", self._names[0], "address", "add" if is_connected else "delete", f"{GATE_HOST}/32", "dev", "eth0")

    def python(self, code):
        """Run Python on the first machine, and return what it prints."""
        out = (process := self._python(code)).communicate()[0]
        assert process.returncode == 0
        return out

    def start_python(self, code):
        """Start Python on the first machine, with pipes to and from it."""
        self._nodes.append(process := self._python(code, stdin=subprocess.PIPE))
        return process

    def _python(self, code, **options):
        env = os.environ | self.env | {"XDG_CACHE_HOME": str(self.scratch / "cache")}
        command = [*self.on(0), sys.executable, "-c", code]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options)

    def processes(self, machine):
        found = []
        for pid in ip("netns", "pids", self._names[machine]).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)).as_dict(["pid", "cmdline"]))
        return found

    def workers(self, machine):
        return [
            p["pid"] for p in self.processes(machine) if (p["cmdline"] or [""])[-1] == "framebank.jobs.runners.child"
        ]

    def switch_off(self, machine):
        while processes := self.processes(machine):
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(process["pid"], signal.SIGKILL)

    def close(self):
        for machine, name in enumerate(self._names):
            self.switch_off(machine)
            ip("netns", "delete", name)
        for node in self._nodes:
            node.wait()
        shutil.rmtree(self.scratch)

"""Programs on machines that are network namespaces, each with a home of its own."""

import json
import os
import queue
import subprocess
import sys
import threading

KEY = "0123456789abcdef" * 4
DEADLINE = 60

# Prints a line of JSON for each group, and holds it until the input ends or the group fails.
RANK = """
import asyncio, json, sys, numpy, nuvec

async def main():
    ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, ended.set)
    while not ended.is_set():
        try:
            group = await nuvec.init_backend(strict=True)
            total = await group.all_sum(numpy.array([group.rank + 1]))
        except nuvec.PeerLostError:
            continue
        except nuvec.NuvecError as error:
            return print(json.dumps({"error": f"{type(error).__name__}: {error}"}))
        links = group.stats()["links"]
        wires = {peer: [each["state"] for each in link["wires"]] for peer, link in links.items()}
        report = {"rank": group.members[group.rank], "size": group.size, "sum": int(total[0])}
        print(json.dumps(report | {"wires": wires}), flush=True)
        while not ended.is_set() and group.health():
            if group.joining:
                await group.aclose()
            await asyncio.sleep(0.05)

asyncio.run(main())
"""


class Program:
    def __init__(self, command, variables):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True
        )
        self.output = []
        self._lines = queue.Queue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.output.append(line)
            self._lines.put(line)
        self._lines.put(None)

    def expect(self, text):
        """The next line that has `text`."""
        try:
            while (line := self._lines.get(timeout=DEADLINE)) is not None:
                if text in line:
                    return line
        except queue.Empty:
            pass
        raise AssertionError(f"no {text!r} in:\n{''.join(self.output)}")

    def report(self, size=None):
        """What `RANK` says next, or of its next group of `size`."""
        return json.loads(self.expect(f'"size": {size}' if size else '{"'))

    def wait(self):
        """Its exit status, once all its output is read."""
        self._reader.join(DEADLINE)
        return self.process.wait(1)

    def close(self):
        self.process.kill()
        self.process.stdin.close()
        self.wait()
        self.process.stdout.close()


class Cluster:
    def __init__(self, machines, folder):
        self.machines, self._folder, self._programs = machines, folder, []

    def run(self, machine, *words, key=KEY, **settings):
        """Python with these arguments. A setting such as `job` becomes its variable."""
        home = self._folder / f"home{machine}"
        (home / ".config/nuvec").mkdir(parents=True, exist_ok=True)
        if key:
            (home / ".config/nuvec/key").write_text(key)
            (home / ".config/nuvec/key").chmod(0o600)
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("NUVEC_", "MLX_"))}
        variables |= {"HOME": str(home), "TMPDIR": str(home), "PYTHONUNBUFFERED": "1"}
        for name, value in settings.items():
            variables[name if name.isupper() else f"NUVEC_DISTRIBUTED_{name.upper()}"] = str(value)
        named = ["unshare", "-u", "sh", "-c", f'hostname mini{machine} && exec "$@"', "sh"]
        command = ["ip", "netns", "exec", self.machines.names[machine], *named, sys.executable]
        self._programs.append(Program([*command, *map(str, words)], variables))
        return self._programs[-1]

    def rank(self, machine, size, **settings):
        return self.run(machine, "-c", RANK, discover=size, **settings)

    def nuvec(self, machine, *words, **settings):
        return self.run(machine, "-m", "nuvec", *words, **settings)

    def close(self):
        for program in self._programs:
            program.close()

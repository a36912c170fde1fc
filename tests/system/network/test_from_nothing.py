"""The README's commands, on bare machines."""

import json
import re
import signal

import pytest

from tests.system.server import tiny

ASK = """
import urllib.request
body = b'{"prompt": "Hello", "max_tokens": 3, "temperature": 0}'
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(direct.open("http://127.0.0.1:8000/v1/completions", body).read().decode())
"""
TORCH = """
import torch, torch.distributed as dist
dist.init_process_group("nuvec")
x = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(x)
print("sum", x.item())
dist.destroy_process_group()
"""


@pytest.mark.timeout(300)  # It loads mlx-lm five times.
def test_pair_join_and_serve_give_a_token_and_join_serves_the_next(machines, cluster, tmp_path):
    machines.switch(2)
    model = tiny.write(tmp_path)
    bare = {"key": None, "MLX_DISABLE_COMPILE": 1}
    offer = cluster.nuvec(0, "pair", **bare)
    code = re.search(r"nuvec pair (\S+)", offer.expect("  nuvec pair "))[1]
    assert (cluster.nuvec(1, "pair", code, **bare).wait(), offer.wait()) == (0, 0)
    worker = cluster.nuvec(1, "join", **bare)
    for machine, end in enumerate([signal.SIGKILL, signal.SIGTERM]):
        worker.expect("Waiting for `nuvec serve")
        server = cluster.nuvec(0, "serve", model, "--machines", 2, "--split", "layers", **bare)
        server.expect("Found mini1 (10.0.0.2)")
        worker.expect("Working as rank 1 of 2")
        server.expect("Serving at")
        answer = json.loads(cluster.run(0, "-c", ASK, **bare).expect("{"))
        assert answer["usage"]["completion_tokens"] > 0
        cluster.nuvec(machine, "status", **bare).expect("All 2 ranks are well")
        server.process.send_signal(end)
    assert server.wait() == 0
    worker.expect("Waiting for `nuvec serve")
    assert "Traceback" not in "".join(worker.output + server.output)


def test_a_pytorch_program_runs_under_launch(machines, cluster, tmp_path):
    machines.link_local(2)
    (script := tmp_path / "train.py").write_text(TORCH)
    launched = [cluster.nuvec(machine, "launch", "--machines", 2, script) for machine in (0, 1)]
    for each in launched:
        each.expect("sum 3.0")
        assert each.wait() == 0

"""A Ray cluster on loopback, in a process of its own, that runs `orlop.replicas`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

LOOPBACK = "127.0.0.1"
READY = "The replicas are ready."


def environment(home):
    """Left alone, Ray asks clouds' metadata services where it is, even with statistics off.

    It does not if a cluster file names the provider. With multi-node clusters turned off, it takes
    loopback for the node's address, instead of looking for a route to the internet.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        "HOME": home,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_metrics_collection": "0",
    }


@contextlib.contextmanager
def cluster(**args):
    """Gives the port, and a function that kills a replica."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    # Not pytest's folder: Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        subprocess.Popen(
            [sys.executable, __file__, str(port), json.dumps(args)],
            env=environment(home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as driver,
    ):
        assert any(READY in line for line in driver.stdout), "the cluster did not start"
        yield port, lambda replica: print(replica, file=driver.stdin, flush=True)
        driver.communicate(timeout=60)


def main(port, args):
    import ray
    from ray import serve
    from ray._private.accelerators import get_all_accelerator_resource_names

    from orlop.replicas import app

    # Ray prints its workers' output, which must not fill the pipe.
    pipe, sys.stdout = sys.stdout, sys.stderr
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        # A count that is given is not detected.
        resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address=LOOPBACK,
        _temp_dir=os.environ["HOME"],
    )
    try:
        serve.start(http_options={"host": LOOPBACK, "port": port})
        serve.run(app(args))
        print(READY, file=pipe, flush=True)
        for replica in sys.stdin:
            ray.kill(ray.get_actor(f"SERVE_REPLICA::default#Replica#{replica.strip()}", "serve"))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))

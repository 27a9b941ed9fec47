"""A node agent's memory while 100 real pods are replaced, one by one, twice over."""

import time

from benchmarks import page
from benchmarks.pods import SELECTOR, memory_row, on_node, start_pods, trainer
from benchmarks.serving import Server, bench_namespace
from poll_pipeline.kube.client import Kube, resource_path
from tests.cluster.client import Cluster
from tests.support.waiting import wait_for

PODS, VERDICTS_TO_A_REPLACEMENT = 100, 500


def measure():
    with bench_namespace() as namespace:
        start_pods(namespace, PODS)
        kube, pods = Kube(namespace.kubeconfig, timeout=60), resource_path(namespace.name, "pods")
        scope = SELECTOR, f"--namespace={namespace.name}"
        command = on_node("node", namespace.kubeconfig, *scope, interval="0.3s")
        with Server(command, NODE_NAME=Cluster.node_name, POLL_PIPELINE_RETAIN="5s") as agent:
            agent.wait_until_ready()

            def verdicts():
                time.sleep(0.5)
                return int(*agent.metrics("probe_duration_seconds_count"))

            def replace_all(first):
                for number in range(first, first + PODS):
                    kube.request("DELETE", f"{pods}/trainer-{number}")
                    kube.request("POST", pods, body=trainer(namespace, number + PODS))
                    due = (number + 1) * VERDICTS_TO_A_REPLACEMENT
                    wait_for(lambda due=due: verdicts() >= due, "the agent's verdicts")
                wait_for(lambda: agent.metrics("workloads") == [PODS], "the old pods to go", 120)
                return f"{verdicts():,} verdicts and {first + 2 * PODS} pods", agent.memory("VmRSS")

            flatness = page.flat_memory(replace_all(0), replace_all(PODS))
            return page.against_targets(*flatness, memory_row("its peak", agent))


if __name__ == "__main__":
    print(measure())

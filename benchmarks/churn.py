"""A node agent's memory while 100 real pods are replaced, one by one, twice over."""

import time

from benchmarks import page
from benchmarks.pods import MOST_MEMORY, SELECTOR, on_node, start_pods, trainer
from benchmarks.serving import Server, bench_namespace
from benchmarks.soak import FLAT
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
                return verdicts(), agent.memory("VmRSS")

            (early_verdicts, early), (late_verdicts, late) = replace_all(0), replace_all(PODS)
            peak = agent.memory()
    return page.against_targets(
        (f"memory after {early_verdicts:,} verdicts and {2 * PODS} pods", page.mebibytes(early)),
        (
            f"after {late_verdicts:,} verdicts and {3 * PODS} pods",
            page.mebibytes(late),
            f"flat: within {page.mebibytes(FLAT)}",
            late - early <= FLAT,
        ),
        ("its peak", page.mebibytes(peak), "80 MiB", peak <= MOST_MEMORY),
    )


if __name__ == "__main__":
    print(measure())

"""Drive the test cluster by hand: python -m tests.cluster.harness --help."""

import argparse
import os
import sys

from . import images, lifecycle, tools
from .host import ClusterError


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.cluster.harness")
    actions = parser.add_subparsers(dest="action", required=True)
    install = actions.add_parser("install", help="install the programs and build the images")
    install.add_argument("packages", nargs="*", help="more Debian packages; their services are not started")
    actions.add_parser("up", help="start the cluster; test runs then use it and leave it up")
    actions.add_parser("down", help="stop the cluster and delete its state")
    run = actions.add_parser("run", help="run a command on the cluster's network, with kubectl and helm")
    run.add_argument("program")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    actions.add_parser("load", help="import an OCI or Docker image archive").add_argument("archive")
    actions.add_parser("base-image", help="put the Python image in buildah's store and print its name")
    return parser.parse_args()


def main():
    options = parse_arguments()
    match options.action:
        case "install":
            tools.install(options.packages)
            images.archives()
        case "up":
            lifecycle.up()
        case "down":
            lifecycle.down()
        case "run":
            # Taken from sys.argv because argparse drops a "--", which kubectl exec needs.
            command = lifecycle.on_network(*sys.argv[2:])
            os.execvp(command[0], command)
        case "load":
            lifecycle.load(options.archive)
        case "base-image":
            tools.install()
            print(images.base_image())


if __name__ == "__main__":
    try:
        main()
    except (ClusterError, OSError) as error:
        sys.exit(f"cluster: {error}")

from typing import Annotated

from typer import Option

from poll_pipeline.cli.options import AsJson


def demo(
    as_json: AsJson = False,
    web: Annotated[
        bool, Option("--web", help="Add a gang and a slowdown, and serve the fleet page until Ctrl-C.")
    ] = False,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="As --web, for whoever can reach this address. Default: a free port on loopback.",
        ),
    ] = None,
) -> None:
    """See it judge four real processes. Needs no cluster, GPU or network."""
    from poll_pipeline.demo.show import run_demo

    run_demo(as_json=as_json, web=web or listen is not None, listen=listen)

"""`breakeven operator`."""

import logging
from importlib.metadata import version
from typing import Annotated

from typer import Option

_VERSION = version("breakeven")


def run(
    namespace: Annotated[
        list[str] | None, Option(help="Serve only this namespace. May be repeated.")
    ] = None,
    engine_image: Annotated[
        str, Option(help="The image of engines whose ServedModel names none.")
    ] = f"breakeven-engine:{_VERSION}",
    router_image: Annotated[
        str, Option(help="The image of routers whose ServedModel names none.")
    ] = f"breakeven:{_VERSION}",
    monitoring_namespace: Annotated[
        list[str] | None, Option(help="Let this namespace's pods scrape engines. May be repeated.")
    ] = None,
    lease_name: Annotated[
        str, Option(help="Of the operators that share this Lease, one is active.")
    ] = "breakeven-operator",
    host: Annotated[str, Option(help="The address for probes and metrics.")] = "127.0.0.1",
    port: Annotated[int | None, Option(help="Serve probes and metrics on this port.")] = None,
) -> None:
    """Run the Kubernetes operator, with the kubeconfig or the pod's service account."""
    import uvloop

    from breakeven_core.serving import listen
    from breakeven_operator.app import Options, operate

    logging.getLogger("kopf").setLevel(logging.WARNING)
    logging.getLogger("kubernetes").setLevel(logging.ERROR)
    options = Options(
        namespaces=namespace or [],
        engine_image=engine_image,
        router_image=router_image,
        monitoring_namespaces=monitoring_namespace or [],
        lease_name=lease_name,
        listener=None if port is None else listen(host, port),
    )
    uvloop.run(operate(options))

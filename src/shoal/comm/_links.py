"""The policy for links between hosts, which groups and transfer agents share. `_core.LINKS` lists the links."""


def network_links(transport: str, may_spray: bool) -> list[str]:
    """The links to listen on for other hosts, under SHOAL_TRANSPORT=`transport`."""
    if transport != "auto":
        return [transport]
    return ["tcp", "spray"] if may_spray else ["tcp"]


def choose_network_link(is_routed: bool, interfaces: int) -> tuple[str, str]:
    """The link to another host, and why. `spray` wins if there may be several paths, and `tcp` on a single path."""
    if is_routed:
        return "spray", "on another host, beyond a router"
    if interfaces > 1:
        return "spray", "on another host, with several interfaces"
    return "tcp", "on another host of the subnet, or in another network namespace"

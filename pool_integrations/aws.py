"""What a host name or the environment says about AWS. Nothing here touches the network."""

import os
import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["writer", "reader", "custom", "instance", "limitless", "global", "proxy"]

_HOST = re.compile(
    r"""(?P<name>[a-z0-9-]+(?:\.endpoint)?)
        \.(?P<prefix>cluster-ro-|cluster-custom-|cluster-|shardgrp-|global-|proxy-)?
        (?P<domain>[a-z0-9]+
            \.(?:(?P<region>[a-z0-9-]+)\.rds(?:-fips)?|rds(?:-fips)?\.(?P<late_region>[a-z0-9-]+))
            \.(?:amazonaws\.(?:com|com\.cn|eu|au|uk)|c2s\.ic\.gov|sc2s\.sgov\.gov)\.?)""",
    re.VERBOSE,
)
_KINDS: dict[str | None, Kind] = {
    "cluster-": "writer",
    "cluster-ro-": "reader",
    "cluster-custom-": "custom",
    "shardgrp-": "limitless",
    "global-": "global",
    "proxy-": "proxy",
    None: "instance",
}


@dataclass(frozen=True)
class RdsHost:
    kind: Kind
    name: str
    region: str
    domain: str

    @property
    def reader(self) -> str:
        return f"{self.name}.cluster-ro-{self.domain}"

    def instance(self, server_id: str) -> str:
        return f"{server_id}.{self.domain}"


def rds_host(host: str | None) -> RdsHost | None:
    """Take an RDS host name apart. Any other name, a CNAME in front of RDS included, gives None."""
    match = _HOST.fullmatch((host or "").strip().lower())
    if match is None:
        return None
    region = match["region"] or match["late_region"]
    return RdsHost(_KINDS[match["prefix"]], match["name"], region, match["domain"])


def on_lambda() -> bool:
    # Vercel sets Lambda's variables too, but serves concurrent requests from one process.
    return "AWS_LAMBDA_FUNCTION_NAME" in os.environ and "VERCEL" not in os.environ
